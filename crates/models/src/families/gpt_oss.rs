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

fn read(config: &mut Config) -> Result<ModelSpec> {
    config.json_defaults(&[
        ("head_dim", 64.0),
        ("sliding_window", 128.0),
        ("rms_norm_eps", 1e-5),
        ("rope_parameters.rope_theta", 150_000.0),
    ]);
    config.default(Key::json("attention_bias"), true);
    config.alias(keys::EXPERTS, "num_experts");
    // The published config says so, and most GGUF files were made before there was a key for it.
    config.default(Key::gguf("rope.scaling.yarn_truncate"), false);
    let mut spec = config.plain_decoder()?;
    config.apply_attention_bias(&mut spec)?;
    config.apply_windows(&mut spec, |index| index % 2 == 0)?;
    spec.attention_layers_mut().for_each(|(_, attention)| attention.sinks = true);

    let experts = ExpertsSpec { biases: true, ..config.experts(Key("intermediate_size", keys::EXPERT_SIZE.1))? };
    let gating = Gating::ClampedSwiglu {
        alpha: config.positive(Key::json("swiglu_alpha"))?.unwrap_or(1.702),
        limit: config.positive(Key::json("swiglu_limit"))?.unwrap_or(7.0),
    };
    for layer in &mut spec.layers {
        (layer.ffn, layer.gating) = (Ffn::Experts(experts), gating);
    }
    Ok(spec)
}
