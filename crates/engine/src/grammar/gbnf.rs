//! Parses GBNF, the grammar format of llama.cpp, which vLLM calls EBNF.
//!
//! A rule ends where the next begins, so line ends may stand anywhere, as vLLM allows.

use std::collections::HashMap;

use rekindle_models::Tokenizer;

use super::budget::{Budget, unusable};
use super::context_free::{Atom, Item, ROOT, Rule};
use super::regex::Regex;
use crate::Result;

const MAX_NESTING: usize = 64;

type Parsed<T> = Result<T, String>;

pub fn parse(source: &str, tokenizer: &Tokenizer, budget: &mut Budget) -> Result<Vec<Rule>> {
    budget.spend(source.len())?;
    let indices = HashMap::from([("root", ROOT)]);
    let mut parser = Parser { rest: skip_space(source), tokenizer, rules: vec![Rule::new()], indices };
    if let Err(cause) = parser.rules_to_the_end() {
        let line = source[..source.len() - parser.rest.len()].matches('\n').count() + 1;
        return Err(unusable(format!("line {line}: {cause}")));
    }
    let undefined = parser.indices.iter().filter(|&(_, &index)| parser.rules[index].is_empty());
    match undefined.min_by_key(|&(_, index)| index) {
        Some((name, _)) => Err(unusable(format!("the rule {name} is not defined"))),
        None => Ok(parser.rules),
    }
}

/// Whether the first rule is defined with `::=`.
pub fn is_gbnf(source: &str) -> bool {
    starts_with_rule(source)
}

fn starts_with_rule(text: &str) -> bool {
    let (name, rest) = split_name(skip_space(text));
    !name.is_empty() && skip_space(rest).starts_with("::=")
}

/// Skips whitespace and comments.
fn skip_space(mut text: &str) -> &str {
    while let Some(comment) = text.trim_start().strip_prefix('#') {
        text = comment.trim_start_matches(|character| character != '\n');
    }
    text.trim_start()
}

fn split_name(text: &str) -> (&str, &str) {
    let rest = text.trim_start_matches(|character: char| character.is_ascii_alphanumeric() || "-_".contains(character));
    text.split_at(text.len() - rest.len())
}

struct Parser<'a> {
    /// What has not been read.
    rest: &'a str,
    tokenizer: &'a Tokenizer,
    /// One that has been referred to but not defined has no alternatives.
    rules: Vec<Rule>,
    indices: HashMap<&'a str, usize>,
}

