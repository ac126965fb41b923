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

/// Some columns of a product's inner dimension.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Part {
    pub size: Size,
    /// The first, and the one after the last.
    pub columns: [usize; 2],
}

impl Part {
    pub fn whole(size: Size) -> Self {
        Self { size, columns: [0, size.inner] }
    }

    /// The `first_columns`, and the others if there are any.
    pub fn halves(size: Size, first_columns: usize) -> impl Iterator<Item = Self> + Clone {
        let halves = [[0, first_columns], [first_columns, size.inner]].map(|columns| Self { size, columns });
        halves.into_iter().filter(|half| half.width() > 0)
    }

    pub fn width(self) -> usize {
        self.columns[1] - self.columns[0]
    }
}
