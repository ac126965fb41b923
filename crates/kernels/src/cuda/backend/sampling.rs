//! Sampling and drafting.

use crate::cuda::buffers::Floats;
use crate::cuda::device::Cuda;
use crate::cuda::selector::Selector;
use crate::multi_step::{AcceptedToken, DecodeSequence, SequenceChain};
use crate::sampling::{SampleBatch, SampleResult};
use crate::selection::{Blocks, Chain, Selection, Vocabulary};
use crate::{Result, SamplingOps};

impl SamplingOps for Cuda {
    type Selector = Selector;

    fn selector(&mut self, vocabulary: Vocabulary) -> Result<Selector> {
        Selector::new(&self.stream, self.target, vocabulary)
    }

    fn sample(&mut self, logits: &Floats, requests: &SampleBatch, samples: &mut Vec<SampleResult>) -> Result<()> {
        self.sampler.sample(&self.stream, &logits.0, requests, &self.multi_step, samples)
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

    fn start_multi_step(&mut self, sequences: &[DecodeSequence], requests: &SampleBatch) -> Result<()> {
        self.sampler.start_multi_step(&self.stream, sequences, requests)?;
        self.multi_step.start(&self.stream, sequences)
    }

    fn queue_drafts(
        &mut self,
        selector: &mut Selector,
        logits: &Floats,
        blocks: &Blocks,
        chains: &[SequenceChain],
        drafted: usize,
    ) -> Result<()> {
        selector.queue_drafts(&self.stream, &logits.0, blocks, chains, drafted, &self.multi_step)
    }

    fn queue_sampling(&mut self, logits: &Floats) -> Result<()> {
        self.sampler.queue_sampling(&self.stream, &logits.0, &mut self.multi_step)
    }

    fn finish_multi_step(&mut self) -> Result<Vec<Vec<AcceptedToken>>> {
        self.sampler.finish_multi_step(&self.stream, &mut self.multi_step)
    }
}