impl Parser<'_> {
    fn rules_to_the_end(&mut self) -> Parsed<()> {
        while !self.rest.is_empty() {
            if !starts_with_rule(self.rest) {
                return Err(self.expected("a rule such as name ::= \"text\""));
            }
            let index = self.rule_index();
            self.symbol("::=");
            self.rules[index] = self.alternatives(0)?;
        }
        Ok(())
    }

    fn alternatives(&mut self, nesting: usize) -> Parsed<Rule> {
        let mut alternatives = vec![self.sequence(nesting)?];
        while self.symbol("|") {
            alternatives.push(self.sequence(nesting)?);
        }
        Ok(alternatives)
    }

    fn sequence(&mut self, nesting: usize) -> Parsed<Vec<Item>> {
        let mut items = Vec::new();
        while !(self.rest.is_empty() || self.rest.starts_with(['|', ')']) || starts_with_rule(self.rest)) {
            let mut item = Item { atom: self.atom(nesting)?, repeats: None };
            self.rest = skip_space(self.rest);
            while let Some(repeats) = self.repeats()? {
                let atom = if item.repeats.is_some() { self.group(vec![vec![item]]) } else { item.atom };
                item = Item { atom, repeats: Some(repeats) };
            }
            items.push(item);
        }
        Ok(items)
    }

    fn atom(&mut self, nesting: usize) -> Parsed<Atom> {
        if self.take("\"") {
            let mut text = String::new();
            while !self.take("\"") {
                text.push(self.character()?);
            }
            Ok(Atom::Text(text))
        } else if self.take("[") {
            self.class()
        } else if self.take(".") {
            Ok(Atom::Class(Regex::any_char()))
        } else if self.rest.starts_with(['<', '!']) {
            self.tokens()
        } else if self.symbol("(") {
            if nesting == MAX_NESTING {
                return Err(format!("groups are nested more than {MAX_NESTING} deep"));
            }
            let alternatives = self.alternatives(nesting + 1)?;
            if self.take(")") { Ok(self.group(alternatives)) } else { Err(self.expected(")")) }
        } else if split_name(self.rest).0.is_empty() {
            Err(self.expected("a string, a class of characters, a name or a group"))
        } else {
            Ok(Atom::Rule(self.rule_index()))
        }
    }

    fn class(&mut self) -> Parsed<Atom> {
        let negated = self.take("^");
        let mut ranges = Vec::new();
        while !self.take("]") {
            let first = self.character()?;
            let is_range = !self.rest.starts_with("-]") && self.take("-");
            let last = if is_range { self.character()? } else { first };
            if first > last {
                return Err(format!("the range {first}-{last} is backwards"));
            }
            ranges.push((first, last));
        }
        Ok(Atom::Class(Regex::class(ranges, negated)))
    }

    /// `<[id]>` or `<spelling>`, which `!` turns into any other token.
    fn tokens(&mut self) -> Parsed<Atom> {
        let negation = if self.take("!") { "^" } else { "" };
        let end = self.rest.find('>').filter(|_| self.rest.starts_with('<'));
        let (spelling, rest) = self.rest.split_at(end.ok_or_else(|| self.expected("a token such as <[7]>"))? + 1);
        let is_list = |ids: &&str| ids.chars().all(|character| character.is_ascii_digit() || ",-".contains(character));
        let ids = match spelling.strip_prefix("<[").and_then(|ids| ids.strip_suffix("]>")).filter(is_list) {
            Some(ids) => ids.to_owned(),
            None => self.tokenizer.token_id(spelling).ok_or(format!("{spelling} is not one token"))?.to_string(),
        };
        self.rest = rest;
        Ok(Atom::Tokens(format!("{negation}{ids}")))
    }

    fn repeats(&mut self) -> Parsed<Option<(u64, Option<u64>)>> {
        for (symbol, repeats) in [("*", (0, None)), ("+", (1, None)), ("?", (0, Some(1)))] {
            if self.symbol(symbol) {
                return Ok(Some(repeats));
            }
        }
        if !self.symbol("{") {
            return Ok(None);
        }
        let min = self.count().ok_or_else(|| self.expected("a count"))?;
        let max = if self.symbol(",") { self.count() } else { Some(min) };
        if max.is_some_and(|max| max < min) {
            return Err("the most repeats are fewer than the least".to_owned());
        }
        if self.symbol("}") { Ok(Some((min, max))) } else { Err(self.expected("}")) }
    }

    fn count(&mut self) -> Option<u64> {
        let rest = self.rest.trim_start_matches(|character: char| character.is_ascii_digit());
        let count = self.rest[..self.rest.len() - rest.len()].parse().ok()?;
        self.rest = skip_space(rest);
        Some(count)
    }

    /// One character of a string or a class, which may be an escape.
    fn character(&mut self) -> Parsed<char> {
        let is_escape = self.take("\\");
        let character = self.rest.chars().next().ok_or("a string or a class of characters is not closed")?;
        self.rest = &self.rest[character.len_utf8()..];
        let digits = match character {
            _ if !is_escape => return Ok(character),
            'n' => return Ok('\n'),
            'r' => return Ok('\r'),
            't' => return Ok('\t'),
            'b' => return Ok('\x08'),
            'f' => return Ok('\x0C'),
            '0' => return Ok('\0'),
            'x' => 2,
            'u' => 4,
            'U' => 8,
            _ if character.is_ascii_punctuation() => return Ok(character),
            _ => return Err(format!("\\{character} is not an escape")),
        };
        let code = self.rest.get(..digits).and_then(|digits| u32::from_str_radix(digits, 16).ok());
        let character = code.and_then(char::from_u32).ok_or_else(|| self.expected("the code of a character"))?;
        self.rest = &self.rest[digits..];
        Ok(character)
    }

    /// Reads a name, and the space after it.
    fn rule_index(&mut self) -> usize {
        let (name, rest) = split_name(self.rest);
        self.rest = skip_space(rest);
        *self.indices.entry(name).or_insert_with(|| {
            self.rules.push(Rule::new());
            self.rules.len() - 1
        })
    }

    fn group(&mut self, alternatives: Rule) -> Atom {
        self.rules.push(alternatives);
        Atom::Rule(self.rules.len() - 1)
    }

    fn take(&mut self, text: &str) -> bool {
        self.rest.strip_prefix(text).map(|rest| self.rest = rest).is_some()
    }

    /// Takes `text` and the space after it, if it comes next.
    fn symbol(&mut self, text: &str) -> bool {
        self.rest.strip_prefix(text).map(|rest| self.rest = skip_space(rest)).is_some()
    }

    fn expected(&self, what: &str) -> String {
        match self.rest.chars().next() {
            Some(found) => format!("expected {what}, but found {found:?}"),
            None => format!("expected {what}, but the grammar ends"),
        }
    }
}
