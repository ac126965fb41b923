//! Sampling and drafting.

use crate::cuda::buffers::Floats;
use crate::cuda::device::Cuda;
use crate::cuda::selector::Selector;
use crate::run::{Gained, Lane, LaneChain};
use crate::sampling::{Pick, SampleBatch};
use crate::selection::{Blocks, Chain, Selection, Vocabulary};
use crate::{Result, SamplingOps};

impl SamplingOps for Cuda {
    type Selector = Selector;

    fn selector(&mut self, vocabulary: Vocabulary) -> Result<Selector> {
        Selector::new(&self.stream, self.target, vocabulary)
    }

    fn sample(&mut self, logits: &Floats, requests: &SampleBatch, picks: &mut Vec<Pick>) -> Result<()> {
        self.sampler.sample(&self.stream, &logits.0, requests, &self.lanes, picks)
    }

    fn select(
        &mut self,
        selector: &mut Selector,
        logits: &Floats,
        blocks: &Blocks,
        chains: &[Chain],
    ) -> Result<Vec<Selection>> {
        selector.select(&self.stream, &logits.0, blocks, chains)
    }

    fn start_run(&mut self, lanes: &[Lane], requests: &SampleBatch) -> Result<()> {
        self.sampler.start_run(&self.stream, lanes, requests)?;
        self.lanes.start(&self.stream, lanes)
    }

    fn queue_drafts(
        &mut self,
        selector: &mut Selector,
        logits: &Floats,
        blocks: &Blocks,
        chains: &[LaneChain],
    ) -> Result<()> {
        selector.queue_drafts(&self.stream, &logits.0, blocks, chains, &self.lanes)
    }

    fn queue_picks(&mut self, logits: &Floats) -> Result<()> {
        self.sampler.queue_picks(&self.stream, &logits.0, &mut self.lanes)
    }

    fn finish_run(&mut self) -> Result<Vec<Vec<Gained>>> {
        self.sampler.finish_run(&self.stream, &mut self.lanes)
    }
}
