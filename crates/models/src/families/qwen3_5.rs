//! Qwen3.5, 3.6 and 3.8, dense and with experts: three Gated DeltaNet layers, and then attention with an output gate.

use rekindle_kernels::KeyHeadOrder;
use rekindle_kernels::state::Recurrence;

use super::family::Family;
use crate::Result;
use crate::config::{Config, Key, StateKeys, keys};
use crate::spec::{ExpertsSpec, Ffn, ModelSpec, RecurrentSpec};
use crate::tensors::Alias;

pub const QWEN3_5: Family = Family {
    model_types: &["qwen3_5_text"],
    wrappers: &["qwen3_5"],
    classes: &["Qwen3_5ForCausalLM", "Qwen3_5ForConditionalGeneration"],
    gguf_architectures: &["qwen35"],
    gguf_pre_tokenizer: "qwen35",
    renames: &[(".ffn_norm.", ".post_attention_norm.")],
    aliases: &[OLLAMA_STEP_BIAS],
    read: read_dense,
    ..Family::DEFAULT
};

pub const QWEN3_5_MOE: Family = Family {
    model_types: &["qwen3_5_moe_text"],
    wrappers: &["qwen3_5_moe"],
    classes: &["Qwen3_5MoeForCausalLM", "Qwen3_5MoeForConditionalGeneration"],
    gguf_architectures: &["qwen35moe"],
    renames: &[
        (".ffn_norm.", ".post_attention_norm."),
        (".mlp.gate_proj.", ".mlp.shared_expert.gate_proj."),
        (".mlp.up_proj.", ".mlp.shared_expert.up_proj."),
        (".mlp.down_proj.", ".mlp.shared_expert.down_proj."),
    ],
    read: read_with_experts,
    ..QWEN3_5
};

const OLLAMA_STEP_BIAS: Alias = Alias::new("ssm_dt", &["ssm_dt.bias"]);
const SHARED_SIZE: Key = Key("shared_expert_intermediate_size", "expert_shared_feed_forward_length");

fn read_dense(config: &mut Config) -> Result<ModelSpec> {
    config.json_defaults(&[("head_dim", 256.0), ("rope_parameters.partial_rotary_factor", 0.25)]);
    // These place the tokens of images. For text, the rotation along three axes is the ordinary one.
    config.ignore(Key("rope_parameters.mrope_", "rope.mrope_"));
    ["mrope_sections", "image_token_id", "vision_"].into_iter().for_each(|key| config.ignore(Key::gguf(key)));
    config.leave_out_mtp_layers()?;
    let without_kv = config.layers_without(keys::KV_HEADS)?;
    let mut spec = config.decoder_with_rope(|head_dim| config.rope(config.partial_rotary_dim(head_dim)?))?;
    // The converters have added the one already.
    spec.norm_offset = if config.is_gguf() { 0.0 } else { 1.0 };

    let layers = spec.layers.len();
    let period = config.size(Key("full_attention_interval", "full_attention_interval"), Some(4), usize::MAX)?;
    let listed = config.listed_recurrent_layers(layers, &["linear_attention"])?;
    let listed = listed.or(config.per_layer_flags(keys::RECURRENT_LAYERS, layers)?).or(without_kv);
    let is_recurrent = listed.unwrap_or_else(|| (1..=layers).map(|number| number % period != 0).collect());
    let delta_net = delta_net(config)?;
    config.apply_recurrent_layers(&mut spec, &is_recurrent, delta_net)?;

    config.apply_attention_bias(&mut spec)?;
    let output_gate = config.get(Key::json("attn_output_gate"))?.unwrap_or(true);
    for (_, attention) in spec.attention_layers_mut() {
        (attention.qk_norms, attention.output_gate) = (true, output_gate);
    }
    Ok(spec)
}

fn delta_net(config: &mut Config) -> Result<RecurrentSpec> {
    const NAMES: StateKeys = StateKeys {
        key_heads: "linear_num_key_heads",
        key_dim: "linear_key_head_dim",
        value_heads: "linear_num_value_heads",
        value_dim: "linear_value_head_dim",
        taps: "linear_conv_kernel_dim",
    };
    config.json_defaults(&[(NAMES.key_heads, 16.0), (NAMES.key_dim, 128.0), (NAMES.value_heads, 32.0)]);
    config.json_defaults(&[(NAMES.value_dim, 128.0), (NAMES.taps, 4.0)]);
    config.expect_activation(Key::json("output_gate_type"), &["silu", "swish"])?;
    // The converters reorder the value heads in every tensor. Only Ollama's says so.
    let is_tiled = config.get(Key::gguf("ssm.v_head_reordered"))?.unwrap_or(config.is_gguf());
    let key_head_order = if is_tiled { KeyHeadOrder::Tiled } else { KeyHeadOrder::Grouped };
    Ok(RecurrentSpec { key_head_order, ..config.recurrent(Recurrence::DeltaNet, NAMES)? })
}

fn read_with_experts(config: &mut Config) -> Result<ModelSpec> {
    // The shared expert is the plain decoder's MLP.
    let shared_size = config.mlp_size(SHARED_SIZE)?.ok_or_else(|| config.damaged(SHARED_SIZE, "is missing"))?;
    config.set(keys::INTERMEDIATE_SIZE, shared_size);
    let mut spec = read_dense(config)?;

    config.alias(keys::EXPERTS, Key::json("num_experts"));
    config.alias(keys::RENORMALIZE, Key::gguf("norm_top_k_prob"));
    let experts = ExpertsSpec {
        renormalize: config.get(keys::RENORMALIZE)?.unwrap_or(true),
        shared_size: Some(shared_size),
        shared_gate: true,
        ..config.experts(keys::EXPERT_SIZE)?
    };
    spec.layers.iter_mut().for_each(|layer| layer.ffn = Some(Ffn::Experts(experts)));
    Ok(spec)
}
