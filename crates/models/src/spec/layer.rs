//! One layer: a mixer, which lets a token see the others, and a feed-forward network. It may lack either.

use rekindle_kernels::state::RecurrentShape;
use rekindle_kernels::{Gating, KeyHeadOrder};

use super::rope::Rope;

#[derive(Debug, Clone, PartialEq)]
pub struct LayerSpec {
    pub mixer: Option<Mixer>,
    pub ffn: Option<Ffn>,
    pub gating: Gating,
    /// Whether its MLPs and experts have a gate projection. If not, the up projection's output is its own gate.
    pub gate_projection: bool,
    /// Whether each branch's output is normed, besides its input.
    pub post_norms: bool,
    /// What each branch's output is multiplied by before it joins the residual stream.
    pub branch_scale: f32,
    /// Whether a learned factor scales the whole residual stream after the layer.
    pub output_scale: bool,
}

/// The kind of mixer also decides what state the layer leaves in the cache.
#[derive(Debug, Clone, PartialEq)]
pub enum Mixer {
    Attention(AttentionSpec),
    Recurrent(RecurrentSpec),
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct RecurrentSpec {
    pub shape: RecurrentShape,
    pub key_head_order: KeyHeadOrder,
    /// Whether the files hold `ln(−rate)` in place of each head's decay rate.
    pub log_decay_rates: bool,
    pub conv_bias: bool,
    /// Whether the input and output projections have biases.
    pub projection_bias: bool,
}

#[derive(Debug, Clone, PartialEq)]
pub struct AttentionSpec {
    pub query_heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    /// How many tokens a token sees, itself included. `None` if it sees all.
    pub window: Option<usize>,
    pub rope: Rope,
    /// Scores are `q·k / score_divisor`.
    pub score_divisor: f32,
    pub query_scaling: Option<QueryScaling>,
    pub qkv_bias: bool,
    pub output_bias: bool,
    /// Whether queries and keys pass an RMS norm, head by head.
    pub qk_norms: bool,
    /// Whether values pass one too, which has no weights.
    pub value_norm: bool,
    /// Whether the key projection also gives the values.
    pub values_from_keys: bool,
    /// Whether each query head has a learned logit that joins its softmax.
    pub sinks: bool,
    /// Whether the output is multiplied by the sigmoid of a gate. Each head of the query projection then has the
    /// query's rows, followed by as many for the gate.
    pub output_gate: bool,
    /// The earlier layer whose keys and values it reads, if it has none of its own.
    pub kv_from: Option<usize>,
}

/// Multiplies queries by `1 + beta × ln(1 + ⌊position / step⌋)`.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct QueryScaling {
    pub beta: f32,
    pub step: usize,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Ffn {
    /// One MLP of this intermediate size.
    Dense(usize),
    Experts(ExpertsSpec),
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct ExpertsSpec {
    pub count: usize,
    pub top_k: usize,
    pub intermediate_size: usize,
    pub scoring: RouterScoring,
    /// Whether the chosen experts' weights are rescaled to a sum of one.
    pub renormalize: bool,
    /// What all those weights are then multiplied by.
    pub routed_scale: f32,
    /// Whether the router and all matrices of the experts have biases.
    pub biases: bool,
    /// Whether each expert's weight is multiplied by a learned factor.
    pub expert_scales: bool,
    /// The intermediate size of an MLP that every token passes too.
    pub shared_size: Option<usize>,
    /// Whether that MLP's output is multiplied by the sigmoid of a logit of its own.
    pub shared_gate: bool,
    /// The width of the experts' inputs and outputs, if two projections lead to it from the residual stream and back.
    pub latent_size: Option<usize>,
    /// Whether the router and the experts each norm the residual stream for themselves, and the outputs of the experts
    /// and of the shared MLP are each normed before they are added.
    pub separate_norms: bool,
}

/// How the router's logits become the experts' weights.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum RouterScoring {
    Softmax,
    /// With `choice_bias`, a learned bias joins the scores to choose the experts, but not to weigh them.
    /// Renormalizing divides by the sum of the weights plus `epsilon`.
    Sigmoid {
        choice_bias: bool,
        epsilon: f32,
    },
}

impl LayerSpec {
    /// Llama's layer: a SiLU-gated MLP, and no norms or scales besides those of the inputs.
    pub(crate) fn plain(attention: AttentionSpec, intermediate_size: usize) -> Self {
        Self {
            mixer: Some(Mixer::Attention(attention)),
            ffn: Some(Ffn::Dense(intermediate_size)),
            gating: Gating::Silu,
            gate_projection: true,
            post_norms: false,
            branch_scale: 1.0,
            output_scale: false,
        }
    }

