//! The strings that a schema allows.

use serde_json::Value;

use super::formats;
use super::reader::{Part, Reader, keyword};
use crate::Result;
use crate::grammar::budget::too_large;
use crate::grammar::regex::Regex;

const TOO_COMPLEX: &str = "it is too complex to enforce together with the string's other keywords";

impl<'a> Reader<'a, '_> {
    /// `None` if no string meets `parts`.
    pub(super) fn strings(&mut self, parts: &[Part<'a>]) -> Result<Option<Regex>> {
        let length = self.count(parts, "minLength", "maxLength")?;
        let mut strings = Regex::any_char().repeat(length.min, length.max);
        for value in keyword(parts, "pattern") {
            let Some(pattern) = value.as_str() else {
                self.skip(value, "it must be a string")?;
                continue;
            };
            if let Some(pattern) = self.pattern(pattern, value)? {
                let both = strings.clone().and(pattern);
                match self.solver.is_empty(&both, self.budget)? {
                    Some(true) => return Ok(None),
                    Some(false) => strings = both,
                    None => self.skip(value, TOO_COMPLEX)?,
                }
            }
        }
        for value in keyword(parts, "format") {
            let Some(format) = value.as_str().and_then(|name| self.format(name)) else { continue };
            let both = strings.clone().and(format);
            match self.solver.is_empty(&both, self.budget)? {
                // zod labels a time without a zone `date-time`, and says what it means with a pattern.
                Some(true) if !keyword(parts, "pattern").is_empty() => {}
                Some(true) => return Ok(None),
                Some(false) => strings = both,
                None => self.skip(value, TOO_COMPLEX)?,
            }
        }
        for part in parts {
            if let Part::Constant(Value::String(text)) = part {
                self.budget.spend(text.len() / 4)?;
                strings = if self.matches(&strings, text)? { Regex::literal(text) } else { Regex::nothing() };
            }
        }
        Ok(Some(strings).filter(|strings| !strings.is_nothing()))
    }

    /// The strings that have a match of `pattern`, or `None` if it is skipped. `source` is the place to blame.
    pub(super) fn pattern(&mut self, pattern: &'a str, source: &Value) -> Result<Option<Regex>> {
        let is_new = !self.patterns.contains_key(&("pattern", pattern));
        self.budget.spend(if is_new { pattern.len() } else { pattern.len() / 64 })?;
        match self.patterns.entry(("pattern", pattern)).or_insert_with(|| Regex::search(pattern)).clone() {
            Ok(regex) => self.budget.spend(if is_new { regex.size() } else { 0 }).map(|()| Some(regex)),
            Err(cause) => self.skip(source, cause).map(|()| None),
        }
    }

    fn format(&mut self, name: &'a str) -> Option<Regex> {
        let parse = || formats::pattern(name).map_or(Err(String::new()), |pattern| Regex::full_match(&pattern));
        self.patterns.entry(("format", name)).or_insert_with(parse).clone().ok()
    }

    pub(super) fn matches(&mut self, regex: &Regex, text: &str) -> Result<bool> {
        match regex.as_literal() {
            Some(literal) => Ok(literal == text),
            None => self.solver.matches(regex, text, self.budget)?.ok_or_else(too_large),
        }
    }
}
