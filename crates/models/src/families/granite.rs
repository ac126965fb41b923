//! Granite 3 and 4, dense and with experts, but without Mamba layers: Llama with four multipliers.

use super::family::Family;
use crate::Result;
use crate::config::{Config, Key, keys};
use crate::spec::{ExpertsSpec, Ffn, ModelSpec, Rope};
use crate::tensors::Alias;

pub const GRANITE: Family = Family {
    model_types: &["granite", "granitemoe", "granitemoehybrid"],
    classes: &["GraniteForCausalLM", "GraniteMoeForCausalLM", "GraniteMoeHybridForCausalLM"],
    gguf_architectures: &["granite", "granitemoe"],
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
        Alias::new("ffn_gate_shexp.weight", &["ffn_gate.weight"]),
        Alias::new("ffn_up_shexp.weight", &["ffn_up.weight"]),
        Alias::new("ffn_down_shexp.weight", &["ffn_down.weight"]),
    ],
    read,
    ..Family::DEFAULT
};

fn read(config: &mut Config) -> Result<ModelSpec> {
    config.json_defaults(&[("attention_multiplier", 1.0)]);
    let mut spec = config.plain_decoder()?;
    config.apply_attention_bias(&mut spec)?;

    let is_hybrid = config.get(Key::json("model_type"))? == Some("granitemoehybrid");
    if is_hybrid {
        // Without a list, every layer is a Mamba layer.
        let kinds: Option<Vec<&str>> = config.per_layer(keys::LAYER_TYPES, spec.layers.len())?;
        if !kinds.is_some_and(|kinds| kinds.iter().all(|&kind| kind == "attention" || kind == "full_attention")) {
            return Err(config.unsupported(keys::LAYER_TYPES, "a Granite model without Mamba layers"));
        }
    }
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
        layer.ffn = ffn.unwrap_or(layer.ffn);
    }
    Ok(spec)
}