    pub fn attention(&self) -> Option<&AttentionSpec> {
        if let Some(Mixer::Attention(attention)) = &self.mixer { Some(attention) } else { None }
    }

    pub fn recurrent(&self) -> Option<&RecurrentSpec> {
        if let Some(Mixer::Recurrent(recurrent)) = &self.mixer { Some(recurrent) } else { None }
    }

    pub fn experts(&self) -> Option<&ExpertsSpec> {
        if let Some(Ffn::Experts(experts)) = &self.ffn { Some(experts) } else { None }
    }

    /// The intermediate size of the MLP that every token passes.
    pub fn dense_size(&self) -> Option<usize> {
        match self.ffn? {
            Ffn::Dense(size) => Some(size),
            Ffn::Experts(experts) => experts.shared_size,
        }
    }
}

impl Mixer {
    /// The width of what it passes to its output projection.
    pub(crate) fn output_width(&self) -> usize {
        match self {
            Self::Attention(attention) => attention.query_width(),
            Self::Recurrent(recurrent) => recurrent.shape.value_width(),
        }
    }
}

impl RecurrentSpec {
    /// With every switch off.
    pub(crate) fn plain(shape: RecurrentShape) -> Self {
        let key_head_order = KeyHeadOrder::Grouped;
        Self { shape, key_head_order, log_decay_rates: false, conv_bias: false, projection_bias: false }
    }
}

impl AttentionSpec {
    /// Llama's attention, with every switch off.
    pub(crate) fn plain(query_heads: usize, kv_heads: usize, head_dim: usize, rope: Rope) -> Self {
        Self {
            query_heads,
            kv_heads,
            head_dim,
            window: None,
            rope,
            score_divisor: (head_dim as f32).sqrt(),
            query_scaling: None,
            qkv_bias: false,
            output_bias: false,
            qk_norms: false,
            value_norm: false,
            values_from_keys: false,
            sinks: false,
            output_gate: false,
            kv_from: None,
        }
    }

    pub fn query_width(&self) -> usize {
        self.query_heads * self.head_dim
    }

    pub fn kv_width(&self) -> usize {
        self.kv_heads * self.head_dim
    }

    /// The width of the output gate, or zero.
    pub fn gate_width(&self) -> usize {
        if self.output_gate { self.query_width() } else { 0 }
    }

    /// The width of the queries, and of the keys and values if it has its own.
    pub fn qkv_width(&self) -> usize {
        self.query_width() + if self.kv_from.is_none() { 2 * self.kv_width() } else { 0 }
    }

    /// Radians per position for each pair of a head, as a back end holds it: element `i` with `i + head_dim / 2`.
    /// The rotated pairs come first, and the others have zero.
    pub fn frequencies(&self) -> Vec<f32> {
        let mut frequencies = self.rope.frequencies();
        frequencies.resize(self.head_dim / 2, 0.0);
        frequencies
    }

    /// What each of those pairs is multiplied by.
    pub fn magnitudes(&self) -> Vec<f32> {
        let mut magnitudes = vec![self.rope.magnitude; self.rope.rotary_dim / 2];
        magnitudes.resize(self.head_dim / 2, 1.0);
        magnitudes
    }
}

impl QueryScaling {
    /// One for each step of a context. The logarithm is taken in f64 so that every C library gives these bits.
    pub(crate) fn factors(self, context_length: usize) -> Vec<f32> {
        let factor = |steps: usize| 1.0 + self.beta * (steps as f64 + 1.0).ln() as f32;
        (0..context_length.div_ceil(self.step)).map(factor).collect()
    }
}
