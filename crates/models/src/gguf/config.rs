//! A file's metadata and tensors, resolved into the sizes and switches of the one decoder.

use super::names::ROPE_DIVISORS;
use crate::config::{FAMILIES, SizeKeys};
use crate::json::Settings;
use crate::layout::{EMBEDDING, HEAD};
use crate::weights::Weights;
use crate::{DecoderConfig, Result, Rope, RopeScaling};

/// Also tells `weights` which of them have their rows in llama.cpp's order.
pub fn read(settings: &Settings, weights: &mut Weights) -> Result<DecoderConfig> {
    // Mistral's files say `llama`.
    let architecture: &str = settings.require("general.architecture")?;
    if !["llama", "qwen2", "qwen3"].contains(&architecture) {
        return Err(settings.unsupported("general.architecture", FAMILIES));
    }
    if !matches!(settings.get("general.type")?, None | Some("model")) {
        return Err(settings.unsupported("general.type", FAMILIES));
    }
    let key = |name: &str| format!("{architecture}.{name}");
    let keys = SizeKeys {
        vocab_size: &key("vocab_size"),
        context_length: &key("context_length"),
        hidden_size: &key("embedding_length"),
        mlp_size: &key("feed_forward_length"),
        layers: &key("block_count"),
        query_heads: &key("attention.head_count"),
        kv_heads: &key("attention.head_count_kv"),
        head_dim: &key("attention.key_length"),
    };
    let plain = DecoderConfig::plain(settings, keys, Some(weights.shape(EMBEDDING)?[0]), None)?;
    refuse_unimplemented(settings, &key, &plain)?;

    let (epsilon, attention) = (key("attention.layer_norm_rms_epsilon"), plain.attention);
    let has = |name: &str| weights.contains(&format!("model.layers.0.self_attn.{name}"));
    let config = DecoderConfig {
        rope: Rope {
            theta: settings.positive(&key("rope.freq_base"))?.unwrap_or(10_000.0),
            scaling: weights
                .contains(ROPE_DIVISORS)
                .then(|| divisors(settings, weights, attention.head_dim))
                .transpose()?,
        },
        norm_epsilon: settings.positive(&epsilon)?.ok_or_else(|| settings.damaged(format!("{epsilon} is missing")))?,
        qkv_bias: has("q_proj.bias"),
        output_bias: has("o_proj.bias"),
        head_norms: architecture == "qwen3",
        tied_head: !weights.contains(HEAD),
        ..plain
    };
    if architecture == "llama" {
        weights.pair_rotated_rows(attention.head_dim);
    }
    Ok(config)
}

fn refuse_unimplemented(settings: &Settings, key: &dyn Fn(&str) -> String, config: &DecoderConfig) -> Result<()> {
    const UNSCALED: &str = "a model whose rope scaling is llama3, or none";
    let (head_dim, context) = (config.attention.head_dim as f64, config.context_length as f64);
    let scaling = settings.get::<&str>(&key("rope.scaling.type"))?;
    if !matches!(scaling, None | Some("none" | "linear")) {
        return Err(settings.unsupported(&key("rope.scaling.type"), UNSCALED));
    }
    let unscaled = |factor: f64| factor == 0.0 || factor == 1.0 || scaling == Some("none");
    type Allows<'a> = &'a dyn Fn(f64) -> bool;
    let numbers: [(&str, Allows, &str); 7] = [
        ("expert_count", &|count| count == 0.0, "a dense model"),
        ("pooling_type", &|kind| kind == 0.0, FAMILIES),
        ("rope.dimension_count", &|count| count == head_dim, "a model that rotates whole heads"),
        ("rope.scaling.factor", &unscaled, UNSCALED),
        ("rope.scale_linear", &unscaled, UNSCALED),
        ("attention.value_length", &|length| length == head_dim, "a model whose values are as wide as its keys"),
        (
            "attention.sliding_window",
            &|window| window == 0.0 || window >= context,
            "a model with full attention in every layer",
        ),
    ];
    for (name, allowed, instead) in numbers {
        if settings.get(&key(name))?.is_some_and(|number| !allowed(number)) {
            return Err(settings.unsupported(&key(name), instead));
        }
    }
    if settings.get(&key("attention.causal"))? == Some(false) {
        return Err(settings.unsupported(&key("attention.causal"), "a causal model"));
    }
    Ok(())
}

fn divisors(settings: &Settings, weights: &Weights, head_dim: usize) -> Result<RopeScaling> {
    let damaged = || settings.damaged(format!("{ROPE_DIVISORS} is not {} positive numbers", head_dim / 2));
    if weights.shape(ROPE_DIVISORS)? != [head_dim / 2] {
        return Err(damaged());
    }
    let divisors: Vec<f32> = weights.map(ROPE_DIVISORS)?.tensor().values().collect();
    let sound = divisors.iter().all(|&divisor| divisor > 0.0 && divisor.is_normal());
    sound.then_some(RopeScaling::Divisors(divisors)).ok_or_else(damaged)
}
