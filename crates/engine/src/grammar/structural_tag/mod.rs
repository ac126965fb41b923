//! Structural tags: free text in which a trigger, such as `<function=`, starts a tag with constrained content.
//!
//! The lexer never backtracks, so free text would swallow the tag after it. Adjacent pieces of text are therefore
//! joined into one terminal, which ends where the tag's content begins.

mod format;

use serde::Deserialize;
use serde_json::Value;

use self::format::{AnyText, Delimiter, Format, Json, SeparatedTags, StructuralTag, Tag, Token, TriggeredTags};
use super::budget::unusable;
use super::lark::{literal, repeat};
use super::regex::{Regex, Spelling};
use super::{GrammarBuilder, JsonOptions};
use crate::{Error, Result};

#[derive(Clone)]
enum Piece {
    Text(Regex),
    /// A Lark name, token or group.
    Rule(String),
}

/// Pieces that follow each other.
type Pieces = Vec<Piece>;

impl GrammarBuilder<'_> {
    /// Text in which tags have constrained content, as vLLM's `structural_tag` describes it. Returns the name of
    /// the first of its rules.
    pub fn structural_tag(&mut self, tag: &Value, options: &JsonOptions) -> Result<String> {
        let tag = StructuralTag::deserialize(tag).map_err(unusable)?;
        let format = match (tag.format, tag.structures, tag.triggers) {
            (Some(format), None, None) => format,
            (None, Some(structures), Some(triggers)) => {
                let tags = structures.into_iter().map(Tag::from).collect();
                Format::TriggeredTags(TriggeredTags { triggers, tags, ..TriggeredTags::default() })
            }
            _ => return Err(unusable("it must have either format, or structures and triggers")),
        };
        let mut translator = Translator { builder: self, options };
        let pieces = translator.format(&format, &[])?;
        let body = translator.spell(pieces)?;
        translator.builder.lark.rule(&body)
    }
}

struct Translator<'a, 'm> {
    builder: &'a mut GrammarBuilder<'m>,
    options: &'a JsonOptions,
}

impl Translator<'_, '_> {
    /// `ends` close the tag that encloses `format`, so free text cannot contain them.
    fn format(&mut self, format: &Format, ends: &[String]) -> Result<Pieces> {
        self.builder.lark.budget.spend(1)?;
        let mut repeated = |content, min, max| self.format(content, ends).and_then(|item| self.repeat(item, min, max));
        match format {
            Format::Optional { content } => repeated(content, 0, Some(1)),
            Format::Plus { content } => repeated(content, 1, None),
            Format::Star { content } => repeated(content, 0, None),
            Format::Repeat { min, max, content } => repeated(content, *min, u64::try_from(*max).ok()),
            Format::ConstString { value } => self.text(value),
            Format::JsonSchema(json) => Ok(vec![Piece::Rule(self.json(json)?)]),
            Format::AnyText(AnyText { max_tokens: Some(_), .. }) => {
                Err(unusable("any_text cannot have max_tokens; use max_chars"))
            }
            Format::AnyText(AnyText { excludes, max_chars, .. }) => {
                let text = self.free_text(&[excludes, ends])?;
                Ok(vec![Piece::Text(text.and(Regex::any_char().repeat(0, *max_chars)))])
            }
            Format::Grammar { grammar, .. } => Ok(vec![Piece::Rule(self.builder.grammar(grammar)?)]),
            Format::Regex { pattern } => Ok(vec![Piece::Text(self.builder.parse_regex(pattern)?)]),
            Format::Token { token } => self.token(token),
            Format::Sequence { elements } => Ok(self.each(elements, ends)?.concat()),
            Format::Or { elements } => self.each(elements, ends).and_then(|elements| self.any_of(elements)),
            Format::Tag(tag) => self.tag(tag),
            Format::TriggeredTags(tags) => self.triggered_tags(tags, ends),
            Format::TagsWithSeparator(tags) => self.separated_tags(tags),
        }
    }

    fn each(&mut self, formats: &[Format], ends: &[String]) -> Result<Vec<Pieces>> {
        formats.iter().map(|format| self.format(format, ends)).collect()
    }

    fn json(&mut self, json: &Json) -> Result<String> {
        if let Some(style) = json.style.as_ref().filter(|&style| style != "json") {
            return Err(unusable(format!("the style {style} is not supported; only json is")));
        }
        if !json.excludes.is_empty() {
            return Err(unusable("json_schema cannot have excludes; give its strings a pattern"));
        }
        let whitespace = json.max_whitespace_cnt.map(|most| format!(r"[ \t\r\n]{{0,{most}}}"));
        let whitespace = whitespace.or_else(|| self.options.whitespace.clone());
        self.builder.json(&json.json_schema, &JsonOptions { any_order: json.any_order, whitespace, ..*self.options })
    }

    fn tag(&mut self, tag: &Tag) -> Result<Pieces> {
        let in_this_tag = |error| match (error, tag.begin.texts()) {
            (Error::Invalid { field, reason }, [begin]) => {
                Error::invalid(field, format!("{reason} (in the tag {begin})"))
            }
            (error, _) => error,
        };
        let content = self.format(&tag.content, tag.end.texts()).map_err(in_this_tag)?;
        Ok([self.delimiter(&tag.begin)?, content, self.delimiter(&tag.end)?].concat())
    }

