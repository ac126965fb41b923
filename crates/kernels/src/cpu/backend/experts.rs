//! Mixtures of experts.

use crate::cpu::Cpu;
use crate::cpu::buffers::{Floats, Operand};
use crate::cpu::experts::{ExpertScratch, Experts};
use crate::{ExpertLayer, ExpertOps, ExpertShape, Result};

impl ExpertOps for Cpu {
    type Experts = Experts;
    type ExpertScratch = ExpertScratch;

    fn experts(&mut self, layer: ExpertLayer) -> Result<Experts> {
        Experts::pack(&mut self.packer(), layer)
    }

    fn expert_scratch(&mut self, rows: usize, shape: ExpertShape) -> Result<ExpertScratch> {
        ExpertScratch::new(self.kernel.layout(), rows, shape)
    }

    fn apply_experts(
        &mut self,
        x: &Operand,
        router_logits: &Floats,
        experts: &Experts,
        scratch: &mut ExpertScratch,
        accumulate: bool,
        out: &mut Floats,
    ) -> Result<()> {
        experts.run(&*self.kernel, &mut self.pool, x, router_logits, scratch);
        scratch.sum(&*self.kernel, &mut self.pool, x.rows, accumulate, out);
        Ok(())
    }

    fn experts_read(&mut self, scratch: &ExpertScratch) -> Result<u64> {
        Ok(scratch.experts_read)
    }
}
