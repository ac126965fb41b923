//! The text of a grammar in `llguidance`'s variant of Lark, which every kind of constraint is translated to.
//!
//! A *terminal* is a regular expression that the lexer matches, and a *rule* is matched by the parser. The lexer takes
//! the longest match and never backtracks, so two terminals may be adjacent only if the first has a clear end.

use std::collections::HashMap;

use llguidance::api::ParserLimits;

use super::budget::{Budget, too_large};
use crate::Result;

/// So many bytes of grammar count as one step of the budget.
const BYTES_PER_STEP: usize = 4;
/// `llguidance` recurses into each rule that another refers to, with some kilobytes of stack.
const MAX_RULES: usize = 30_000;
/// The parser's work on a row of items grows with the square of their number, and other requests wait for it.
const MAX_ALTERNATIVES: usize = 10_000;
/// Lark's counts are 32-bit, and the largest stands for no limit.
const MAX_COUNT: u64 = i32::MAX as u64 - 1;

#[derive(Default)]
pub struct Lark {
    pub text: String,
    /// Whole grammars that `text` refers to as `@g0`, `@g1` and so on.
    pub subgrammars: Vec<String>,
    pub budget: Budget,
    terminals: HashMap<String, String>,
    rules: usize,
    /// How many alternatives the parser may have to hold at once.
    alternatives: usize,
    /// What the parser may spend on one mask, if that is more than usual.
    items_per_mask: usize,
}

impl Lark {
    /// A name for a rule that is to be defined later.
    pub fn rule_name(&mut self) -> String {
        self.rules += 1;
        format!("r{}", self.rules)
    }

    pub fn define(&mut self, name: &str, body: &str) -> Result<()> {
        self.budget.spend(1 + body.len() / BYTES_PER_STEP)?;
        if self.rules > MAX_RULES {
            return Err(too_large());
        }
        self.text.extend([name, ": ", body, "\n"]);
        Ok(())
    }

    /// Defines a rule, and returns its name.
    pub fn rule(&mut self, body: &str) -> Result<String> {
        let name = self.rule_name();
        self.define(&name, body)?;
        Ok(name)
    }

    /// Defines a terminal unless there is an equal one, and returns its name.
    pub fn terminal(&mut self, body: String) -> Result<String> {
        if let Some(name) = self.terminals.get(&body) {
            return Ok(name.clone());
        }
        let name = format!("T{}", self.terminals.len());
        self.define(&name, &body)?;
        self.terminals.insert(body, name.clone());
        Ok(name)
    }

    /// Adds a grammar with names and options of its own, and returns the reference to it.
    pub fn subgrammar(&mut self, source: &str) -> Result<String> {
        self.budget.spend(source.len() / BYTES_PER_STEP)?;
        self.subgrammars.push(source.to_owned());
        Ok(format!("@g{}", self.subgrammars.len() - 1))
    }

    /// Raises the limits for `count` more alternatives, which may all be open at once.
    pub fn allow_alternatives(&mut self, count: usize) {
        self.alternatives = (self.alternatives + count).min(MAX_ALTERNATIVES);
    }

    pub fn allow_items_per_mask(&mut self, items: usize) {
        self.items_per_mask = self.items_per_mask.max(items);
    }

    /// `llguidance`'s limits, raised in proportion to this grammar.
    pub fn limits(&self) -> ParserLimits {
        let usual = ParserLimits::default();
        ParserLimits {
            // The end of an object completes two items for each member that it had.
            max_items_in_row: usual.max_items_in_row + 2 * self.alternatives,
            step_max_items: self.items_per_mask.max(usual.step_max_items + 16 * self.alternatives),
            step_lexer_fuel: usual.step_lexer_fuel + self.text.len() as u64,
            initial_lexer_fuel: usual.initial_lexer_fuel + 4 * self.text.len() as u64,
            ..usual
        }
    }
}

pub fn literal(text: &str) -> String {
    // Lark's strings are JSON's, except that DEL must be escaped too.
    serde_json::Value::from(text).to_string().replace('\x7F', r"\u007f")
}

/// From `min` to `max` times `item`, which is a name or is in parentheses.
pub fn repeat(item: &str, min: u64, max: Option<u64>) -> String {
    // No reply is long enough to tell larger counts apart.
    match (min.min(MAX_COUNT), max.filter(|&max| max <= MAX_COUNT)) {
        (_, Some(0)) => literal(""),
        (0, None) => format!("{item}*"),
        (min, None) => format!("{item}{{{min},}}"),
        (min, Some(max)) => format!("{item}{{{min},{max}}}"),
    }
}
