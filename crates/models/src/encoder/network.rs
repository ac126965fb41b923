//! The encoder's forward pass, written once for every back end.
//!
//! A row is one span of a batch, and its markers are the batch's outputs. Keys and values pass through a pool of pages
//! with one layer, which each layer overwrites, so attention is the decoder's with another mask.

use rekindle_kernels::{Activation, AttentionLayer, EncoderBackend, Gating, Limits, Mask, Result};

use super::config::Reach;
use super::load::Loader;
use super::stream::Stream;
use super::weights::{Layer, Network};
use super::{EncoderCheckpoint, EncoderConfig, QuestionType};

/// An encoder's weights on a device, and the buffers that a pass goes through.
pub struct Encoder<B: EncoderBackend> {
    weights: Network<B>,
    window: Mask,
    buffers: Buffers<B>,
}

struct Buffers<B: EncoderBackend> {
    head_dim: usize,
    /// By [`Reach`].
    angles: Vec<B::Floats>,
    normed: B::Operand,
    qkv: B::Floats,
    gated: B::Operand,
    wide: B::Operand,
    wide_scratch: B::Floats,
    all_rows: Stream<B>,
    markers: Stream<B>,
    logits: B::Floats,
}

impl<B: EncoderBackend> Encoder<B> {
    /// Packs the weights for `backend`, with scratch for any batch within `limits`.
    pub fn load(backend: &mut B, checkpoint: &EncoderCheckpoint, limits: Limits) -> crate::Result<Self> {
        let config = &checkpoint.config;
        Ok(Self {
            weights: Loader { backend, checkpoint }.network()?,
            window: Mask { behind: config.window, ahead: config.window },
            buffers: Buffers::new(backend, config, limits)?,
        })
    }

    /// Computes one logit for each output of a batch whose rows all ask a question of this type.
    /// Call it inside [`Backend::run`](rekindle_kernels::Backend::run).
    pub fn forward(
        &mut self,
        backend: &mut B,
        kind: QuestionType,
        batch: &B::Batch,
        pages: &mut B::Pages,
    ) -> Result<()> {
        let Self { weights, window, buffers } = self;
        let stack = &weights.stacks[kind as usize % weights.stacks.len()];
        for (rotary, angles) in weights.rotaries.iter().zip(&mut buffers.angles) {
            backend.angles(batch, rotary, angles)?;
        }
        backend.embed(batch, &weights.embedding, 1.0, &mut buffers.all_rows.residual)?;
        backend.layer_norm(&buffers.all_rows.residual, &weights.embedding_norm, &mut buffers.normed)?;
        backend.layer_norm_in_place(&mut buffers.all_rows.residual, &weights.embedding_norm)?;

        for layer in &stack.layers {
            let mask = if layer.reach == Reach::Local { *window } else { Mask::BIDIRECTIONAL };
            buffers.attend(backend, layer, mask, batch, pages)?;
            let Buffers { all_rows, normed, gated, .. } = buffers;
            layer.prepare_mlp(backend, all_rows, normed)?;
            backend.project_gated(normed, &layer.up, Gating::Gelu, gated)?;
            backend.project_add(gated, &layer.down, &mut all_rows.residual)?;
        }
        backend.layer_norm_in_place(&mut buffers.all_rows.residual, &weights.final_norms[kind as usize])?;

        for (index, layer) in stack.head_layers.iter().enumerate() {
            buffers.attend(backend, layer, Mask::BIDIRECTIONAL, batch, pages)?;
            let Buffers { all_rows, markers, normed, wide, wide_scratch, .. } = buffers;
            // After the last attention, only the markers go on.
            let stream = if index + 1 < stack.head_layers.len() {
                all_rows
            } else {
                markers.gather(backend, batch, all_rows)?;
                markers
            };
            layer.prepare_mlp(backend, stream, normed)?;
            backend.project_activated(normed, &layer.up, Activation::Relu, wide_scratch, wide)?;
            backend.project_add(wide, &layer.down, &mut stream.residual)?;
        }

        let Buffers { markers: Stream { residual, attended: hidden }, normed, logits, .. } = buffers;
        backend.layer_norm(residual, &stack.scorer_norm, normed)?;
        backend.project_activated(normed, &stack.scorer[0], Activation::Gelu, residual, hidden)?;
        backend.project(hidden, &stack.scorer[1], logits)
    }

    /// A row of one value for each output of the last batch.
    pub fn logits(&self) -> &B::Floats {
        &self.buffers.logits
    }
}

impl<B: EncoderBackend> Buffers<B> {
    fn new(backend: &mut B, config: &EncoderConfig, limits: Limits) -> Result<Self> {
        let (rows, hidden) = (limits.rows, config.hidden_size);
        Ok(Self {
            head_dim: config.attention.head_dim,
            all_rows: Stream::new(backend, rows, hidden, config.attention)?,
            markers: Stream::new(backend, limits.outputs, hidden, config.attention)?,
            angles: config
                .rotaries
                .iter()
                .map(|_| backend.floats(rows, config.attention.head_dim))
                .collect::<Result<_>>()?,
            normed: backend.operand(rows, hidden)?,
            qkv: backend.floats(rows, config.attention.qkv_width())?,
            gated: backend.operand(rows, config.mlp_size)?,
            wide: backend.operand(rows, config.head_mlp_size())?,
            wide_scratch: backend.floats(rows, config.head_mlp_size())?,
            logits: backend.floats(limits.outputs, 1)?,
        })
    }

    fn attend<Up>(
        &mut self,
        backend: &mut B,
        layer: &Layer<B, Up>,
        mask: Mask,
        batch: &B::Batch,
        pages: &mut B::Pages,
    ) -> Result<()> {
        if let Some(norm) = &layer.attention_norm {
            backend.layer_norm(&self.all_rows.residual, norm, &mut self.normed)?;
        }
        backend.project(&self.normed, &layer.qkv, &mut self.qkv)?;
        let attention = AttentionLayer::plain(0, self.head_dim, mask);
        backend.rotate_and_store(batch, &attention, &mut self.qkv, &self.angles[layer.reach as usize], pages)?;
        backend.attend(batch, &attention, &self.qkv, pages, &mut self.all_rows.attended)
    }
}

impl<B: EncoderBackend, Up> Layer<B, Up> {
    /// Adds what attention found to the stream, and norms the sum.
    fn prepare_mlp(&self, backend: &mut B, stream: &mut Stream<B>, normed: &mut B::Operand) -> Result<()> {
        backend.project_add(&stream.attended, &self.output, &mut stream.residual)?;
        backend.layer_norm(&stream.residual, &self.mlp_norm, normed)
    }
}
