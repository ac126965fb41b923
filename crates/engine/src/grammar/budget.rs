//! A bound on the work of turning a request's constraints into a grammar.

use crate::{Error, Result};

/// A step is about one schema visited, or one node of a regular expression. Each keeps a few dozen bytes at most.
const MAX_STEPS: usize = 4_000_000;

/// A few lines of `allOf` or `$ref` can stand for exponentially many cases, so the size of the input is no bound.
#[derive(Default)]
pub struct Budget {
    spent: usize,
}

impl Budget {
    pub fn spend(&mut self, steps: usize) -> Result<()> {
        self.spent = self.spent.saturating_add(steps);
        if self.spent > MAX_STEPS { Err(too_large()) } else { Ok(()) }
    }
}

pub fn too_large() -> Error {
    unusable("it is too large or too complex for a grammar; simplify it")
}

pub fn unusable(cause: impl std::fmt::Display) -> Error {
    Error::invalid("grammar", format!("cannot be used: {cause}"))
}