    fn triggered_tags(&mut self, format: &TriggeredTags, ends: &[String]) -> Result<Pieces> {
        let free = vec![Piece::Text(self.free_text(&[&format.triggers, &format.excludes, ends])?)];
        let mut tags = Vec::new();
        for tag in &format.tags {
            self.builder.lark.budget.spend(format.triggers.len())?;
            let is_triggered =
                |begin: &str| format.triggers.iter().any(|text| !text.is_empty() && begin.starts_with(text));
            if !matches!(&tag.begin, Delimiter::Text(begin) if is_triggered(begin)) {
                return Err(unusable("the begin of each tag must start with one of the triggers"));
            }
            tags.push(self.tag(tag)?);
        }
        let after_text = self.any_of(tags.iter().map(|tag| [&free[..], tag].concat()).collect())?;
        match (format.at_least_one, format.stop_after_first) {
            (true, true) => self.any_of(tags),
            (true, false) => Ok([self.any_of(tags)?, self.repeat(after_text, 0, None)?, free].concat()),
            (false, true) => self.any_of(vec![after_text, free]),
            (false, false) => Ok([self.repeat(after_text, 0, None)?, free].concat()),
        }
    }

    fn separated_tags(&mut self, format: &SeparatedTags) -> Result<Pieces> {
        let tags = format.tags.iter().map(|tag| self.tag(tag)).collect::<Result<_>>()?;
        let mut list = self.any_of(tags)?;
        if !format.stop_after_first {
            let next = [self.text(&format.separator)?, list.clone()].concat();
            list.extend(self.repeat(next, 0, None)?);
        }
        if format.at_least_one { Ok(list) } else { self.repeat(list, 0, Some(1)) }
    }

    /// Any text that contains none of the `excluded` strings.
    fn free_text(&mut self, excluded: &[&[String]]) -> Result<Regex> {
        let excluded = excluded.iter().copied().flatten().filter(|text| !text.is_empty());
        let excluded = Regex::any_of(excluded.map(Regex::literal));
        self.builder.lark.budget.spend(excluded.size())?;
        Ok(Regex::any_text().except(Regex::concat([Regex::any_text(), excluded, Regex::any_text()])))
    }

    fn delimiter(&mut self, delimiter: &Delimiter) -> Result<Pieces> {
        if let Delimiter::Token { token } = delimiter {
            return self.token(token);
        }
        let texts = delimiter.texts().iter().map(|text| self.text(text)).collect::<Result<_>>()?;
        self.any_of(texts)
    }

    /// A model writes a special token as that token, and cannot be expected to spell it.
    fn text(&mut self, text: &str) -> Result<Pieces> {
        self.builder.lark.budget.spend(text.len() / 4)?;
        let mut pieces = Vec::new();
        for (run, token) in self.builder.model.grammar_vocabulary()?.split_at_special_tokens(text) {
            pieces.push(Piece::Text(Regex::literal(run)));
            pieces.extend(token.map(|id| Piece::Rule(format!("<[{id}]>"))));
        }
        Ok(pieces)
    }

    fn token(&self, token: &Token) -> Result<Pieces> {
        let id = match token {
            Token::Id(id) => *id,
            Token::Spelling(spelling) => {
                let id = self.builder.model.tokenizer.token_id(spelling);
                id.ok_or_else(|| unusable(format!("{spelling} is not one token")))?
            }
        };
        Ok(vec![Piece::Rule(format!("<[{id}]>"))])
    }

    fn any_of(&mut self, mut alternatives: Vec<Pieces>) -> Result<Pieces> {
        if alternatives.len() <= 1 {
            return alternatives.pop().ok_or_else(|| unusable("a list of tags, elements or ends is empty"));
        }
        if let Some(texts) = alternatives.iter().map(|pieces| as_text(pieces)).collect::<Option<Vec<_>>>() {
            return Ok(vec![Piece::Text(Regex::any_of(texts))]);
        }
        self.builder.lark.allow_alternatives(alternatives.len());
        let bodies = alternatives.into_iter().map(|pieces| self.spell(pieces)).collect::<Result<Vec<_>>>()?;
        Ok(vec![Piece::Rule(self.builder.lark.rule(&bodies.join(" | "))?)])
    }

    fn repeat(&mut self, item: Pieces, min: u64, max: Option<u64>) -> Result<Pieces> {
        if max.is_some_and(|max| max < min) {
            return Err(unusable("the max of a repeat is below its min"));
        }
        if let Some(text) = as_text(&item) {
            return Ok(vec![Piece::Text(text.repeat(min, max))]);
        }
        let body = repeat(&format!("({})", self.spell(item)?), min, max);
        Ok(vec![Piece::Rule(self.builder.lark.rule(&body)?)])
    }

    /// The Lark expression for `pieces`, with one terminal for each run of text.
    fn spell(&mut self, pieces: Pieces) -> Result<String> {
        let mut names = Vec::new();
        for run in pieces.chunk_by(|left, right| matches!((left, right), (Piece::Text(_), Piece::Text(_)))) {
            match (run, as_text(run)) {
                (_, Some(text)) if text.as_literal() != Some("") => {
                    names.push(self.builder.lark.regex(&text, Spelling::Raw)?);
                }
                ([Piece::Rule(name)], _) => names.push(name.clone()),
                _ => {}
            }
        }
        Ok(if names.is_empty() { literal("") } else { names.join(" ") })
    }
}

fn as_text(pieces: &[Piece]) -> Option<Regex> {
    let text = |piece: &Piece| if let Piece::Text(regex) = piece { Some(regex.clone()) } else { None };
    pieces.iter().map(text).collect::<Option<Vec<_>>>().map(Regex::concat)
}
