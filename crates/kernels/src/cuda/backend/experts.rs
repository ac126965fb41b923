//! Mixtures of experts.

use crate::cuda::buffers::{Floats, Operand};
use crate::cuda::device::Cuda;
use crate::cuda::experts::{Activations, ExpertScratch, Experts};
use crate::{ExpertLayer, ExpertOps, ExpertShape, Result};

impl ExpertOps for Cuda {
    type Experts = Experts;
    type ExpertScratch = ExpertScratch;

    fn experts(&mut self, layer: ExpertLayer) -> Result<Experts> {
        Experts::new(&self.stream, self.target, layer)
    }

    fn expert_scratch(&mut self, rows: usize, shape: ExpertShape) -> Result<ExpertScratch> {
        self.live_rows.want();
        ExpertScratch::new(&self.stream, self.target, rows, shape)
    }

    fn apply_experts(
        &mut self,
        Operand(x): &Operand,
        Floats(router_logits): &Floats,
        experts: &Experts,
        scratch: &mut ExpertScratch,
        accumulate: bool,
        Floats(out): &mut Floats,
    ) -> Result<()> {
        let live_rows = self.live_rows.of(x.count);
        scratch.apply(&self.stream, experts, Activations { x, router_logits, live_rows, accumulate, out })
    }

    fn experts_read(&mut self, scratch: &ExpertScratch) -> Result<u64> {
        scratch.experts_read(&self.stream)
    }
}
