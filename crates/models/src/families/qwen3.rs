//! Qwen3, dense and with experts: norms on the heads of queries and keys.

use super::family::Family;
use super::qwen2::apply_late_windows;
use crate::Result;
use crate::config::{Config, Key, keys};
use crate::spec::{ExpertsSpec, Ffn, ModelSpec};

pub const QWEN3: Family = Family {
    model_types: &["qwen3"],
    classes: &["Qwen3ForCausalLM"],
    gguf_architectures: &["qwen3"],
    read: read_dense,
    ..Family::DEFAULT
};

pub const QWEN3_MOE: Family = Family {
    model_types: &["qwen3_moe"],
    classes: &["Qwen3MoeForCausalLM"],
    gguf_architectures: &["qwen3moe"],
    read: read_with_experts,
    ..Family::DEFAULT
};

fn decoder(config: &Config) -> Result<ModelSpec> {
    let mut spec = config.plain_decoder()?;
    config.apply_attention_bias(&mut spec)?;
    spec.attention_layers_mut().for_each(|(_, attention)| attention.qk_norms = true);
    Ok(spec)
}

fn read_dense(config: &mut Config) -> Result<ModelSpec> {
    config.json_defaults(&[("head_dim", 128.0)]);
    let mut spec = decoder(config)?;
    apply_late_windows(config, &mut spec)?;
    Ok(spec)
}

fn read_with_experts(config: &mut Config) -> Result<ModelSpec> {
    config.alias(keys::EXPERTS, Key::json("num_experts"));
    let mut spec = decoder(config)?;
    // Here a window is in every layer, whatever `max_window_layers` says.
    if config.flag(Key::json("use_sliding_window"))? {
        config.json_defaults(&[("sliding_window", 4096.0)]);
        config.apply_windows(&mut spec, |_| true)?;
    }
    config.ignore(Key::json(keys::WINDOW.0));

    // Of GGUF files only Ollama's say, and llama.cpp always renormalizes, as the published models do.
    config.alias(keys::RENORMALIZE, Key::gguf("norm_top_k_prob"));
    let renormalize = config.get(keys::RENORMALIZE)?.unwrap_or(config.is_gguf());
    let experts = ExpertsSpec { renormalize, ..config.experts(keys::EXPERT_SIZE)? };
    let period = config.size(Key::json("decoder_sparse_step"), Some(1), usize::MAX)?;
    let dense_layers: Vec<usize> = config.get(Key::json("mlp_only_layers"))?.unwrap_or_default();
    for (index, layer) in spec.layers.iter_mut().enumerate() {
        let is_dense = dense_layers.contains(&index) || config.has_tensor(&format!("blk.{index}.ffn_down.weight"));
        if (index + 1) % period == 0 && !is_dense {
            layer.ffn = Some(Ffn::Experts(experts));
        }
    }
    Ok(spec)
}
