//! The arguments of a custom tool: one string, whose text matches a pattern or a grammar once it is decoded.

use super::budget::unusable;
use super::builder::check_length;
use super::context_free::{self, Root, Rule};
use super::lark::Lark;
use super::regex::{Escapes, Regex, Solver, Spelling};
use super::syntax::{ArgumentSyntax, END_TAG, texts_with_end_tag, unwritable_key};
use super::{GrammarBuilder, gbnf, lark_parser};
use crate::Result;

/// What a text must match.
#[derive(Debug, Clone, Copy)]
pub enum TextConstraint<'a> {
    /// A pattern for the whole text.
    Regex(&'a str),
    /// GBNF if its first rule has `::=`, and otherwise Lark.
    Grammar(&'a str),
}

enum Text {
    Regex(Regex),
    Grammar(Vec<Rule>),
}

impl GrammarBuilder<'_> {
    /// A tool's arguments that have only `key`, whose value is a string that matches `text`.
    pub fn text_argument(&mut self, key: &str, text: TextConstraint<'_>, syntax: ArgumentSyntax) -> Result<String> {
        let mut solver = Solver::default();
        if solver.matches(&syntax.bare_keys(), key, &mut self.lark.budget)? != Some(true) {
            return Err(unusable(unwritable_key(key)));
        }
        let text = match text {
            TextConstraint::Regex(pattern) => Text::Regex(self.parse_regex(pattern)?),
            TextConstraint::Grammar(source) => Text::Grammar(self.parse_grammar(source)?),
        };
        if let (Text::Regex(regex), ArgumentSyntax::Tags) = (&text, syntax)
            && solver.is_empty(&regex.clone().except(texts_with_end_tag()), &mut self.lark.budget)? == Some(true)
        {
            return Err(unusable(format!("each match has a line with {}, which ends the text", END_TAG.trim())));
        }
        let value = text.string(syntax, &mut self.lark)?;
        self.lark.only_argument(key, &value, syntax)
    }

    /// Lark cannot be handed to `llguidance` with its terminals respelled. Its lexer would take the backslash of `\n`
    /// for more of a `/.*/` before it, or the line end of an end tag for an optional one, and it never backtracks.
    fn parse_grammar(&mut self, source: &str) -> Result<Vec<Rule>> {
        check_length(source)?;
        if !gbnf::is_gbnf(source) {
            return lark_parser::parse(source, &mut self.lark.budget);
        }
        let rules = gbnf::parse(source, &self.model.tokenizer, &mut self.lark.budget)?;
        if context_free::has_tokens(&rules) {
            Err(unusable("a tool's input is text, so it cannot name tokens"))
        } else {
            Ok(rules)
        }
    }
}

impl Text {
    /// The Lark expression for the text as a string, with its quotes or its end tag.
    fn string(&self, syntax: ArgumentSyntax, lark: &mut Lark) -> Result<String> {
        match syntax {
            ArgumentSyntax::Json | ArgumentSyntax::Python => {
                let mut strings = Vec::new();
                for &quote in syntax.quotes() {
                    let mark = quote.mark();
                    strings.push(match self.define(Spelling::Quoted(quote, Escapes::Value), lark)? {
                        Root::Terminal(text) => lark.terminal(format!("{mark} {text} {mark}"))?,
                        Root::Rule(text) => format!("{mark} {text} {mark}"),
                    });
                }
                Ok(format!("({})", strings.join(" | ")))
            }
            ArgumentSyntax::Delimited { quote } => {
                let (Root::Terminal(text) | Root::Rule(text)) = self.define(Spelling::Raw, lark)?;
                Ok(format!("<[{quote}]> {text} <[{quote}]>"))
            }
            ArgumentSyntax::Tags => match self.define(Spelling::Raw, lark)? {
                Root::Terminal(text) => lark.with_end_tag(&text),
                // Rules have no intersection, so a text that may have the end tag in it is not kept from it.
                Root::Rule(text) => Ok(format!("{text} {}", lark.characters(END_TAG, Spelling::Raw)?)),
            },
        }
    }

    fn define(&self, spelling: Spelling, lark: &mut Lark) -> Result<Root> {
        match self {
            Self::Regex(regex) => lark.regex(regex, spelling).map(Root::Terminal),
            Self::Grammar(rules) => context_free::define(rules, spelling, lark),
        }
    }
}
