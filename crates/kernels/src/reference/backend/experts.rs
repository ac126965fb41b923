//! Mixtures of experts.

use std::collections::BTreeSet;

use crate::reference::Reference;
use crate::reference::experts::Experts;
use crate::reference::math::Rows;
use crate::{ExpertLayer, ExpertOps, ExpertShape, Result};

impl ExpertOps for Reference {
    type Experts = Experts;
    type ExpertScratch = u64;

    fn experts(&mut self, layer: ExpertLayer) -> Result<Experts> {
        Ok(Experts::new(self.format, layer))
    }

    fn expert_scratch(&mut self, _rows: usize, _shape: ExpertShape) -> Result<u64> {
        Ok(0)
    }

    fn apply_experts(
        &mut self,
        x: &Rows,
        router_logits: &Rows,
        experts: &Experts,
        experts_read: &mut u64,
        accumulate: bool,
        out: &mut Rows,
    ) -> Result<()> {
        if !accumulate {
            *out = x.iter().map(|row| vec![0.0; row.len()]).collect();
        }
        let mut used = BTreeSet::new();
        for ((row, logits), sums) in x.iter().zip(router_logits).zip(out) {
            for (expert, weight) in experts.route(logits) {
                if experts.shared != Some(expert) {
                    used.insert(expert);
                }
                sums.iter_mut().zip(experts.output(expert, row)).for_each(|(sum, term)| *sum += weight * term);
            }
        }
        *experts_read += used.len() as u64;
        Ok(())
    }

    fn experts_read(&mut self, experts_read: &u64) -> Result<u64> {
        Ok(*experts_read)
    }
}
