//! The decoder of Llama, Qwen2, Qwen3 and Mistral, written once for every back end.

use rekindle_kernels::{Backend, HeadNorms, Limits, Mask, Norm};

use crate::weights::{Mapped, Weights};
use crate::{Checkpoint, DecoderConfig, Result};

/// A model's weights on a device, and the buffers that a step passes through.
pub struct Decoder<B: Backend> {
    embedding: B::Matrix,
    /// `None` if the embedding serves as the head.
    head: Option<B::Matrix>,
    layers: Vec<Layer<B>>,
    final_norm: Norm<B>,
    frequencies: B::Vector,
    buffers: Buffers<B>,
    key_weights: Vec<Vec<u64>>,
}

struct Layer<B: Backend> {
    attention_norm: Norm<B>,
    qkv: B::Matrix,
    head_norms: Option<HeadNorms<B>>,
    output: B::Matrix,
    mlp_norm: Norm<B>,
    gate_up: B::GatedMatrix,
    down: B::Matrix,
}

struct Buffers<B: Backend> {
    angles: B::Floats,
    normed: B::Operand,
    qkv: B::Floats,
    gated: B::Operand,
    all_rows: Stream<B>,
    output_rows: Stream<B>,
    logits: B::Floats,
}

/// The residual stream of some rows, and what attention found for them.
struct Stream<B: Backend> {
    residual: B::Floats,
    attended: B::Operand,
}

impl<B: Backend> Decoder<B> {
    /// Packs the weights for `backend`, with room for any batch within `limits`.
    pub fn load(backend: &mut B, checkpoint: &Checkpoint, limits: Limits) -> Result<Self> {
        let config = checkpoint.config();
        let mut loader = Loader { backend, weights: &checkpoint.weights, config };
        Ok(Self {
            // The largest tensors come first, so that their mappings are gone before the rest takes its memory.
            embedding: loader.linear("model.", &["embed_tokens"], false)?,
            head: (!config.tied_head).then(|| loader.linear("", &["lm_head"], false)).transpose()?,
            layers: (0..config.attention.layers).map(|index| loader.layer(index)).collect::<Result<_>>()?,
            final_norm: loader.norm("model.", "norm")?,
            frequencies: backend.vector(&config.rope.frequencies(config.attention.head_dim))?,
            buffers: Buffers::new(backend, config, limits)?,
            key_weights: Vec::new(),
        })
    }

    /// Stores the batch's keys and values in `pages`, and computes the logits of its output rows.
    /// Call it inside [`Backend::run`].
    pub fn forward(&mut self, backend: &mut B, batch: &B::Batch, pages: &mut B::Pages) -> rekindle_kernels::Result<()> {
        let Buffers { angles, normed, qkv, gated, all_rows, output_rows, logits } = &mut self.buffers;
        backend.embed(batch, &self.embedding, &mut all_rows.residual)?;
        backend.angles(batch, &self.frequencies, angles)?;

        for (index, layer) in self.layers.iter().enumerate() {
            backend.rms_norm(&all_rows.residual, &layer.attention_norm, normed)?;
            backend.project(normed, &layer.qkv, qkv)?;
            backend.rotate_and_store(batch, qkv, layer.head_norms.as_ref(), angles, pages, index)?;
            backend.attend(batch, qkv, pages, index, Mask::CAUSAL, &mut all_rows.attended)?;
            backend.weigh_keys(batch, qkv, pages, index, &mut self.key_weights)?;

            // Once the last keys and values are stored, only the rows that need logits go on.
            let Stream { residual, attended } = if index + 1 < self.layers.len() {
                &mut *all_rows
            } else {
                backend.gather(batch, &all_rows.residual, &mut output_rows.residual)?;
                backend.gather_operand(batch, &all_rows.attended, &mut output_rows.attended)?;
                &mut *output_rows
            };
            backend.project_add(attended, &layer.output, residual)?;
            backend.rms_norm(residual, &layer.mlp_norm, normed)?;
            backend.project_gated(normed, &layer.gate_up, gated)?;
            backend.project_add(gated, &layer.down, residual)?;
        }

        backend.rms_norm(&output_rows.residual, &self.final_norm, normed)?;
        backend.project(normed, self.head.as_ref().unwrap_or(&self.embedding), logits)
    }

