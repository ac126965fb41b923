//! The attention of one layer.

use rekindle_kernels::{AttentionLayer, Backend, HeadNorms, Mask, PositionScales, Result, Rotary};

use super::loader::Loader;
use super::scratch::MixerScratch;
use crate::spec::AttentionSpec;
use crate::tensors::AttentionTensors;

pub(crate) struct Attention<B: Backend> {
    qkv: B::Matrix,
    /// The output gate's projection, and its buffer.
    gate: Option<(B::Matrix, usize)>,
    pub layer: AttentionLayer<B>,
    /// Whether probes ask it for the weights of its keys. Only a group without a window can drop any.
    is_probed: bool,
    /// Its buffers in the [`MixerScratch`].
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
        let mut qkv = tensors.qkv.iter().map(|linear| loader.map(linear)).collect::<crate::Result<Vec<_>>>()?;
        let mut gate = None;
        if spec.output_gate {
            let [queries, gates] = qkv[0].deinterleaved(spec.head_dim)?;
            (qkv[0], gate) = (queries, Some(loader.stack(&[gates])?));
        }
        let qkv = loader.stack(&qkv)?;

        let Loader { backend, weights, attention_rows, ffn_rows, mixer_scratch: scratch, spec: model, .. } = loader;
        let sinks = tensors.sinks.as_ref().map(|name| weights.values(name)).transpose()?;
        let sinks = sinks.map(|sinks| backend.vector(&sinks)).transpose()?;
        let query_scales = spec.query_scaling.map(|scaling| {
            let factors = backend.vector(&scaling.factors(model.context_length));
            factors.map(|factors| PositionScales { step: scaling.step, factors })
        });
        let query_scales = query_scales.transpose()?;
        let (mask, score_divisor) = (Mask::causal_within(spec.window), spec.score_divisor);
        let (qkv_width, query_width) = (spec.qkv_width(), spec.query_width());
        let gate = gate.map(|gate| {
            let buffer = scratch.side_inputs.reserve(query_width, || backend.floats(*ffn_rows, query_width));
            buffer.map(|buffer| (gate, buffer))
        });
        Ok(Self {
            qkv,
            gate: gate.transpose()?,
            layer: AttentionLayer { group, layer, stores_kv, norms, query_scales, mask, score_divisor, sinks },
            is_probed: stores_kv && spec.window.is_none(),
            angles_buffer: scratch.angles.reserve([spec.frequencies(), spec.magnitudes()], || {
                let rotary = Rotary::new(*backend, &spec.frequencies(), &spec.magnitudes())?;
                Ok((rotary, backend.floats(*attention_rows, spec.head_dim)?))
            })?,
            qkv_buffer: scratch.inputs.reserve(qkv_width, || backend.floats(*attention_rows, qkv_width))?,
            attended_buffer: scratch.mixed.reserve(query_width, || backend.operand(*ffn_rows, query_width))?,
        })
    }

    /// Computes the queries of the `normed` rows, and stores their keys and values.
    pub fn store(
        &self,
        backend: &mut B,
        batch: &B::Batch,
        normed: &B::Operand,
        scratch: &mut MixerScratch<B>,
        pages: &mut [B::Pages],
    ) -> Result<()> {
        let (qkv, (_, angles)) = (scratch.inputs.get(self.qkv_buffer), scratch.angles.get(self.angles_buffer));
        backend.project(normed, &self.qkv, qkv)?;
        backend.rotate_and_store(batch, &self.layer, qkv, angles, &mut pages[self.layer.group])
    }

    /// Attends with the queries that [`store`](Self::store) has left for the `normed` rows, and returns what it found.
    pub fn attend<'s>(
        &self,
        backend: &mut B,
        batch: &B::Batch,
        normed: &B::Operand,
        scratch: &'s mut MixerScratch<B>,
        pages: &[B::Pages],
        key_weights: &mut Vec<Vec<u64>>,
    ) -> Result<&'s B::Operand> {
        let (qkv, attended) = (scratch.inputs.get(self.qkv_buffer), scratch.mixed.get(self.attended_buffer));
        let pages = &pages[self.layer.group];
        backend.attend(batch, &self.layer, qkv, pages, attended)?;
        if self.is_probed {
            backend.weigh_keys(batch, &self.layer, qkv, pages, key_weights)?;
        }
        if let Some((gate, buffer)) = &self.gate {
            let gates = scratch.side_inputs.get(*buffer);
            backend.project(normed, gate, gates)?;
            backend.scale_by_sigmoid(gates, attended)?;
        }
        Ok(attended)
    }
}
