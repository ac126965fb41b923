//! Writes the outermost object of a tool's arguments, which has no braces in Python or in tags.

use super::shape::{Object, SetId, Shape};
use super::writer::Writer;
use crate::Result;
use crate::grammar::lark::literal;
use crate::grammar::regex::{Regex, Spelling};
use crate::grammar::syntax::{ArgumentSyntax, END_TAG, KEY_TAG};

impl Writer<'_> {
    /// Defines the rules for arguments that are one of `objects`, and returns the name of the first.
    pub fn write_arguments(mut self, objects: &[Object]) -> Result<String> {
        let (nothing, mut alternatives) = (literal(""), Vec::new());
        for object in objects {
            alternatives.push(match self.syntax {
                ArgumentSyntax::Python => self.members(object, Self::keyword_argument, &literal(", "), &nothing)?,
                ArgumentSyntax::Tags => self.members(object, Self::parameter, &nothing, &nothing)?,
                ArgumentSyntax::Json | ArgumentSyntax::Delimited { .. } => self.object(object)?,
            });
        }
        self.lark.allow_alternatives(alternatives.len());
        let root = self.lark.rule(&alternatives.join(" | "))?;
        self.finish().map(|()| root)
    }

    /// Defines the rule for arguments that have only `key`. In tags, the Lark expression `value` includes the end tag.
    pub fn write_only_argument(mut self, key: &str, value: &str) -> Result<String> {
        let key = Regex::literal(key);
        let body = match self.syntax {
            ArgumentSyntax::Python => format!("{} {value}", self.keyword(&key)?),
            ArgumentSyntax::Tags => format!("{} {value}", self.start_tag(&key)?),
            ArgumentSyntax::Json | ArgumentSyntax::Delimited { .. } => {
                let [open, close] = self.punctuation.braces.clone();
                format!("{open} {} {value} {close}", self.key(&key)?)
            }
        };
        self.lark.rule(&body)
    }

    fn keyword(&mut self, keys: &Regex) -> Result<String> {
        self.lark.regex(&Regex::concat([keys.clone(), Regex::literal("=")]), Spelling::Raw)
    }

    fn keyword_argument(&mut self, keys: &Regex, value: SetId) -> Result<String> {
        Ok(format!("{} {}", self.keyword(keys)?, self.refer_to(value)?))
    }

    fn start_tag(&mut self, keys: &Regex) -> Result<String> {
        let [before, after] = KEY_TAG.map(Regex::literal);
        self.lark.regex(&Regex::concat([before, keys.clone(), after]), Spelling::Raw)
    }

    fn parameter(&mut self, keys: &Regex, value: SetId) -> Result<String> {
        let (mut terminals, mut rules) = (Vec::new(), Vec::new());
        for variant in &self.sets[value].variants {
            match &variant.shape {
                Shape::String(texts) => terminals.push(self.lark.regex(texts, Spelling::Raw)?),
                // The templates leave it to Python to print these.
                Shape::Null => terminals.push(self.word(ArgumentSyntax::Python, None)?),
                Shape::Boolean(value) => terminals.push(self.word(ArgumentSyntax::Python, Some(*value))?),
                shape if self.is_terminal(shape) => terminals.push(self.shape(shape)?),
                shape => rules.push(format!("{} {}", self.shape(shape)?, literal(END_TAG))),
            }
        }
        if !terminals.is_empty() {
            rules.push(self.lark.with_end_tag(&terminals.join(" | "))?);
        }
        self.lark.allow_alternatives(rules.len());
        Ok(format!("{} ({})", self.start_tag(keys)?, rules.join(" | ")))
    }
}
