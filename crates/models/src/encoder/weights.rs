//! An encoder's weights on a device.

use rekindle_kernels::{EncoderBackend, LayerNorm, Rotary};

use super::config::Reach;

pub(super) struct Network<B: EncoderBackend> {
    pub embedding: B::Matrix,
    pub embedding_norm: LayerNorm<B>,
    /// By [`Reach`].
    pub rotaries: Vec<Rotary<B>>,
    /// One for each type of question, or one for all.
    pub stacks: Vec<Stack<B>>,
    /// By type of question. The type's embedding, which is added to every token, is the bias.
    pub final_norms: Vec<LayerNorm<B>>,
}

pub(super) struct Stack<B: EncoderBackend> {
    pub layers: Vec<Layer<B, B::GatedMatrix>>,
    pub head_layers: Vec<Layer<B, B::Matrix>>,
    pub scorer_norm: LayerNorm<B>,
    pub scorer: [B::Matrix; 2],
}

pub(super) struct Layer<B: EncoderBackend, Up> {
    pub reach: Reach,
    /// The first layer reads the embedding's norm instead.
    pub attention_norm: Option<LayerNorm<B>>,
    pub qkv: B::Matrix,
    pub output: B::Matrix,
    pub mlp_norm: LayerNorm<B>,
    pub up: Up,
    pub down: B::Matrix,
}
