//! The state of recurrent layers, which a sequence has in place of keys and values.
//!
//! Each layer's state is one page. It holds the layer's *matrices* as they were at some position, the *base*, and a
//! *log* of the layer's inputs since then, with those before the base that its convolution still reaches. A step
//! replays the log up to its span's first row, computes the span, and logs it. The base moves only over tokens that
//! are *confirmed*. So a rejected draft is rolled back by starting the next span before it, and a page that was left
//! after the position `p` serves as a snapshot of every position from its base to `p`.
//!
//! A page of zeros is the state before the first token.

mod dense;
mod layout;
mod shape;

pub use dense::DenseState;
pub use layout::StateLayout;
pub use shape::{InputColumns, Recurrence, RecurrentShape};

use crate::PageId;

/// The most tokens that a span may end after its [confirmed](StateSpan::confirmed) ones.
pub const MAX_UNCONFIRMED: usize = 15;
/// A back end may move the base only in chunks, of at most so many tokens.
pub const MAX_STATE_CHUNK: usize = MAX_UNCONFIRMED + 1;

/// The recurrent state of one of a batch's sequences. Its positions are those of the batch's first group.
///
/// The span starts no earlier than what any earlier span confirmed, and no later than where the last one ended.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct StateSpan {
    /// By layer. They are this sequence's alone, and are updated in place.
    pub pages: Vec<PageId>,
    /// No later span starts before this position. It never falls, and is at most the span's end. In a multi-step decode
    /// it may lie before the span.
    pub confirmed: usize,
    /// By rising position. A batch has at most [`Limits::outputs`](crate::Limits::outputs) in all its spans.
    pub snapshots: Vec<Snapshot>,
}

/// Asks a step for a copy of a sequence's state, from which a span can start at `position`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Snapshot {
    /// From what the span before confirmed, up to what this one does. It may lie before this span's first row.
    pub position: usize,
    /// By layer. They hold zeros before the step.
    pub pages: Vec<PageId>,
}
