//! Gemma 4: Gemma 3's layers with wider global heads, and by model with experts, shared KV or per-layer embeddings.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::family::Family;
use super::gemma3::{add_gemma_defaults, apply_gemma_layers, is_local};
use crate::Result;
use crate::config::{Config, Key, keys};
use crate::spec::{ExpertsSpec, Ffn, ModelSpec};
use crate::tensors::Alias;

pub const GEMMA4: Family = Family {
    model_types: &["gemma4_text", "gemma4_unified_text"],
    wrappers: &["gemma4", "gemma4_unified"],
    classes: &[
        "Gemma4ForCausalLM",
        "Gemma4ForConditionalGeneration",
        "Gemma4UnifiedForCausalLM",
        "Gemma4UnifiedForConditionalGeneration",
    ],
    gguf_architectures: &["gemma4"],
    gguf_pre_tokenizer: "gemma4",
    aliases: &[
        Alias::new("router.proj.weight", &["mlp.gate.weight"]),
        Alias::new("experts.gate_up_proj", &["mlp.experts.gate_proj.weight", "mlp.experts.up_proj.weight"]),
        Alias::new("experts.down_proj", &["mlp.experts.down_proj.weight"]),
        // In Ollama's first files.
        Alias::new("ffn_gate_inp.per_expert_scale", &["ffn_down_exps.scale"]),
    ],
    read,
    ..Family::DEFAULT
};

const LOCAL_HEAD_DIM: Key = Key("head_dim", "attention.key_length_swa");
const GLOBAL_HEAD_DIM: Key = Key("global_head_dim", "attention.key_length");
const GLOBAL_KV_HEADS: Key = Key::json("num_global_key_value_heads");
const SHARING_LAYERS: Key = Key("num_kv_shared_layers", "attention.shared_kv_layers");
const PER_LAYER_SIZE: Key = Key("hidden_size_per_layer_input", "embedding_length_per_layer_input");

fn read(config: &mut Config) -> Result<ModelSpec> {
    add_defaults(config)?;
    let mut spec = config.decoder_with_rope(|head_dim| config.local_rope(head_dim))?;
    apply_gemma_layers(config, &mut spec)?;
    let sliding = config.apply_windows(&mut spec, is_local)?;
    if sliding.last() == Some(&true) {
        return Err(config.unsupported(Key(keys::LAYER_TYPES.0, keys::WINDOW_PATTERN.1), "a last layer that is global"));
    }
    apply_heads(config, &mut spec, &sliding)?;

    let layer_count = spec.layers.len();
    let first_sharing = layer_count - config.optional_size(SHARING_LAYERS, layer_count)?.unwrap_or(0);
    for (index, attention) in spec.attention_layers_mut().skip(first_sharing) {
        let source = (0..first_sharing).rfind(|&earlier| sliding[earlier] == sliding[index]);
        attention.kv_from = Some(source.ok_or_else(|| config.damaged(SHARING_LAYERS, "leaves a layer without KV"))?);
    }
    spec.per_layer_embedding = config.mlp_size(PER_LAYER_SIZE)?;

    let has_experts = config.flag(Key::json("enable_moe_block"))? || config.has_tensor("blk.0.ffn_gate_inp.weight");
    let experts = has_experts.then(|| config.experts(keys::EXPERT_SIZE)).transpose()?;
    config.ignore(keys::EXPERTS);
    let doubles_sharing_mlps = config.flag(Key::json("use_double_wide_mlp"))?;
    for (index, layer) in spec.layers.iter_mut().enumerate() {
        let factor = if doubles_sharing_mlps && index >= first_sharing { 2 } else { 1 };
        let size = factor * layer.dense_size().expect("the plain decoder is dense");
        layer.ffn = Some(experts.map_or(Ffn::Dense(size), |experts| {
            Ffn::Experts(ExpertsSpec { shared_size: Some(size), separate_norms: true, expert_scales: true, ..experts })
        }));
        layer.output_scale = !config.is_gguf() || config.has_tensor(&format!("blk.{index}.layer_output_scale.weight"));
    }
    Ok(spec)
}

