//! The parts of a spec that many families read alike.

use rekindle_kernels::ExpertShape;

use super::keys::{self, Key};
use super::source::Config;
use crate::Result;
use crate::spec::{
    AttentionSpec, ExpertsSpec, HeadSpec, LayerSpec, MAX_LAYERS, ModelSpec, Rope, RopeScaling, RouterScoring,
};

// The bounds are far above any published model, and keep every product of sizes from overflowing.
pub(super) const MAX_HEADS: usize = 1 << 10;
const MAX_INTERMEDIATE_SIZE: usize = 1 << 20;
/// Past this an f32 no longer tells neighbouring positions apart.
const MAX_CONTEXT: usize = 1 << 24;
/// In all layers together. It bounds the list of tensors that a damaged config can ask for.
const MAX_EXPERTS: usize = 1 << 16;

impl Config<'_> {
    /// Llama's decoder in this model's sizes, which a family then changes.
    pub fn plain_decoder(&self) -> Result<ModelSpec> {
        self.decoder_with_rope(|head_dim| self.rope(head_dim))
    }

    /// The same, with the rope that `rope` makes for the width of a head.
    pub fn decoder_with_rope(&self, rope: impl FnOnce(usize) -> Result<Rope>) -> Result<ModelSpec> {
        let hidden_size = self.size(keys::HIDDEN_SIZE, None, 1 << 17)?;
        let layer_count = self.size(keys::LAYERS, None, MAX_LAYERS)?;
        let query_heads = self.size(keys::QUERY_HEADS, None, MAX_HEADS)?;
        let head_dim = self.head_dim(keys::HEAD_DIM, Some(hidden_size / query_heads))?;
        let rope = rope(head_dim)?;

        let mut layers = Vec::new();
        let mlp_sizes = self.sizes(keys::INTERMEDIATE_SIZE, None, MAX_INTERMEDIATE_SIZE, layer_count)?;
        for (kv_heads, mlp_size) in self.kv_heads(keys::KV_HEADS, query_heads, layer_count)?.into_iter().zip(mlp_sizes)
        {
            layers
                .push(LayerSpec::plain(AttentionSpec::plain(query_heads, kv_heads, head_dim, rope.clone()), mlp_size));
        }

        // Those who add YaRN to a config do it for the longer context, and seldom raise the length as well.
        let stretched = match rope.scaling {
            Some(RopeScaling::Yarn(yarn)) => ((yarn.original_context * yarn.factor) as usize).min(MAX_CONTEXT),
            _ => 0,
        };
        let (embedding_rows, tied) = match self.gguf {
            Some((_, tensors)) => (Some(tensors.shape("token_embd.weight")?[0]), !self.has_tensor("output.weight")),
            None => (None, self.flag(Key::json("tie_word_embeddings"))?),
        };
        let norm_epsilon = self.positive(keys::NORM_EPSILON)?.or((!self.is_gguf()).then_some(1e-6));
        Ok(ModelSpec {
            vocab_size: self.size(keys::VOCAB_SIZE, embedding_rows, 1 << 22)?,
            context_length: self.size(keys::CONTEXT_LENGTH, None, MAX_CONTEXT)?.max(stretched),
            hidden_size,
            embedding_scale: 1.0,
            per_layer_embedding: None,
            layers,
            norm_epsilon: norm_epsilon.ok_or_else(|| self.damaged(keys::NORM_EPSILON, "is missing"))?,
            norm_offset: 0.0,
            head: HeadSpec { tied, logit_divisor: 1.0, soft_cap: None },
        })
    }

    pub fn head_dim(&self, key: Key, default: Option<usize>) -> Result<usize> {
        match self.size(key, default, 1 << 10)? {
            head_dim if head_dim.is_multiple_of(2) => Ok(head_dim),
            head_dim => Err(self.damaged(key, format!("is {head_dim}, and must be even"))),
        }
    }

    /// For each of so many `layers`.
    pub fn kv_heads(&self, key: Key, query_heads: usize, layers: usize) -> Result<Vec<usize>> {
        let kv_heads = self.sizes(key, Some(query_heads), MAX_HEADS, layers)?;
        if kv_heads.iter().any(|&kv_heads| !query_heads.is_multiple_of(kv_heads)) {
            return Err(self.damaged(keys::QUERY_HEADS, format!("is not a multiple of {}", self.name(key))));
        }
        Ok(kv_heads)
    }

    /// An MLP's intermediate size, or `None` if it is absent or zero.
    pub fn mlp_size(&self, key: Key) -> Result<Option<usize>> {
        self.optional_size(key, MAX_INTERMEDIATE_SIZE)
    }

    /// Gives attention's four projections biases if `attention_bias` says so, or those that a GGUF file has.
    pub fn apply_attention_bias(&self, spec: &mut ModelSpec) -> Result<()> {
        let all_biased = self.flag(Key::json("attention_bias"))?;
        let first = spec.attention_layers().next().map_or(0, |(index, _)| index);
        let has_bias = |module| all_biased || self.has_tensor(&format!("blk.{first}.{module}.bias"));
        for (_, attention) in spec.attention_layers_mut() {
            attention.qkv_bias = has_bias("attn_q") || has_bias("attn_qkv");
            attention.output_bias = has_bias("attn_output");
        }
        Ok(())
    }

    /// Whether each of so many `layers` has a window: as the file lists them, or else as `is_sliding` says.
    pub fn sliding_layers(&self, layers: usize, is_sliding: impl Fn(usize) -> bool) -> Result<Vec<bool>> {
        if let Some(kinds) = self.per_layer::<&str>(keys::LAYER_TYPES, layers)? {
            let slides = |kind| match kind {
                "sliding_attention" => Ok(true),
                "full_attention" => Ok(false),
                _ => Err(self.unsupported(keys::LAYER_TYPES, "a model whose layers have full or sliding attention")),
            };
            return kinds.into_iter().map(slides).collect();
        }
        if self.is_list(keys::WINDOW_PATTERN)? {
            return Ok(self.per_layer_flags(keys::WINDOW_PATTERN, layers)?.unwrap_or_default());
        }
        let period = self.optional_size(keys::WINDOW_PATTERN, usize::MAX)?;
        Ok((0..layers).map(|index| period.map_or(is_sliding(index), |period| (index + 1) % period != 0)).collect())
    }

    /// Gives the window to the [`sliding_layers`](Self::sliding_layers), and returns which those are.
    /// Configs often name a window that is as long as the context, which is none.
    pub fn apply_windows(&self, spec: &mut ModelSpec, is_sliding: impl Fn(usize) -> bool) -> Result<Vec<bool>> {
        let window = self.optional_size(keys::WINDOW, usize::MAX)?.filter(|&window| window < spec.context_length);
        let sliding = self.sliding_layers(spec.layers.len(), is_sliding)?;
        for (index, attention) in spec.attention_layers_mut() {
            attention.window = window.filter(|_| sliding[index]);
        }
        Ok(sliding)
    }

    /// Experts whose intermediate size is under `size_key`, with a renormalized softmax and nothing else.
    pub fn experts(&self, size_key: Key) -> Result<ExpertsSpec> {
        let most = ExpertShape::MAX_COUNT.min(MAX_EXPERTS / self.size(keys::LAYERS, None, usize::MAX)?);
        let count = self.size(keys::EXPERTS, None, most)?;
        // Ollama's files have no key for it.
        let stored_size =
            self.gguf.and_then(|(_, tensors)| tensors.shape("blk.0.ffn_down_exps.weight").ok()?.last().copied());
        Ok(ExpertsSpec {
            count,
            top_k: self.size(keys::TOP_K, None, count.min(ExpertShape::MAX_TOP_K))?,
            intermediate_size: self.size(size_key, stored_size, MAX_INTERMEDIATE_SIZE)?,
            scoring: RouterScoring::Softmax,
            renormalize: true,
            routed_scale: 1.0,
            biases: false,
            expert_scales: false,
            shared_size: None,
            shared_gate: false,
            latent_size: None,
            separate_norms: false,
        })
    }

    /// Experts that are scored by a sigmoid. See [`RouterScoring::Sigmoid`].
    pub fn sigmoid_experts(&self, choice_bias: bool, epsilon: f32) -> Result<ExpertsSpec> {
        const GROUPS: Key = Key("n_group", "expert_group_count");
        const SCORING: Key = Key::gguf("expert_gating_func");
        const LLAMA_CPP_SIGMOID: u32 = 2;
        if self.get::<usize>(GROUPS)?.is_some_and(|groups| groups > 1) {
            return Err(self.unsupported(GROUPS, "a model that chooses among all its experts, in one group"));
        }
        self.ignore(Key::gguf("expert_group_used_count"));
        if !matches!(self.get(SCORING)?, None | Some(LLAMA_CPP_SIGMOID)) {
            return Err(self.unsupported(SCORING, "a model of this family whose router uses a sigmoid"));
        }
        Ok(ExpertsSpec {
            scoring: RouterScoring::Sigmoid { choice_bias, epsilon },
            renormalize: self.get(keys::RENORMALIZE)?.unwrap_or(true),
            routed_scale: self.positive_if_on(keys::ROUTED_SCALE)?.unwrap_or(1.0),
            ..self.experts(keys::EXPERT_SIZE)?
        })
    }

    /// Refuses any activation under `key` but these spellings of the family's own.
    pub fn expect_activation(&self, key: Key, spellings: &[&str]) -> Result<()> {
        match self.get::<&str>(key)? {
            Some(name) if !spellings.contains(&name) => Err(self.unsupported(key, "the family's usual activation")),
            _ => Ok(()),
        }
    }
}
