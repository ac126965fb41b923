//! Sampling and drafting.

use crate::cpu::Cpu;
use crate::cpu::buffers::Floats;
use crate::cpu::sampler::Sampler;
use crate::cpu::selector::Selector;
use crate::multi_step::host::{MultiStepState, multi_step_on_the_host};
use crate::sampling::{SampleBatch, SampleResult};
use crate::selection::{Blocks, Chain, Selection, Vocabulary};
use crate::{Result, SamplingOps};

impl SamplingOps for Cpu {
    type Selector = Selector;

    fn selector(&mut self, vocabulary: Vocabulary) -> Result<Selector> {
        Selector::new(vocabulary)
    }

    fn sample(&mut self, logits: &Floats, requests: &SampleBatch, samples: &mut Vec<SampleResult>) -> Result<()> {
        Sampler::sample(&mut self.sampler, &*self.kernel, &mut self.pool, logits, requests, samples)
    }

    fn select(
        &mut self,
        selector: &mut Selector,
        logits: &Floats,
        blocks: &Blocks,
        chains: &[Chain],
    ) -> Result<Vec<Selection>> {
        Ok(selector.select(&*self.kernel, &mut self.pool, logits, blocks, chains))
    }

    multi_step_on_the_host!();
}
