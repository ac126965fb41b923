//! What a page holds.

use arrayvec::ArrayVec;
use rekindle_kernels::PAGE_TOKENS;

use crate::Key;

/// In this order siblings lie together, and the one that shares most tokens with a query lies next
/// to it, so a partial match costs no scan.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Content {
    pub parent: Key,
    pub tokens: ArrayVec<u32, PAGE_TOKENS>,
}

impl Content {
    pub fn new(parent: Key, tokens: &[u32]) -> Self {
        Self { parent, tokens: tokens.iter().copied().collect() }
    }

    pub fn key(&self) -> Key {
        self.parent.followed_by(&self.tokens)
    }

    /// How many of `tokens` it starts with.
    pub fn shared(&self, tokens: &[u32]) -> usize {
        self.tokens.iter().zip(tokens).take_while(|(a, b)| a == b).count()
    }
}
