//! How one layer's state lies in its page, on every back end.

use std::ops::Range;

use super::{MAX_STATE_CHUNK, MAX_UNCONFIRMED, RecurrentShape};
use crate::Format;

/// A page starts with its base as a little-endian `u32`, which only a layer with matrices keeps.
const HEADER_BYTES: usize = 256;
const ROW_ALIGNMENT: usize = 64;
const PAGE_ALIGNMENT: usize = 4096;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct StateLayout {
    pub shape: RecurrentShape,
    /// That of the log. The matrices are f32, and are never rounded.
    pub format: Format,
    /// The base moves by multiples of so many tokens, as far as it can without passing the confirmed ones.
    pub chunk: usize,
}

impl StateLayout {
    pub fn new(shape: RecurrentShape, format: Format, chunk: usize) -> Self {
        assert!((1..=MAX_STATE_CHUNK).contains(&chunk));
        Self { shape, format, chunk: if shape.matrix_values() > 0 { chunk } else { 1 } }
    }

    /// The bytes of the matrices, in the order `[value head, tile of value columns, key dimension, column in tile]`.
    pub fn matrices(&self) -> Range<usize> {
        HEADER_BYTES..HEADER_BYTES + size_of::<f32>() * self.shape.matrix_values()
    }

    /// The log is a ring of so many rows.
    pub fn log_rows(&self) -> usize {
        (self.shape.taps - 1) + (self.chunk - 1) + MAX_UNCONFIRMED + self.shape.kind.spare_log_rows()
    }

    /// The bytes from one row of the log to the next.
    pub fn log_stride(&self) -> usize {
        self.logged_bytes().next_multiple_of(ROW_ALIGNMENT)
    }

    /// The bytes of the log's row for the token at `position`.
    pub fn logged_row(&self, position: usize) -> Range<usize> {
        let start = self.matrices().end + position % self.log_rows() * self.log_stride();
        start..start + self.logged_bytes()
    }

    /// The positions that the log must have for a state with this `base` to go on from `position`.
    pub fn logged_positions(&self, base: usize, position: usize) -> Range<usize> {
        base.saturating_sub(self.shape.taps - 1)..position
    }

    /// Where the `base` moves to once the tokens before `confirmed` are certain.
    pub fn base_after(&self, base: usize, confirmed: usize) -> usize {
        confirmed - (confirmed - base) % self.chunk
    }

    pub fn page_bytes(&self) -> usize {
        (self.matrices().end + self.log_rows() * self.log_stride()).next_multiple_of(PAGE_ALIGNMENT)
    }

    pub(super) fn logged_bytes(&self) -> usize {
        self.shape.logged_width() * self.format.size()
    }
}
