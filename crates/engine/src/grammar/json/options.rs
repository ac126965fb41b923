//! How a JSON schema is enforced.

use crate::Result;
use crate::grammar::budget::{Budget, unusable};
use crate::grammar::regex::{Regex, Solver};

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
pub(super) fn whitespace(pattern: &str, budget: &mut Budget) -> Result<Regex> {
    budget.spend(pattern.len())?;
    let json_whitespace = Regex::any_of([" ", "\t", "\r", "\n"].map(Regex::literal)).repeat(0, None);
    let allowed = Regex::full_match(pattern).map_err(unusable)?.and(json_whitespace);
    match Solver::default().is_empty(&allowed, budget)? {
        Some(false) => Ok(allowed),
        _ => Err(unusable("a pattern for whitespace must match spaces, tabs or line ends")),
    }
}
