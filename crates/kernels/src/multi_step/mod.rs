//! Multi-step decode: several steps are queued at once, each going on from the tokens that the one before has sampled.
//!
//! In every step a sequence has a row for its last token, and one for each token of a draft. A row's sampled token is
//! *accepted* if the drafted tokens before it were the ones sampled. A fault in a draft or a sample
//! stands as token 0.
//!
//! The host cannot know how far a sequence has come, so it plans every batch as if all rows had been accepted. The back
//! end moves each span of [`Batch::sequence_ids`](crate::Batch::sequence_ids) back by the rows that were not, and fills
//! in its [`OPEN`] tokens.

pub(crate) mod host;

use crate::sampling::SampleResult;
use crate::selection::{Chain, MAX_DEPTH};

/// The most steps in a multi-step decode.
pub const MAX_STEPS: usize = 32;
/// The most rows that a sequence has in all its steps together.
pub const MAX_SEQUENCE_ROWS: usize = 256;
/// A span's rows stand for the sequence's last token and then for the tokens of its draft, less the
/// [skipped](crate::Batch::skipped_tokens) ones.
pub const OPEN: u32 = u32::MAX;

/// A sequence in a multi-step decode.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct DecodeSequence {
    /// Its last token before the first step.
    pub anchor: u32,
    /// In each step. With more than one, each step needs a new draft.
    pub rows: usize,
}

impl DecodeSequence {
    pub(crate) fn assert_fits(&self, steps: usize) {
        assert!(
            (1..=1 + MAX_DEPTH).contains(&self.rows) && steps <= MAX_STEPS && steps * self.rows <= MAX_SEQUENCE_ROWS
        );
    }
}

/// How a sequence's drafts are drawn.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct SequenceChain {
    /// Its index among the sequences of the decode.
    pub sequence_id: usize,
    /// That of the first step. Later ones are [moved on](Chain::moved_on). A draw by ticket makes the ratio test.
    pub chain: Chain,
}

/// A sampled token that extends its sequence.
#[derive(Debug, Clone, PartialEq)]
pub struct AcceptedToken {
    /// Among the sequence's rows in its step, so also the number of drafted tokens that were right before it.
    pub row: usize,
    pub sample: SampleResult,
}
