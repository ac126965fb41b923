//! Granite 3 and 4, dense and with experts: Llama with four multipliers. In Granite 4 H most mixers are Mamba-2.

use serde_json::Value;

use super::family::Family;
use crate::Result;
use crate::config::{Config, Key, StateKeys, keys};
use crate::spec::{ExpertsSpec, Ffn, ModelSpec, RecurrentSpec, Rope};
use crate::tensors::Alias;

pub const GRANITE: Family = Family {
    model_types: &["granite", "granitemoe", "granitemoehybrid"],
    classes: &["GraniteForCausalLM", "GraniteMoeForCausalLM", "GraniteMoeHybridForCausalLM"],
    gguf_architectures: &["granite", "granitemoe", "granitehybrid"],
    gguf_interleaves_rope: true,
    aliases: &[
        Alias::new("block_sparse_moe.router.layer.weight", &["mlp.gate.weight"]),
        Alias::new(
            "block_sparse_moe.input_linear.weight",
            &["mlp.experts.gate_proj.weight", "mlp.experts.up_proj.weight"],
        ),
        Alias::new("block_sparse_moe.output_linear.weight", &["mlp.experts.down_proj.weight"]),
        Alias::new("shared_mlp.input_linear.weight", &["mlp.gate_proj.weight", "mlp.up_proj.weight"]),
        Alias::new("shared_mlp.output_linear.weight", &["mlp.down_proj.weight"]),
    ],
    read,
    ..Family::DEFAULT
};

fn read(config: &mut Config) -> Result<ModelSpec> {
    config.json_defaults(&[("attention_multiplier", 1.0)]);
    let mut is_mamba = config.layers_without(keys::KV_HEADS)?.unwrap_or_default();
    let mut spec = config.plain_decoder()?;
    let is_hybrid = config.get(Key::json("model_type"))? == Some("granitemoehybrid");
    if is_hybrid {
        let listed = config.listed_recurrent_layers(spec.layers.len(), &["mamba", "linear_attention"])?;
        is_mamba = listed.unwrap_or(vec![true; spec.layers.len()]);
    }
    if is_mamba.contains(&true) {
        let mamba = mamba(config, spec.hidden_size)?;
        config.apply_recurrent_layers(&mut spec, &is_mamba, mamba)?;
    }
    config.apply_attention_bias(&mut spec)?;

    // The converter writes the sizes of Mamba layers even if there are none, and switches rope off with this key.
    config.ignore(Key::gguf("ssm."));
    let has_rope = config.get(Key::gguf("rope.scaling.finetuned"))?.unwrap_or(true)
        && (!is_hybrid || config.get(Key::json("position_embedding_type"))? == Some("rope"));

    let multiplier = |key| config.positive(key).map(|value| value.unwrap_or(1.0));
    spec.embedding_scale = multiplier(Key("embedding_multiplier", "embedding_scale"))?;
    spec.head.logit_divisor = multiplier(Key("logits_scaling", "logit_scale"))?;
    let branch_scale = multiplier(Key("residual_multiplier", "residual_scale"))?;
    let score_scale = config.positive(Key("attention_multiplier", "attention.scale"))?;
    for (_, attention) in spec.attention_layers_mut() {
        attention.score_divisor = score_scale.map_or(attention.score_divisor, f32::recip);
        if !has_rope {
            attention.rope = Rope::NONE;
        }
    }

    let shared_size = config.mlp_size(Key("shared_intermediate_size", "expert_shared_feed_forward_length"))?;
    let ffn = match config.optional_size(keys::EXPERTS, usize::MAX)? {
        Some(_) => Some(Ffn::Experts(ExpertsSpec { shared_size, ..config.experts(keys::INTERMEDIATE_SIZE)? })),
        None => shared_size.map(Ffn::Dense),
    };
    for layer in &mut spec.layers {
        layer.branch_scale = branch_scale;
        layer.ffn = ffn.or(layer.ffn);
    }
    Ok(spec)
}

fn mamba(config: &mut Config, hidden_size: usize) -> Result<RecurrentSpec> {
    const NAMES: StateKeys = StateKeys {
        key_heads: "mamba_n_groups",
        key_dim: "mamba_d_state",
        value_heads: "mamba_n_heads",
        value_dim: "mamba_d_head",
        taps: "mamba_d_conv",
    };
    config.json_defaults(&[
        (NAMES.key_heads, 1.0),
        (NAMES.key_dim, 256.0),
        (NAMES.value_heads, 128.0),
        (NAMES.taps, 4.0),
    ]);
    let head_dim = Key::json(NAMES.value_dim);
    if !config.is_gguf() && config.get::<Value>(head_dim)?.is_none_or(|size| size == "auto") {
        let width = hidden_size * config.size(Key::json("mamba_expand"), Some(2), 64)?;
        config.set(head_dim, width / config.size(Key::json(NAMES.value_heads), None, usize::MAX)?);
    }
    config.mamba2(NAMES, ["mamba_conv_bias", "mamba_proj_bias"])
}