    /// One row for each output of the last batch.
    pub fn logits(&self) -> &B::Floats {
        &self.buffers.logits
    }

    /// For each probe of the last batch, its weights by layer, head and slot. Take them after any batch with probes.
    pub fn take_key_weights(&mut self) -> Vec<Vec<u64>> {
        std::mem::take(&mut self.key_weights)
    }
}

impl<B: Backend> Buffers<B> {
    fn new(backend: &mut B, config: &DecoderConfig, limits: Limits) -> Result<Self> {
        let mut stream = |rows| -> Result<_> {
            let residual = backend.floats(rows, config.hidden_size)?;
            Ok(Stream { residual, attended: backend.operand(rows, config.attention.query_width())? })
        };
        Ok(Self {
            all_rows: stream(limits.rows)?,
            output_rows: stream(limits.outputs)?,
            angles: backend.floats(limits.rows, config.attention.head_dim)?,
            normed: backend.operand(limits.rows, config.hidden_size)?,
            qkv: backend.floats(limits.rows, config.attention.qkv_width())?,
            gated: backend.operand(limits.rows, config.mlp_size)?,
            logits: backend.floats(limits.outputs, config.vocab_size)?,
        })
    }
}

/// Moves tensors from the files to the device, by the names that transformers gives its modules.
struct Loader<'a, B> {
    backend: &'a mut B,
    weights: &'a Weights,
    config: &'a DecoderConfig,
}

impl<B: Backend> Loader<'_, B> {
    fn layer(&mut self, index: usize) -> Result<Layer<B>> {
        let layer = &format!("model.layers.{index}.");
        let (attention, mlp) = (&format!("{layer}self_attn."), &format!("{layer}mlp."));
        let head_norms = if self.config.head_norms {
            Some(HeadNorms { query: self.norm(attention, "q_norm")?, key: self.norm(attention, "k_norm")? })
        } else {
            None
        };
        let (gate, up) = (self.weight(mlp, "gate_proj")?, self.weight(mlp, "up_proj")?);
        Ok(Layer {
            attention_norm: self.norm(layer, "input_layernorm")?,
            qkv: self.linear(attention, &["q_proj", "k_proj", "v_proj"], self.config.qkv_bias)?,
            head_norms,
            output: self.linear(attention, &["o_proj"], self.config.output_bias)?,
            mlp_norm: self.norm(layer, "post_attention_layernorm")?,
            gate_up: self.backend.gated_matrix(gate.tensor(), up.tensor())?,
            down: self.linear(mlp, &["down_proj"], false)?,
        })
    }

    /// Stacks the `modules` into one matrix.
    fn linear(&mut self, parent: &str, modules: &[&str], biased: bool) -> Result<B::Matrix> {
        let (mut parts, mut bias) = (Vec::new(), Vec::new());
        for module in modules {
            parts.push(self.weight(parent, module)?);
            if biased {
                bias.extend(self.weights.map(&format!("{parent}{module}.bias"))?.tensor().values());
            }
        }
        let parts: Vec<_> = parts.iter().map(Mapped::tensor).collect();
        Ok(self.backend.matrix(&parts, biased.then_some(&bias))?)
    }

    fn norm(&mut self, parent: &str, module: &str) -> Result<Norm<B>> {
        let gain: Vec<f32> = self.weight(parent, module)?.tensor().values().collect();
        Ok(Norm { gain: self.backend.vector(&gain)?, epsilon: self.config.norm_epsilon })
    }

    fn weight(&self, parent: &str, module: &str) -> Result<Mapped> {
        self.weights.map(&format!("{parent}{module}.weight"))
    }
}
