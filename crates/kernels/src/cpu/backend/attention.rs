//! Rotary embeddings and paged attention.

use crate::cpu::attention::Context;
use crate::cpu::batch::LoadedBatch;
use crate::cpu::buffers::{Floats, Operand};
use crate::cpu::pages::Pages;
use crate::cpu::rotary::Rotation;
use crate::cpu::{Cpu, attention, rotary};
use crate::{AttentionLayer, AttentionOps, Mask, Result, Rotary};

impl AttentionOps for Cpu {
    fn angles(&mut self, batch: &LoadedBatch, rotary: &Rotary<Self>, out: &mut Floats) -> Result<()> {
        rotary::angles(&mut self.pool, batch, &rotary.frequencies, &rotary.magnitudes, out);
        Ok(())
    }

    fn rotate_and_store(
        &mut self,
        batch: &LoadedBatch,
        layer: &AttentionLayer<Self>,
        qkv: &mut Floats,
        angles: &Floats,
        pages: &mut Pages,
    ) -> Result<()> {
        Rotation { kernel: &*self.kernel, layer, angles }.rotate_and_store(&mut self.pool, batch, qkv, pages);
        Ok(())
    }

    fn attend(
        &mut self,
        batch: &LoadedBatch,
        layer: &AttentionLayer<Self>,
        qkv: &Floats,
        pages: &Pages,
        out: &mut Operand,
    ) -> Result<()> {
        self.attention.run(&*self.kernel, &mut self.pool, &Context::new(batch, pages, layer, layer.mask), qkv, out)
    }

    fn weigh_keys(
        &mut self,
        batch: &LoadedBatch,
        layer: &AttentionLayer<Self>,
        qkv: &Floats,
        pages: &Pages,
        out: &mut Vec<Vec<u64>>,
    ) -> Result<()> {
        out.resize(batch.probes.len(), Vec::new());
        for (probe, out) in batch.probes.iter().zip(out) {
            let context = Context::new(batch, pages, layer, Mask::CAUSAL);
            attention::weigh(&*self.kernel, &mut self.pool, &context, probe, qkv, out);
        }
        Ok(())
    }
}
