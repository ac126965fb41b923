//! `config.json`, resolved into the sizes and switches of the one decoder.

use rekindle_kernels::AttentionShape;
use serde_json::Value;

use crate::json::Settings;
use crate::{Error, Result, Rope};

#[derive(Debug, Clone, PartialEq)]
pub struct DecoderConfig {
    /// Rows of the embedding, and so the width of the logits. The tokenizer may know fewer tokens.
    pub vocab_size: usize,
    /// The most positions that a sequence may take.
    pub context_length: usize,
    pub hidden_size: usize,
    pub mlp_size: usize,
    pub attention: AttentionShape,
    pub rope: Rope,
    pub norm_epsilon: f32,
    pub qkv_bias: bool,
    /// Whether attention's output projection has a bias.
    pub output_bias: bool,
    /// Whether queries and keys pass an RMS norm, head by head.
    pub head_norms: bool,
    /// Whether the embedding also computes the logits.
    pub tied_head: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Family {
    Llama,
    Qwen2,
    Qwen3,
    Mistral,
}

/// The keys under which a file gives a model's sizes.
pub(crate) struct SizeKeys<'a> {
    pub vocab_size: &'a str,
    pub context_length: &'a str,
    pub hidden_size: &'a str,
    pub mlp_size: &'a str,
    pub layers: &'a str,
    pub query_heads: &'a str,
    pub kv_heads: &'a str,
    pub head_dim: &'a str,
}

const SIZE_KEYS: SizeKeys = SizeKeys {
    vocab_size: "vocab_size",
    context_length: "max_position_embeddings",
    hidden_size: "hidden_size",
    mlp_size: "intermediate_size",
    layers: "num_hidden_layers",
    query_heads: "num_attention_heads",
    kv_heads: "num_key_value_heads",
    head_dim: "head_dim",
};

pub(crate) const FAMILIES: &str = "a Llama, Qwen2, Qwen3 or Mistral model that generates text";

/// Options that change the arithmetic unless they are null, false or zero, and what to use instead.
const UNIMPLEMENTED: [(&str, &str); 13] = [
    ("quantization_config", "the model's bf16, f16 or f32 checkpoint"),
    ("quantization", "the model's bf16, f16 or f32 checkpoint"),
    ("mlp_bias", "a model without biases in its MLP"),
    ("num_experts", "a dense model"),
    ("num_local_experts", "a dense model"),
    ("rope_interleaved", "a model that rotates the two halves of a head"),
    ("attention_chunk_size", "a model with full attention"),
    ("dual_chunk_attention_config", "a model with full attention"),
    ("use_bidirectional_attention", "a causal model"),
    ("llama_4_scaling", "a model that does not scale its queries by position"),
    ("ada_rms_norm_t_cond", "a model with plain RMS norms"),
    ("attn_logit_softcapping", "a model that does not cap its logits"),
    ("final_logit_softcapping", "a model that does not cap its logits"),
];

impl DecoderConfig {
    pub(crate) fn read(config: &Settings) -> Result<Self> {
        let family = Family::read(config)?;
        refuse_unimplemented(config)?;

        let plain = Self::plain(config, SIZE_KEYS, None, (family == Family::Qwen3).then_some(128))?;
        refuse_sliding_window(config, family, plain.attention.layers, plain.context_length)?;

        let attention_bias =
            matches!(family, Family::Llama | Family::Qwen3) && config.get("attention_bias")?.unwrap_or(false);
        Ok(Self {
            rope: Rope::read(config)?,
            norm_epsilon: config.positive("rms_norm_eps")?.unwrap_or(plain.norm_epsilon),
            qkv_bias: attention_bias || family == Family::Qwen2,
            output_bias: attention_bias,
            head_norms: family == Family::Qwen3,
            tied_head: config.get("tie_word_embeddings")?.unwrap_or(false),
            ..plain
        })
    }

