//! Sampling and drafting on the device.

use super::DeviceOps;
use crate::Result;
use crate::multi_step::{AcceptedToken, DecodeSequence, SequenceChain};
use crate::sampling::{SampleBatch, SampleResult};
use crate::selection::{Blocks, Chain, Selection, Vocabulary};

pub trait SamplingOps: DeviceOps {
    /// A drafter's vocabulary and Markov head.
    type Selector: Send;

    fn selector(&mut self, vocabulary: Vocabulary) -> Result<Self::Selector>;

    /// Replaces the contents of `samples` with a token from each of the first `requests.rows.len()` rows of `logits`,
    /// as [`sampling`](crate::sampling) defines it. It waits for all earlier operations.
    fn sample(&mut self, logits: &Self::Floats, requests: &SampleBatch, samples: &mut Vec<SampleResult>) -> Result<()>;
    /// Drafts at least one chain as [`selection`](crate::selection) defines it, and returns them one after another.
    fn select(
        &mut self,
        selector: &mut Self::Selector,
        logits: &Self::Floats,
        blocks: &Blocks,
        chains: &[Chain],
    ) -> Result<Vec<Selection>>;

    /// Starts a [multi-step decode](crate::multi_step). `requests` has each sequence's first row, with neither mask nor
    /// draft, and the others are the [rows after](SampleBatch::row_after) it. Until the decode is finished,
    /// [`sample`](Self::sample) and [`select`](Self::select) must not be called.
    fn start_multi_step(&mut self, sequences: &[DecodeSequence], requests: &SampleBatch) -> Result<()>;
    /// Drafts for some sequences as [`select`](Self::select) does, without waiting. The chains go on after the first
    /// `drafted` tokens of this step's drafts, which earlier calls have drawn. Each sequence has a row for one more.
    fn queue_drafts(
        &mut self,
        selector: &mut Self::Selector,
        logits: &Self::Floats,
        blocks: &Blocks,
        chains: &[SequenceChain],
        drafted: usize,
    ) -> Result<()>;
    /// Ends a step, without waiting: samples the sequences' rows, which follow one another, and advances each sequence.
    fn queue_sampling(&mut self, logits: &Self::Floats) -> Result<()>;
    /// Waits for all steps, and returns each sequence's accepted tokens.
    fn finish_multi_step(&mut self) -> Result<Vec<Vec<AcceptedToken>>>;
}
