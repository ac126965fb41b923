//! JSON Schema as Lark rules.
//!
//! `llguidance` can compile a schema itself, but it fixes the order of keys, has no escapes under a `pattern`, rounds
//! bounds to floats, and does not say where a schema fails. So a schema is read into shapes here, which are analyzed and
//! then written as rules.

mod analysis;
mod cases;
mod decimal;
mod document;
mod formats;
mod members;
mod number;
mod object;
mod reader;
mod shape;
mod string;
mod writer;

use serde_json::Value;

use self::reader::Reader;
use self::writer::Writer;
use super::budget::{Budget, unusable};
use super::lark::Lark;
use super::regex::{Regex, Solver};
use crate::Result;

/// How a JSON schema is enforced. By default all of it is, or it is refused.
#[derive(Debug, Clone, Default)]
pub struct JsonOptions {
    /// Skips each keyword that is malformed or cannot be enforced, instead of refusing the schema.
    pub lenient: bool,
    /// Keys may come in any order. Otherwise the required ones keep the schema's order.
    pub any_order: bool,
    /// An object that lists properties has no others, unless it has `additionalProperties`.
    pub closed_objects: bool,
    /// A pattern for what may stand between two pieces of JSON, instead of a space or an indented line.
    pub whitespace: Option<String>,
}

impl JsonOptions {
    /// Checks a value for [`JsonOptions::whitespace`].
    pub fn check_whitespace(pattern: &str) -> Result<()> {
        whitespace(pattern, &mut Budget::default()).map(drop)
    }
}

/// The matches of `pattern` that JSON counts as whitespace, which `\s` goes beyond.
fn whitespace(pattern: &str, budget: &mut Budget) -> Result<Regex> {
    budget.spend(pattern.len())?;
    let json_whitespace = Regex::any_of([" ", "\t", "\r", "\n"].map(Regex::literal)).repeat(0, None);
    let allowed = Regex::full_match(pattern).map_err(unusable)?.and(json_whitespace);
    match Solver::default().is_empty(&allowed, budget)? {
        Some(false) => Ok(allowed),
        _ => Err(unusable("a pattern for whitespace must match spaces, tabs or line ends")),
    }
}

impl Lark {
    /// Defines the rules for the values that match `schema`, and returns the name of the first.
    pub fn json(&mut self, schema: &Value, options: &JsonOptions) -> Result<String> {
        let mut reader = Reader::new(schema, options, &mut self.budget)?;
        let root = reader.read()?;
        let inhabited = reader.analyze(root)?;
        let sets = reader.sets;
        Writer::new(self, &sets, &inhabited, options)?.write(root)
    }
}
