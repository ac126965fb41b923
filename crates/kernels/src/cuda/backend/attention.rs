//! Rotary embeddings and paged attention.

use crate::cuda::Cuda;
use crate::cuda::attention::Layer;
use crate::cuda::batch::LoadedBatch;
use crate::cuda::buffers::{Floats, Operand};
use crate::cuda::pages::Pages;
use crate::{AttentionLayer, AttentionOps, Error, Result, Rotary};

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
        if !layer.stores_kv || layer.norms.value.is_some() || layer.query_scales.is_some() {
            return Err(Error::Unsupported("this back end has no kernel for this attention layer".to_owned()));
        }
        Layer::new(&self.stream, batch, &pages.pool, layer.layer, &qkv.0).rotate_and_store(&layer.norms, &angles.0)
    }

    fn attend(
        &mut self,
        batch: &LoadedBatch,
        layer: &AttentionLayer<Self>,
        qkv: &Floats,
        pages: &Pages,
        out: &mut Operand,
    ) -> Result<()> {
        if layer.sinks.is_some() || layer.score_divisor != (pages.pool.layout.shape.head_dim as f32).sqrt() {
            return Err(Error::Unsupported("this back end has no kernel for this attention layer".to_owned()));
        }
        Layer::new(&self.stream, batch, &pages.pool, layer.layer, &qkv.0).attend(layer.mask, &mut out.0)
    }

    fn weigh_keys(
        &mut self,
        batch: &LoadedBatch,
        layer: &AttentionLayer<Self>,
        qkv: &Floats,
        pages: &Pages,
        out: &mut Vec<Vec<u64>>,
    ) -> Result<()> {
        out.resize(batch.questions.len(), Vec::new());
        let layer = Layer::new(&self.stream, batch, &pages.pool, layer.layer, &qkv.0);
        batch.questions.iter().zip(out).try_for_each(|(&question, out)| layer.weigh_keys(question, out))
    }
}
