//! Recurrent layers that cannot be run each get one line that names the cause.

use safetensors::Dtype;
use serde_json::json;

use crate::families::bad_input::{refused, with_config, with_tensor};
use crate::families::text_config;
use crate::gguf::bad_input::refused as refused_gguf;
use crate::gguf::file::Parts;

const GRANITE: &str = "granitemoehybrid-mamba";

#[test]
fn shapes_that_no_kernel_runs_are_refused() {
    for (family, key, value, cause) in [
        ("qwen3_5", "linear_num_value_heads", 5, "not a multiple of"),
        ("qwen3_5", "linear_key_head_dim", 24, "multiple of 16"),
        ("qwen3_5", "linear_key_head_dim", 512, "up to 256"),
        ("qwen3_5", "linear_value_head_dim", 24, "multiple of 16"),
        ("qwen3_5", "linear_conv_kernel_dim", 1, "2 to 8"),
        ("lfm2", "conv_L_cache", 9, "2 to 8"),
        (GRANITE, "mamba_n_groups", 3, "not a multiple of"),
        (GRANITE, "mamba_d_state", 8, "multiple of 16"),
        ("nemotron_h", "mamba_head_dim", 8, "multiple of 16"),
    ] {
        refused(with_config(family, |config| text_config(config)[key] = json!(value)), &[key, cause]);
    }
}

#[test]
fn settings_that_would_change_the_result_are_refused() {
    for (family, key, value) in [
        ("qwen3_5", "hidden_act", json!("gelu")),
        ("qwen3_5_text", "layer_types", json!(["conv", "full_attention"])),
        ("lfm2", "layer_types", json!(["conv", "sliding_attention", "conv"])),
        (GRANITE, "time_step_limit", json!([0.0, 100.0])),
        ("nemotron_h", "time_step_limit", json!([0.001, 1e300])),
        ("nemotron_h", "hybrid_override_pattern", json!("M-M*?")),
        ("nemotron_h", "mlp_hidden_act", json!("silu")),
        ("nemotron_h", "mamba_hidden_act", json!("relu")),
        ("nemotron_h", "mlp_bias", json!(true)),
        ("nemotron_h-experts", "n_group", json!(2)),
    ] {
        refused(with_config(family, |config| text_config(config)[key] = value), &[key, "is not supported"]);
    }
    let only_mamba = with_config(GRANITE, |config| config["layer_types"][1] = json!("mamba"));
    refused(only_mamba, &["without any attention layer"]);
}

#[test]
fn tensors_that_are_missing_or_do_not_fit_are_refused() {
    let cases: [(_, _, &[usize]); 9] = [
        ("qwen3_5", "model.language_model.layers.3.linear_attn.A_log", &[2]),
        ("qwen3_5", "model.language_model.layers.0.linear_attn.conv1d.weight", &[320, 3]),
        ("qwen3_5", "model.language_model.layers.0.linear_attn.norm.weight", &[192]),
        ("qwen3_5", "model.language_model.layers.2.self_attn.q_proj.weight", &[128, 32]),
        ("qwen3_5_moe", "model.language_model.layers.1.mlp.shared_expert_gate.weight", &[2, 32]),
        ("lfm2_moe", "model.layers.1.feed_forward.expert_bias", &[3]),
        (GRANITE, "model.layers.2.mamba.D", &[128]),
        ("nemotron_h", "backbone.layers.0.mixer.conv1d.bias", &[128]),
        ("nemotron_h-latent", "backbone.layers.2.mixer.fc1_latent_proj.weight", &[64, 32]),
    ];
    for (family, name, wrong_shape) in cases {
        let in_layers = &name[name.find("layers.").unwrap()..];
        refused(with_tensor(family, name, None), &[in_layers, "is missing"]);
        refused(with_tensor(family, name, Some((Dtype::F32, wrong_shape))), &[in_layers, &format!("{wrong_shape:?}")]);
    }
}

#[test]
fn a_gguf_file_s_recurrent_settings_and_tensors_are_checked() {
    let file = |name: &str| Parts::of(&format!("families/{name}"));
    for (name, key, value) in [
        ("qwen3_5", "qwen35.ssm.time_step_rank", 5u32),
        ("qwen3_5", "qwen35.ssm.inner_size", 200),
        ("qwen3_5", "qwen35.nextn_predict_layers", 7),
        ("lfm2_moe", "lfm2moe.shortconv.l_cache", 1),
        ("lfm2_moe", "lfm2moe.expert_gating_func", 1),
        ("nemotron_h", "nemotron_h.feed_forward_length", 64),
        ("nemotron_h-experts", "nemotron_h_moe.expert_group_count", 2),
    ] {
        refused_gguf(file(name).set(key, 4, value.to_le_bytes()), &[key]);
    }
    for (name, missing) in [
        ("qwen3_5", "qwen35.ssm.state_size"),
        ("qwen3_5", "blk.4.ssm_a"),
        ("qwen3_5_moe", "blk.0.ssm_alpha.weight"),
        (GRANITE, "blk.0.ssm_d"),
        ("nemotron_h-experts", "blk.1.exp_probs_b.bias"),
    ] {
        refused_gguf(file(name).without(missing), &[missing]);
    }
}
