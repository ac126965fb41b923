//! A recurrent layer, up to its output projection.

use rekindle_kernels::state::Recurrence;
use rekindle_kernels::{Backend, HeadWeights, RecurrentInputs, RecurrentWeights, Result};

use super::loader::Loader;
use super::scratch::MixerScratch;
use crate::spec::RecurrentSpec;
use crate::tensors::{Linear, RecurrentTensors};

pub(super) struct Recurrent<B: Backend> {
    input: B::Matrix,
    /// The projection to the per-head columns and its buffer, if it cannot be stacked with the others.
    per_head: Option<(B::Matrix, usize)>,
    layer: B::RecurrentLayer,
    /// Its buffers in the [`MixerScratch`].
    input_buffer: usize,
    scratch_buffer: usize,
    mixed_buffer: usize,
}

impl<B: Backend> Recurrent<B> {
    /// That of the layer at `index`.
    pub fn load(
        loader: &mut Loader<B>,
        index: usize,
        spec: &RecurrentSpec,
        tensors: &RecurrentTensors,
    ) -> crate::Result<Self> {
        let is_quantized = |linear: &Linear| -> crate::Result<_> {
            Ok(loader.weights.loaded_encoding(&linear.weight)?.quant().is_some())
        };
        let is_per_head_apart = match tensors.per_head.first() {
            Some(per_head) => is_quantized(per_head)? != is_quantized(&tensors.inputs[0])?,
            None => false,
        };
        let (input, per_head) = if is_per_head_apart {
            (loader.stacked(&tensors.inputs)?, Some(loader.stacked(&tensors.per_head)?))
        } else {
            (loader.stacked(&[&tensors.inputs[..], &tensors.per_head].concat())?, None)
        };
        let layer = load_weights(loader, index, spec, tensors)?;

        let (shape, Loader { backend, ffn_rows: rows, spans, mixer_scratch: scratch, .. }) = (spec.shape, loader);
        let apart_width = if is_per_head_apart { shape.columns().per_head().len() } else { 0 };
        let (input_width, value_width) = (shape.input_width() - apart_width, shape.value_width());
        let per_head = per_head.map(|matrix| {
            let buffer = scratch.side_inputs.reserve(apart_width, || backend.floats(*rows, apart_width));
            buffer.map(|buffer| (matrix, buffer))
        });
        Ok(Self {
            input,
            per_head: per_head.transpose()?,
            layer,
            input_buffer: scratch.inputs.reserve(input_width, || backend.floats(*rows, input_width))?,
            scratch_buffer: scratch.recurrent.reserve(shape, || backend.recurrent_scratch(*rows, *spans, shape))?,
            mixed_buffer: scratch.mixed.reserve(value_width, || backend.operand(*rows, value_width))?,
        })
    }

    /// Takes the `normed` rows into their sequences' states, and returns what the layer gives for them.
    pub fn mix<'s>(
        &self,
        backend: &mut B,
        batch: &B::Batch,
        normed: &B::Operand,
        scratch: &'s mut MixerScratch<B>,
        states: &mut B::StatePages,
    ) -> Result<&'s B::Operand> {
        let (rows, mixed) = (scratch.inputs.get(self.input_buffer), scratch.mixed.get(self.mixed_buffer));
        backend.project(normed, &self.input, rows)?;
        let mut inputs = RecurrentInputs { rows: &*rows, per_head: None };
        if let Some((matrix, buffer)) = &self.per_head {
            let per_head = scratch.side_inputs.get(*buffer);
            backend.project(normed, matrix, per_head)?;
            inputs.per_head = Some(per_head);
        }
        backend.recur(batch, &self.layer, inputs, states, scratch.recurrent.get(self.scratch_buffer), mixed)?;
        Ok(mixed)
    }
}

/// What lies between the input and output projections.
fn load_weights<B: Backend>(
    loader: &mut Loader<B>,
    index: usize,
    spec: &RecurrentSpec,
    tensors: &RecurrentTensors,
) -> crate::Result<B::RecurrentLayer> {
    let (files, shape) = (loader.weights, spec.shape);
    let optional = |name: &Option<String>| name.as_ref().map(|name| files.values(name)).transpose();
    let (conv, conv_bias) = (files.values(&tensors.conv.weight)?, optional(&tensors.conv.bias)?);
    let layer = loader.spec.recurrent_layers().take_while(|&(earlier, _)| earlier < index).count();
    let weights = RecurrentWeights { shape, layer, conv: &conv, conv_bias: conv_bias.as_deref(), heads: None };
    let Some(names) = &tensors.heads else { return Ok(loader.backend.recurrent_layer(weights)?) };

    let mut decay_rates = files.values(&names.decay_rates)?;
    if spec.log_decay_rates {
        // The power is taken in f64 so that every C library gives these bits.
        decay_rates.iter_mut().for_each(|rate| *rate = -f64::from(*rate).exp() as f32);
    } else if decay_rates.iter().any(|&rate| rate > 0.0) {
        return Err(files.mismatched(format!("layer {index} has a decay rate (ssm_a) that is above zero")));
    }
    // These gains are stored as they are, even where the model's other norms add an offset.
    let norm_gain = files.values(&names.norm)?;
    let heads = HeadWeights {
        order: spec.key_head_order,
        decay_rates: &decay_rates,
        step_bias: &files.values(&names.step_bias)?,
        skip: &optional(&names.skip)?.unwrap_or_default(),
        norm_width: match shape.kind {
            Recurrence::Mamba2 => shape.value_width() / shape.key_heads,
            _ => shape.value_dim,
        },
        norm_gain: &norm_gain.repeat(shape.value_width() / norm_gain.len()),
        norm_epsilon: loader.spec.norm_epsilon,
    };
    Ok(loader.backend.recurrent_layer(RecurrentWeights { heads: Some(heads), ..weights })?)
}
