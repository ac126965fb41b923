//! One pass through the model.

use rekindle_kernels::Batch;
use rekindle_kernels::sampling::SampleBatch;

/// Everything that one pass through the model needs.
#[derive(Debug, Default)]
pub struct Step {
    pub batch: Batch,
    /// One row for each of the batch's outputs.
    pub sampling: SampleBatch,
    /// Pairs of a sampling row and a token whose log-probability is added to that row's likeliest.
    pub candidates: Vec<[u32; 2]>,
    /// The sampling rows whose token's rank is to be reported.
    pub ranked: Vec<usize>,
    /// Where the drafter stores the features of the batch's rows. Its outputs are those rows.
    pub features: Batch,
}

impl Step {
    /// Empties the step and keeps its allocations.
    pub fn clear(&mut self) {
        self.batch.clear();
        self.sampling.clear();
        self.candidates.clear();
        self.ranked.clear();
        self.features.clear();
    }

    pub fn is_empty(&self) -> bool {
        self.batch.tokens.is_empty()
    }
}