    /// A model of the sizes under `keys`, with every switch off. `vocab_size` and `head_dim` are defaults.
    pub(crate) fn plain(
        config: &Settings,
        keys: SizeKeys,
        vocab_size: Option<usize>,
        head_dim: Option<usize>,
    ) -> Result<Self> {
        // The bounds are far above any published model, and keep every product of sizes from overflowing.
        let hidden_size = config.size(keys.hidden_size, None, 1 << 17)?;
        let query_heads = config.size(keys.query_heads, None, 1 << 10)?;
        let attention = AttentionShape {
            layers: config.size(keys.layers, None, 1 << 10)?,
            query_heads,
            kv_heads: config.size(keys.kv_heads, Some(query_heads), 1 << 10)?,
            head_dim: config.size(keys.head_dim, head_dim.or(Some(hidden_size / query_heads)), 1 << 10)?,
        };
        if !query_heads.is_multiple_of(attention.kv_heads) {
            return Err(config.damaged(format!("{} is not a multiple of {}", keys.query_heads, keys.kv_heads)));
        }
        if !attention.head_dim.is_multiple_of(2) {
            return Err(config.damaged(format!("{} is {}, and must be even", keys.head_dim, attention.head_dim)));
        }
        Ok(Self {
            vocab_size: config.size(keys.vocab_size, vocab_size, 1 << 22)?,
            // Past 2²⁴ an f32 no longer tells neighbouring positions apart.
            context_length: config.size(keys.context_length, None, 1 << 24)?,
            hidden_size,
            mlp_size: config.size(keys.mlp_size, None, 1 << 20)?,
            attention,
            rope: Rope { theta: 10_000.0, scaling: None },
            norm_epsilon: 1e-6,
            qkv_bias: false,
            output_bias: false,
            head_norms: false,
            tied_head: false,
        })
    }

    /// All weights, with a tied head counted once.
    pub fn parameters(&self) -> usize {
        crate::layout::tensors(self).iter().map(|(_, shape)| shape.iter().product::<usize>()).sum()
    }

    /// The weights of matrix products, which each decoded token reads: the layers' matrices and the head.
    pub fn product_parameters(&self) -> usize {
        let layer_width = self.attention.qkv_width() + self.attention.query_width() + 3 * self.mlp_size;
        (self.attention.layers * layer_width + self.vocab_size) * self.hidden_size
    }
}

impl Family {
    fn read(config: &Settings) -> Result<Self> {
        let (family, class) = match config.require("model_type")? {
            "llama" => (Self::Llama, "LlamaForCausalLM"),
            "qwen2" => (Self::Qwen2, "Qwen2ForCausalLM"),
            "qwen3" => (Self::Qwen3, "Qwen3ForCausalLM"),
            "mistral" => (Self::Mistral, "MistralForCausalLM"),
            _ => return Err(config.unsupported("model_type", FAMILIES)),
        };
        let classes: Vec<&str> = config.get("architectures")?.unwrap_or_default();
        match classes.iter().find(|other| !other.eq_ignore_ascii_case(class)) {
            Some(other) => Err(Error::Unsupported { what: format!("the architecture {other:?}"), instead: FAMILIES }),
            None => Ok(family),
        }
    }
}

fn refuse_unimplemented(config: &Settings) -> Result<()> {
    let is_on = |value: &Value| *value != false && *value != 0.0;
    if let Some((key, instead)) = UNIMPLEMENTED.iter().find(|(key, _)| config.value(key).is_some_and(is_on)) {
        return Err(config.unsupported(key, instead));
    }
    if !matches!(config.get("hidden_act")?, None | Some("silu" | "swish")) {
        return Err(config.unsupported("hidden_act", "a model whose activation is silu"));
    }
    if config.get::<f64>("logit_scale")?.is_some_and(|scale| scale != 1.0) {
        return Err(config.unsupported("logit_scale", "a model that does not scale its logits"));
    }
    if config.get("is_causal")? == Some(false) {
        return Err(config.unsupported("is_causal", "a causal model"));
    }
    Ok(())
}

/// Configs often name a window that no layer uses, or that is as long as the context.
fn refuse_sliding_window(config: &Settings, family: Family, layers: usize, context_length: usize) -> Result<()> {
    const INSTEAD: &str = "a model with full attention in every layer";
    let layer_types: Option<Vec<&str>> = config.get("layer_types")?;
    if layer_types.iter().flatten().any(|&kind| kind != "full_attention") {
        return Err(config.unsupported("layer_types", INSTEAD));
    }
    let applies = match family {
        Family::Llama | Family::Mistral => true,
        Family::Qwen2 | Family::Qwen3 => {
            config.get("use_sliding_window")? == Some(true)
                && layer_types.is_none()
                && config.get("max_window_layers")?.unwrap_or(28) < layers
        }
    };
    // Outside Llama, transformers reads a missing key as a window of 4,096 and only null as none.
    let implied = (family != Family::Llama && !config.mentions("sliding_window")).then_some(4096);
    match config.get::<usize>("sliding_window")?.or(implied) {
        Some(window) if applies && window < context_length => {
            Err(Error::Unsupported { what: format!("a sliding_window of {window} tokens"), instead: INSTEAD })
        }
        _ => Ok(()),
    }
}
