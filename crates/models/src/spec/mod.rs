//! What a model computes, layer by layer. Tensor checks, loading, buffers, cache groups and costs all follow from it.

mod cost;
mod kv_groups;
mod layer;
mod rope;

pub use layer::{AttentionSpec, ExpertsSpec, Ffn, LayerSpec, Mixer, QueryScaling, RecurrentSpec, RouterScoring};
use rekindle_kernels::state::RecurrentShape;
pub use rope::{Llama3Scaling, Rope, RopeScaling, Yarn};

/// The most layers that a config may have, and so the longest list of values by layer.
pub(crate) const MAX_LAYERS: usize = 1 << 10;

#[derive(Debug, Clone, PartialEq)]
pub struct ModelSpec {
    /// Rows of the embedding, and so the width of the logits. The tokenizer may know fewer tokens.
    pub vocab_size: usize,
    /// The most positions that a sequence may take.
    pub context_length: usize,
    pub hidden_size: usize,
    pub embedding_scale: f32,
    /// The width of a further embedding that each layer takes in through a gated branch of its own.
    pub per_layer_embedding: Option<usize>,
    pub layers: Vec<LayerSpec>,
    pub norm_epsilon: f32,
    /// What a norm adds to its stored weight to get its gain.
    pub norm_offset: f32,
    pub head: HeadSpec,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct HeadSpec {
    /// Whether the embedding also computes the logits.
    pub tied: bool,
    pub logit_divisor: f32,
    /// Logits become `soft_cap × tanh(logit / soft_cap)`.
    pub soft_cap: Option<f32>,
}

impl ModelSpec {
    /// The layers that mix tokens by attention, each with its index among all layers. There is at least one.
    pub fn attention_layers(&self) -> impl Iterator<Item = (usize, &AttentionSpec)> {
        self.layers.iter().enumerate().filter_map(|(index, layer)| Some((index, layer.attention()?)))
    }

    pub(crate) fn attention_layers_mut(&mut self) -> impl Iterator<Item = (usize, &mut AttentionSpec)> {
        self.layers.iter_mut().enumerate().filter_map(|(index, layer)| match &mut layer.mixer {
            Some(Mixer::Attention(attention)) => Some((index, attention)),
            _ => None,
        })
    }

    /// The layers that keep a recurrent state, each with its index among all layers. A sequence has a state page for
    /// each of them, in this order.
    pub fn recurrent_layers(&self) -> impl Iterator<Item = (usize, &RecurrentSpec)> {
        self.layers.iter().enumerate().filter_map(|(index, layer)| Some((index, layer.recurrent()?)))
    }

    pub fn recurrent_layer_count(&self) -> usize {
        self.recurrent_layers().count()
    }

    /// The shape that all recurrent layers have, or `None` if there are none.
    pub fn recurrent_shape(&self) -> Option<RecurrentShape> {
        self.recurrent_layers().next().map(|(_, recurrent)| recurrent.shape)
    }

    /// The experts of each layer that has some.
    pub fn expert_layers(&self) -> impl Iterator<Item = &ExpertsSpec> {
        self.layers.iter().filter_map(LayerSpec::experts)
    }
}
