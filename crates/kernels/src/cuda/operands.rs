//! What a dense product is given, whichever kernel runs it.

use super::card::Card;
use super::memory::{Memory, Place};

/// The padded size of `out = x Wᵀ`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Size {
    pub rows: usize,
    pub inner: usize,
    pub outputs: usize,
}

impl Size {
    /// Whether squares of 128 outputs give every multiprocessor work.
    pub fn fills(self, card: &Card) -> bool {
        self.rows > 64 && self.outputs.div_ceil(128) * self.rows.div_ceil(128) >= card.processors
    }
}

#[derive(Clone, Copy)]
pub struct Operands<'a> {
    pub x: Place<'a>,
    pub weights: &'a Memory,
    pub out: Place<'a>,
}