fn add_defaults(config: &mut Config) -> Result<()> {
    if config.get(Key::json("model_type"))? == Some("gemma4_unified_text") {
        config.json_defaults(&[("sliding_window", 1024.0), ("max_position_embeddings", 262_144.0)]);
    } else {
        config.json_defaults(&[("sliding_window", 512.0), ("hidden_size_per_layer_input", 256.0)]);
    }
    if !config.has(Key::json("rope_parameters")) {
        config.default(Key::json("rope_parameters.rope_type"), "proportional");
        config.json_defaults(&[("rope_parameters.partial_rotary_factor", 0.25)]);
    }
    // Nothing else in a GGUF file says which pairs of a global head are rotated.
    if config.is_gguf() && !config.has_tensor("rope_freqs.weight") {
        return Err(config.damaged(keys::ROPE_THETA, "comes without the tensor rope_freqs.weight"));
    }
    config.json_defaults(&[("vocab_size", 262_144.0), ("num_hidden_layers", 30.0)]);
    add_gemma_defaults(config);
    config.alias(keys::EXPERTS, Key::json("num_experts"));
    config.alias(keys::TOP_K, Key::json("top_k_experts"));
    config.alias(keys::EXPERT_SIZE, Key::json("expert_intermediate_size"));

    // With `vision`, only an image's tokens see ahead.
    let bidirectional = Key::json("use_bidirectional_attention");
    if !matches!(config.get(bidirectional)?, None | Some("vision")) {
        return Err(config.unsupported(bidirectional, "a causal model"));
    }
    Ok(())
}

/// An entry of `per_layer_config`, where transformers 5 saves the global layers' sizes.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct LayerSizes {
    head_dim: Option<usize>,
    num_key_value_heads: Option<usize>,
}

fn apply_heads(config: &mut Config, spec: &mut ModelSpec, sliding: &[bool]) -> Result<()> {
    let values_are_keys = config.flag(Key::json("attention_k_eq_v"))?;
    let listed: Option<BTreeMap<String, LayerSizes>> = config.get(Key::json("per_layer_config"))?;
    // Layers that differ from these would fail the check of their tensors' shapes.
    let listed = listed.and_then(|listed| listed.into_values().next());
    let may_differ_in_kv_heads = values_are_keys || listed.is_some();
    if let Some(LayerSizes { head_dim, num_key_value_heads }) = listed {
        config.default(GLOBAL_HEAD_DIM, head_dim.or(config.get(LOCAL_HEAD_DIM)?));
        config.default(GLOBAL_KV_HEADS, num_key_value_heads);
    }
    let has_global_kv_heads = may_differ_in_kv_heads && config.get::<usize>(GLOBAL_KV_HEADS)?.is_some();

    let (local_dim, global_dim) =
        (config.head_dim(LOCAL_HEAD_DIM, None)?, config.head_dim(GLOBAL_HEAD_DIM, Some(512))?);
    let (local_rope, global_rope) = (config.local_rope(local_dim)?, config.rope(global_dim)?);
    for (index, attention) in spec.attention_layers_mut() {
        (attention.score_divisor, attention.value_norm) = (1.0, true);
        if sliding[index] {
            (attention.head_dim, attention.rope) = (local_dim, local_rope.clone());
            continue;
        }
        (attention.head_dim, attention.rope) = (global_dim, global_rope.clone());
        if has_global_kv_heads {
            attention.kv_heads = config.kv_heads(GLOBAL_KV_HEADS, attention.query_heads, 1)?[0];
        }
        let has = |module| config.has_tensor(&format!("blk.{index}.{module}.weight"));
        attention.values_from_keys = values_are_keys || (has("attn_k") && !has("attn_v"));
    }
    Ok(())
}
