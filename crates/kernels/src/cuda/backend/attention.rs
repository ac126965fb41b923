//! Rotary embeddings and paged attention.

use crate::cuda::attention::LayerStep;
use crate::cuda::batch::LoadedBatch;
use crate::cuda::buffers::{Floats, Operand};
use crate::cuda::device::Cuda;
use crate::cuda::pages::Pages;
use crate::{AttentionLayer, AttentionOps, Result, Rotary};

impl AttentionOps for Cuda {
    fn angles(&mut self, batch: &LoadedBatch, rotary: &Rotary<Self>, out: &mut Floats) -> Result<()> {
        self.rowwise.angles(&self.stream, batch, &rotary.frequencies, &rotary.magnitudes, &mut out.0)
    }

    fn rotate_and_store(
        &mut self,
        batch: &LoadedBatch,
        layer: &AttentionLayer<Self>,
        qkv: &mut Floats,
        angles: &Floats,
        pages: &mut Pages,
    ) -> Result<()> {
        LayerStep::new(&self.stream, batch, layer, &pages.pool, &qkv.0).rotate_and_store(&angles.0)
    }

    fn attend(
        &mut self,
        batch: &LoadedBatch,
        layer: &AttentionLayer<Self>,
        qkv: &Floats,
        pages: &Pages,
        out: &mut Operand,
    ) -> Result<()> {
        LayerStep::new(&self.stream, batch, layer, &pages.pool, &qkv.0).attend(&mut out.0)
    }

    fn weigh_keys(
        &mut self,
        batch: &LoadedBatch,
        layer: &AttentionLayer<Self>,
        qkv: &Floats,
        pages: &Pages,
        out: &mut Vec<Vec<u64>>,
    ) -> Result<()> {
        LayerStep::new(&self.stream, batch, layer, &pages.pool, &qkv.0).weigh_keys(out)
    }
}
