//! Sampling and drafting on the device.

use super::DeviceOps;
use crate::Result;
use crate::run::{Gained, Lane, LaneChain};
use crate::sampling::{Pick, SampleBatch};
use crate::selection::{Blocks, Chain, Selection, Vocabulary};

pub trait SamplingOps: DeviceOps {
    /// A drafter's vocabulary and Markov head.
    type Selector: Send;

    fn selector(&mut self, vocabulary: Vocabulary) -> Result<Self::Selector>;

    /// Replaces the contents of `picks` with a token from each of the first `requests.rows.len()` rows of `logits`, as
    /// [`sampling`](crate::sampling) defines it. It waits for all earlier operations.
    fn sample(&mut self, logits: &Self::Floats, requests: &SampleBatch, picks: &mut Vec<Pick>) -> Result<()>;
    /// Drafts at least one chain as [`selection`](crate::selection) defines it, and returns them one after another.
    fn select(
        &mut self,
        selector: &mut Self::Selector,
        logits: &Self::Floats,
        blocks: &Blocks,
        chains: &[Chain],
    ) -> Result<Vec<Selection>>;

    /// Starts a [run](crate::run). `requests` has each lane's first row, with neither mask nor draft, and the others are
    /// the [rows after](SampleBatch::row_after) it. Until the run is finished, nothing may be sampled or selected.
    fn start_run(&mut self, lanes: &[Lane], requests: &SampleBatch) -> Result<()>;
    /// Drafts for some lanes as [`select`](Self::select) does, without waiting.
    fn queue_drafts(
        &mut self,
        selector: &mut Self::Selector,
        logits: &Self::Floats,
        blocks: &Blocks,
        chains: &[LaneChain],
    ) -> Result<()>;
    /// Ends a step, without waiting: picks from the lanes' rows, which follow one another, and advances the lanes.
    fn queue_picks(&mut self, logits: &Self::Floats) -> Result<()>;
    /// Waits for the run, and returns what each lane has gained.
    fn finish_run(&mut self) -> Result<Vec<Vec<Gained>>>;
}
