//! The attention of one layer.

use rekindle_kernels::{AttentionLayer, Backend, HeadNorms, Mask, PositionScales, Result, Rotary};

use super::loader::Loader;
use super::scratch::AttentionScratch;
use crate::spec::AttentionSpec;
use crate::tensors::AttentionTensors;

pub(crate) struct Attention<B: Backend> {
    qkv: B::Matrix,
    pub output: B::Matrix,
    pub layer: AttentionLayer<B>,
    /// Whether probes ask it for the weights of its keys. Only a group without a window can drop any.
    is_probed: bool,
    /// Its buffers in the [`AttentionScratch`].
    angles_buffer: usize,
    qkv_buffer: usize,
    attended_buffer: usize,
}

impl<B: Backend> Attention<B> {
    /// That of the layer at `index`.
    pub fn load(
        loader: &mut Loader<B>,
        index: usize,
        spec: &AttentionSpec,
        tensors: &AttentionTensors,
    ) -> crate::Result<Self> {
        let (group, layer) = loader.spec.kv_place(spec.kv_from.unwrap_or(index));
        let stores_kv = spec.kv_from.is_none();
        let value_norm = (spec.value_norm && stores_kv).then(|| loader.norm_with_gain(&vec![1.0; spec.head_dim]));
        let norms = HeadNorms {
            query: loader.optional_norm(&tensors.query_norm)?,
            key: loader.optional_norm(&tensors.key_norm)?,
            value: value_norm.transpose()?,
        };
        let (qkv, output) = (loader.stacked(&tensors.qkv)?, loader.linear(&tensors.output)?);

        let Loader { backend, weights, attention_rows, ffn_rows, attention_scratch: scratch, spec: model, .. } = loader;
        let sinks = tensors.sinks.as_ref().map(|name| weights.values(name)).transpose()?;
        let sinks = sinks.map(|sinks| backend.vector(&sinks)).transpose()?;
        let query_scales = spec.query_scaling.map(|scaling| {
            let factors = backend.vector(&scaling.factors(model.context_length));
            factors.map(|factors| PositionScales { step: scaling.step, factors })
        });
        let query_scales = query_scales.transpose()?;
        let (mask, score_divisor) = (Mask::causal_within(spec.window), spec.score_divisor);
        let (qkv_width, query_width) = (spec.qkv_width(), spec.query_width());
        Ok(Self {
            qkv,
            output,
            layer: AttentionLayer { group, layer, stores_kv, norms, query_scales, mask, score_divisor, sinks },
            is_probed: stores_kv && spec.window.is_none(),
            angles_buffer: scratch.angles.reserve([spec.frequencies(), spec.magnitudes()], || {
                let rotary = Rotary::new(*backend, &spec.frequencies(), &spec.magnitudes())?;
                Ok((rotary, backend.floats(*attention_rows, spec.head_dim)?))
            })?,
            qkv_buffer: scratch.qkv.reserve(qkv_width, || backend.floats(*attention_rows, qkv_width))?,
            attended_buffer: scratch.attended.reserve(query_width, || backend.operand(*ffn_rows, query_width))?,
        })
    }

    /// Computes the queries of the `normed` rows, and stores their keys and values.
    pub fn store(
        &self,
        backend: &mut B,
        batch: &B::Batch,
        normed: &B::Operand,
        scratch: &mut AttentionScratch<B>,
        pages: &mut [B::Pages],
    ) -> Result<()> {
        let (qkv, (_, angles)) = (scratch.qkv.get(self.qkv_buffer), scratch.angles.get(self.angles_buffer));
        backend.project(normed, &self.qkv, qkv)?;
        backend.rotate_and_store(batch, &self.layer, qkv, angles, &mut pages[self.layer.group])
    }

    /// Attends with the queries that [`store`](Self::store) has left, and returns what it found.
    pub fn attend<'s>(
        &self,
        backend: &mut B,
        batch: &B::Batch,
        scratch: &'s mut AttentionScratch<B>,
        pages: &[B::Pages],
        key_weights: &mut Vec<Vec<u64>>,
    ) -> Result<&'s B::Operand> {
        let (qkv, attended) = (scratch.qkv.get(self.qkv_buffer), scratch.attended.get(self.attended_buffer));
        let pages = &pages[self.layer.group];
        backend.attend(batch, &self.layer, qkv, pages, attended)?;
        if self.is_probed {
            backend.weigh_keys(batch, &self.layer, qkv, pages, key_weights)?;
        }
        Ok(attended)
    }
}
