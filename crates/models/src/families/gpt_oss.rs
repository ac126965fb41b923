//! gpt-oss: experts with biases in every layer, a short window in every other one, and attention sinks.

use rekindle_kernels::Gating;

use super::family::Family;
use crate::Result;
use crate::config::{Config, Key, keys};
use crate::spec::{ExpertsSpec, Ffn, ModelSpec};
use crate::tensors::Alias;

const GATE_AND_UP: &[&str] = &["mlp.experts.gate_proj.weight", "mlp.experts.up_proj.weight"];
const DOWN: &[&str] = &["mlp.experts.down_proj.weight"];

pub const GPT_OSS: Family = Family {
    model_types: &["gpt_oss"],
    classes: &["GptOssForCausalLM"],
    gguf_architectures: &["gpt-oss"],
    aliases: &[
        Alias::new("mlp.router.weight", &["mlp.gate.weight"]),
        Alias::new("mlp.router.bias", &["mlp.gate.bias"]),
        Alias::new("mlp.experts.gate_up_proj_blocks", GATE_AND_UP).interleaved(),
        Alias::new("mlp.experts.gate_up_proj", GATE_AND_UP).interleaved().transposed(),
        Alias::new("mlp.experts.gate_up_proj_bias", &["mlp.experts.gate_proj.bias", "mlp.experts.up_proj.bias"])
            .interleaved(),
        Alias::new("mlp.experts.down_proj_blocks", DOWN),
        Alias::new("mlp.experts.down_proj", DOWN).transposed(),
        Alias::new("mlp.experts.down_proj_bias", &["mlp.experts.down_proj.bias"]),
        Alias::new("post_attention_norm.weight", &["ffn_norm.weight"]),
    ],
    read,
    ..Family::DEFAULT
};

/// Ollama's files have an architecture of their own, in which a fused tensor keeps the checkpoint's order of rows.
pub const GPT_OSS_OF_OLLAMA: Family = Family {
    gguf_architectures: &["gptoss"],
    gguf_pre_tokenizer: "gpt-4o",
    aliases: &[
        Alias::new("attn_out.weight", &["attn_output.weight"]),
        Alias::new("attn_out.bias", &["attn_output.bias"]),
        Alias::new("attn_sinks", &["attn_sinks.weight"]),
        Alias::new("ffn_gate_up_exps.weight", &["ffn_gate_exps.weight", "ffn_up_exps.weight"]).interleaved(),
        Alias::new("ffn_gate_up_exps.bias", &["ffn_gate_exps.bias", "ffn_up_exps.bias"]).interleaved(),
    ],
    read,
    ..Family::DEFAULT
};

fn read(config: &mut Config) -> Result<ModelSpec> {
    config.json_defaults(&[
        ("head_dim", 64.0),
        ("sliding_window", 128.0),
        ("rms_norm_eps", 1e-5),
        ("rope_parameters.rope_theta", 150_000.0),
    ]);
    config.default(Key::json("attention_bias"), true);
    config.alias(keys::EXPERTS, Key::json("num_experts"));
    add_yarn_defaults(config);
    let mut spec = config.plain_decoder()?;
    config.apply_attention_bias(&mut spec)?;
    config.apply_windows(&mut spec, |index| index % 2 == 0)?;
    for (_, attention) in spec.attention_layers_mut() {
        // One switch gives all four projections their biases, whatever a file names the last.
        (attention.sinks, attention.output_bias) = (true, attention.qkv_bias);
    }

    let experts = ExpertsSpec { biases: true, ..config.experts(Key("intermediate_size", keys::EXPERT_SIZE.1))? };
    let gating = Gating::ClampedSwiglu {
        alpha: config.positive(Key::json("swiglu_alpha"))?.unwrap_or(1.702),
        limit: config.positive(Key::json("swiglu_limit"))?.unwrap_or(7.0),
    };
    for layer in &mut spec.layers {
        (layer.ffn, layer.gating) = (Some(Ffn::Experts(experts)), gating);
    }
    Ok(spec)
}

fn add_yarn_defaults(config: &mut Config) {
    let is_described = config.has(Key::json("rope_scaling")) || config.has(Key::json("rope_parameters"));
    if !config.is_gguf() && !is_described {
        config.default(keys::ROPE_FACTOR, 32);
        config.default(keys::ORIGINAL_CONTEXT, 4096);
    }
    // Ollama's files give only the factor, and most others were made before there was a key for truncation.
    if !is_described && config.has(keys::ROPE_FACTOR) {
        config.default(keys::ROPE_TYPE, "yarn");
        config.default(keys::YARN_TRUNCATE, false);
    }
}
