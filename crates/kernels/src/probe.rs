//! Asks how much attention some rows pay to each key, which is how a context's tokens are selected.

use std::ops::Range;

use crate::PAGE_TOKENS;

/// A question about one span, which has no packed prefix.
///
/// A key's *weight* is the sum of its probabilities over the rows, and over the query heads that read it. The rows
/// take a causal softmax over the first page, the `scored` pages and the pages from `tail` on. The others are
/// left out, so that the cost of a probe need not grow with the context.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Probe {
    /// An index into [`Batch::spans`](crate::Batch::spans).
    pub span: usize,
    /// Some of that span's rows in the batch.
    pub rows: Range<usize>,
    /// Depths in the span's table. There is one result for each KV head and each slot of these pages.
    pub scored: Range<usize>,
    pub tail: usize,
}

impl Probe {
    /// Each probability is cut to a whole number of these parts of one, so sums do not depend on their order.
    pub const UNITS: f32 = (1 << 24) as f32;

    /// The results for one KV head.
    pub fn slots(&self) -> usize {
        self.scored.len() * PAGE_TOKENS
    }

    /// The depths of the pages under the softmax, rising, in a table of `pages` pages.
    pub fn seen(&self, pages: usize) -> impl Iterator<Item = usize> {
        (0..pages).filter(|depth| *depth == 0 || self.scored.contains(depth) || *depth >= self.tail)
    }
}
