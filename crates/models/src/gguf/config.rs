//! A file's metadata and tensors, resolved into the sizes and switches of the one decoder.

use rekindle_kernels::AttentionShape;

use super::header::Header;
use super::metadata::refuse_unimplemented;
use super::names::{self, ROPE_DIVISORS};
use crate::config::{FAMILIES, SizeKeys};
use crate::layout::{EMBEDDING, HEAD};
use crate::weights::Weights;
use crate::{DecoderConfig, Result, Rope, RopeScaling};

/// Also splits the fused tensors of `weights`, and tells it which have their rows in llama.cpp's order.
/// The rope's scaling is left out, since it is stored as a tensor: see [`rope_divisors`].
pub fn read(header: &Header, weights: &mut Weights) -> Result<DecoderConfig> {
    let settings = &header.settings;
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
    refuse_unimplemented(header, architecture, &plain)?;
    split_fused_qkv(weights, plain.attention)?;
    if let Some(name) = weights.stored_names().find(|name| !names::is_implemented(name)) {
        return Err(settings.unsupported(&format!("the tensor {name}"), "a file without it, or llama.cpp"));
    }
    let pairs = plain.attention.head_dim / 2;
    if weights.contains(ROPE_DIVISORS) && weights.shape(ROPE_DIVISORS)? != [pairs] {
        return Err(settings.damaged(format!("{ROPE_DIVISORS} is not {pairs} positive numbers")));
    }

    let (epsilon, attention) = (key("attention.layer_norm_rms_epsilon"), plain.attention);
    let has = |name: &str| weights.contains(&format!("model.layers.0.self_attn.{name}"));
    let config = DecoderConfig {
        rope: Rope { theta: settings.positive(&key("rope.freq_base"))?.unwrap_or(10_000.0), scaling: None },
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

/// The converter's `--fuse-qkv` stacks the rows of a layer's queries, keys and values in one tensor.
fn split_fused_qkv(weights: &mut Weights, attention: AttentionShape) -> Result<()> {
    let rows = [("q", attention.query_width()), ("k", attention.kv_width()), ("v", attention.kv_width())];
    for layer in 0..attention.layers {
        for kind in ["weight", "bias"] {
            let parts = rows.map(|(part, rows)| (format!("blk.{layer}.attn_{part}.{kind}"), rows));
            weights.split_rows(&format!("blk.{layer}.attn_qkv.{kind}"), &parts)?;
        }
    }
    Ok(())
}

pub fn rope_divisors(weights: &Weights) -> Result<Option<RopeScaling>> {
    if !weights.contains(ROPE_DIVISORS) {
        return Ok(None);
    }
    let divisors: Vec<f32> = weights.map(ROPE_DIVISORS)?.tensor().values().collect();
    if !divisors.iter().all(|&divisor| divisor > 0.0 && divisor.is_normal()) {
        return Err(weights.mismatched(format!("{ROPE_DIVISORS} is not {} positive numbers", divisors.len())));
    }
    Ok(Some(RopeScaling::Divisors(divisors)))
}
