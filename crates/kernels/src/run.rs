//! A *run*: steps that are queued at once, each going on from the tokens that the one before has picked.
//!
//! Each reply is a *lane*. In every step it has a row for its last token, and one for each token of a draft. A row's pick
//! *counts* if the drafted tokens before it were the ones picked. A fault, in a draft or a pick, stands as token 0.
//!
//! The host cannot know how far a lane has come, so it plans every batch as if all picks had counted. The back end moves
//! each span of [`Batch::lanes`](crate::Batch::lanes) back by the picks that did not, and fills in its [`OPEN`] tokens.

use crate::sampling::Pick;
use crate::selection::{Chain, MAX_DEPTH};

/// The most steps in a run.
pub const MAX_STEPS: usize = 32;
/// The most rows that a lane has in all its steps together.
pub const MAX_LANE_ROWS: usize = 256;
/// In a span's first row it stands for the lane's last token, and in the others for the tokens of its draft.
pub const OPEN: u32 = u32::MAX;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Lane {
    /// Its last token before the run.
    pub anchor: u32,
    /// In each step. With more than one, each step needs a new draft.
    pub rows: usize,
}

impl Lane {
    pub(crate) fn assert_fits(&self, steps: usize) {
        assert!((1..=1 + MAX_DEPTH).contains(&self.rows) && steps <= MAX_STEPS && steps * self.rows <= MAX_LANE_ROWS);
    }
}

/// How a lane's drafts are drawn.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct LaneChain {
    pub lane: usize,
    /// That of the first step. Later ones are [moved on](Chain::moved_on). A draw by ticket makes the ratio test.
    pub chain: Chain,
}

/// A pick that counts.
#[derive(Debug, Clone, PartialEq)]
pub struct Gained {
    /// Among the lane's rows in its step, so also the number of drafted tokens that were right before it.
    pub row: usize,
    pub pick: Pick,
}
