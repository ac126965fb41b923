//! The decoder of Llama, Qwen2, Qwen3 and Mistral, written once for every back end.

use rekindle_kernels::{Backend, Limits, Mask, Norm, Rotary};

use crate::layer::{Layer, Loader, Stream};
use crate::{Checkpoint, DecoderConfig, Result};

/// A model's weights on a device, and the buffers that a step passes through.
pub struct Decoder<B: Backend> {
    embedding: B::Matrix,
    /// `None` if the embedding serves as the head.
    head: Option<B::Matrix>,
    layers: Vec<Layer<B>>,
    final_norm: Norm<B>,
    rotary: Rotary<B>,
    buffers: Buffers<B>,
    key_weights: Vec<Vec<u64>>,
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

impl<B: Backend> Decoder<B> {
    /// Packs the weights for `backend`, with room for any batch within `limits`.
    pub fn load(backend: &mut B, checkpoint: &Checkpoint, limits: Limits) -> Result<Self> {
        let config = checkpoint.config();
        let mut loader = Loader { backend, weights: &checkpoint.weights, config };
        Ok(Self {
            // The largest tensors come first, so that their mappings are gone before the rest takes its memory.
            embedding: loader.linear("model.", &["embed_tokens"], false)?,
            head: (!config.tied_head).then(|| loader.linear("", &["lm_head"], false)).transpose()?,
            layers: (0..config.attention.layers)
                .map(|index| loader.layer("model.", index, Mask::CAUSAL))
                .collect::<Result<_>>()?,
            final_norm: loader.norm("model.", "norm")?,
            rotary: Rotary::plain(backend, &config.rope.frequencies(config.attention.head_dim))?,
            buffers: Buffers::new(backend, config, limits)?,
            key_weights: Vec::new(),
        })
    }

    /// Stores the batch's keys and values in `pages`, and computes the logits of its output rows.
    /// Call it inside [`Backend::run`].
    pub fn forward(&mut self, backend: &mut B, batch: &B::Batch, pages: &mut B::Pages) -> rekindle_kernels::Result<()> {
        self.forward_tapped(backend, batch, pages, |_, _, _| Ok(()))
    }

    /// The same, and before each layer shows `tap` the layer's number and the residual stream of all rows.
    pub fn forward_tapped(
        &mut self,
        backend: &mut B,
        batch: &B::Batch,
        pages: &mut B::Pages,
        mut tap: impl FnMut(&mut B, usize, &B::Floats) -> rekindle_kernels::Result<()>,
    ) -> rekindle_kernels::Result<()> {
        let Buffers { angles, normed, qkv, gated, all_rows, output_rows, logits } = &mut self.buffers;
        backend.embed(batch, &self.embedding, 1.0, &mut all_rows.residual)?;
        backend.angles(batch, &self.rotary, angles)?;

        for (index, layer) in self.layers.iter().enumerate() {
            tap(backend, index, &all_rows.residual)?;
            backend.rms_norm(&all_rows.residual, &layer.attention_norm, normed)?;
            backend.project(normed, &layer.qkv, qkv)?;
            backend.rotate_and_store(batch, &layer.attention, qkv, angles, pages)?;
            backend.attend(batch, &layer.attention, qkv, pages, &mut all_rows.attended)?;
            backend.weigh_keys(batch, &layer.attention, qkv, pages, &mut self.key_weights)?;

            // Once the last keys and values are stored, only the rows that need logits go on.
            let stream = if index + 1 < self.layers.len() {
                &mut *all_rows
            } else {
                output_rows.gather(backend, batch, all_rows)?;
                &mut *output_rows
            };
            layer.finish(backend, stream, normed, gated)?;
        }

        backend.rms_norm(&output_rows.residual, &self.final_norm, normed)?;
        backend.project(normed, self.head.as_ref().unwrap_or(&self.embedding), logits)
    }

    pub(crate) fn embedding(&self) -> &B::Matrix {
        &self.embedding
    }

    pub(crate) fn head(&self) -> &B::Matrix {
        self.head.as_ref().unwrap_or(&self.embedding)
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
        Ok(Self {
            all_rows: Stream::new(backend, limits.rows, config.hidden_size, config.attention)?,
            output_rows: Stream::new(backend, limits.outputs, config.hidden_size, config.attention)?,
            angles: backend.floats(limits.rows, config.attention.head_dim)?,
            normed: backend.operand(limits.rows, config.hidden_size)?,
            qkv: backend.floats(limits.rows, config.attention.qkv_width())?,
            gated: backend.operand(limits.rows, config.mlp_size)?,
            logits: backend.floats(limits.outputs, config.vocab_size)?,
        })
    }
}
