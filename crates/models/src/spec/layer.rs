//! One layer: a mixer, which lets a token see the others, and a feed-forward network.

use rekindle_kernels::Gating;

use super::rope::Rope;

#[derive(Debug, Clone, PartialEq)]
pub struct LayerSpec {
    pub mixer: Mixer,
    pub ffn: Ffn,
    pub gating: Gating,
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
    /// One gated MLP of this intermediate size.
    Dense(usize),
    Experts(ExpertsSpec),
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct ExpertsSpec {
    pub count: usize,
    pub top_k: usize,
    pub intermediate_size: usize,
    /// Whether the chosen experts' weights are rescaled to a sum of one.
    pub renormalize: bool,
    /// Whether the router and all matrices of the experts have biases.
    pub biases: bool,
    /// Whether each expert's weight is multiplied by a learned factor.
    pub expert_scales: bool,
    /// The intermediate size of an MLP that every token passes too.
    pub shared_size: Option<usize>,
    /// Whether the router and the experts each norm the residual stream for themselves, and the outputs of the experts
    /// and of the shared MLP are each normed before they are added.
    pub separate_norms: bool,
}

impl LayerSpec {
    /// Llama's layer: a SiLU-gated MLP, and no norms or scales besides those of the inputs.
    pub(crate) fn plain(attention: AttentionSpec, intermediate_size: usize) -> Self {
        Self {
            mixer: Mixer::Attention(attention),
            ffn: Ffn::Dense(intermediate_size),
            gating: Gating::Silu,
            post_norms: false,
            branch_scale: 1.0,
            output_scale: false,
        }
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
            kv_from: None,
        }
    }

    pub fn query_width(&self) -> usize {
        self.query_heads * self.head_dim
    }

    pub fn kv_width(&self) -> usize {
        self.kv_heads * self.head_dim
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

impl Ffn {
    pub fn experts(&self) -> Option<&ExpertsSpec> {
        match self {
            Self::Dense(_) => None,
            Self::Experts(experts) => Some(experts),
        }
    }

    /// The intermediate size of the MLP that every token passes.
    pub fn dense_size(&self) -> Option<usize> {
        match self {
            Self::Dense(size) => Some(*size),
            Self::Experts(experts) => experts.shared_size,
        }
    }
}
