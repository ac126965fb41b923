//! Nemotron-H and Nemotron 3: each layer is only Mamba-2, attention without rope, a squared-ReLU MLP, or experts.

use rekindle_kernels::Gating;

use super::family::Family;
use crate::Result;
use crate::config::{Config, Key, StateKeys, keys};
use crate::spec::{ExpertsSpec, Ffn, MAX_LAYERS, ModelSpec, RecurrentSpec, Rope};
use crate::tensors::Alias;

pub const NEMOTRON_H: Family = Family {
    model_types: &["nemotron_h"],
    classes: &["NemotronHForCausalLM"],
    gguf_architectures: &["nemotron_h", "nemotron_h_moe"],
    gguf_pre_tokenizer: "pixtral",
    model_prefix: "backbone.",
    renames: &[
        ("model.embed_tokens.", "model.embeddings."),
        ("model.norm.", "model.norm_f."),
        (".input_layernorm.", ".norm."),
        (".post_attention_layernorm.", ".norm."),
        (".self_attn.", ".mixer."),
        (".mamba.", ".mixer."),
        (".mlp.", ".mixer."),
        (".ffn_norm.", ".attn_norm."),
    ],
    aliases: &[
        Alias::new("mixer.shared_experts.up_proj.weight", &["mixer.up_proj.weight"]),
        Alias::new("mixer.shared_experts.down_proj.weight", &["mixer.down_proj.weight"]),
        // In Ollama's files.
        Alias::new("ffn_latent_in.weight", &["ffn_latent_down.weight"]),
        Alias::new("ffn_latent_out.weight", &["ffn_latent_up.weight"]),
    ],
    read,
    ..Family::DEFAULT
};

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Mamba,
    Attention,
    Mlp,
    Experts,
}

fn read(config: &mut Config) -> Result<ModelSpec> {
    config.leave_out_mtp_layers()?;
    let kinds = if config.is_gguf() { kinds_in_gguf(config)? } else { kinds_in_json(config)? };
    config.set(keys::LAYERS, kinds.len());
    config.alias(keys::HEAD_DIM, Key::json("attention_head_dim"));
    if let Some(epsilon) = config.positive(Key("layer_norm_epsilon", "attention.layer_norm_epsilon"))? {
        config.set(keys::NORM_EPSILON, epsilon);
    }
    config.json_defaults(&[("head_dim", 128.0), ("rms_norm_eps", 1e-5)]);
    config.expect_activation(Key::json("mlp_hidden_act"), &["relu2"])?;
    config.ignore(Key("rope_parameters.", "rope."));
    let mut spec = config.decoder_with_rope(|_| Ok(Rope::NONE))?;

    let experts =
        kinds.iter().position(|&kind| kind == Kind::Experts).map(|first| experts(config, first)).transpose()?;
    for (layer, &kind) in spec.layers.iter_mut().zip(&kinds) {
        (layer.gating, layer.gate_projection) = (Gating::Relu, false);
        match kind {
            Kind::Mamba | Kind::Attention => layer.ffn = None,
            Kind::Mlp => layer.mixer = None,
            Kind::Experts => (layer.mixer, layer.ffn) = (None, experts.map(Ffn::Experts)),
        }
    }
    let (is_mamba, mamba) = (Vec::from_iter(kinds.iter().map(|&kind| kind == Kind::Mamba)), mamba(config)?);
    config.apply_recurrent_layers(&mut spec, &is_mamba, mamba)?;
    config.apply_attention_bias(&mut spec)?;
    Ok(spec)
}

fn kinds_in_json(config: &mut Config) -> Result<Vec<Kind>> {
    const LIST: Key = Key::json("layers_block_type");
    const PATTERN: Key = Key::json("hybrid_override_pattern");
    config.alias(LIST, keys::LAYER_TYPES);
    let (key, names): (_, Vec<&str>) = match (config.get(LIST)?, config.get::<&str>(PATTERN)?) {
        (Some(list), _) => (LIST, list),
        (None, Some(pattern)) => (PATTERN, pattern.matches(|_| true).collect()),
        (None, None) => return Err(config.damaged(PATTERN, "is missing, and so is layers_block_type")),
    };
    if !(1..=MAX_LAYERS).contains(&names.len()) {
        return Err(config.damaged(key, format!("has {} layers, and must have 1 to {MAX_LAYERS}", names.len())));
    }
    let kind = |name| match name {
        "M" | "mamba" | "linear_attention" => Ok(Kind::Mamba),
        "*" | "attention" | "full_attention" => Ok(Kind::Attention),
        "-" | "mlp" => Ok(Kind::Mlp),
        "E" | "moe" => Ok(Kind::Experts),
        _ => Err(config.unsupported_layer_type(key, name)),
    };
    names.into_iter().map(kind).collect()
}

fn kinds_in_gguf(config: &mut Config) -> Result<Vec<Kind>> {
    let mut without = |key| config.layers_without(key)?.ok_or_else(|| config.damaged(key, "is not a list by layer"));
    let (without_kv, without_ffn) = (without(keys::KV_HEADS)?, without(keys::INTERMEDIATE_SIZE)?);
    let kind = |index: usize| match (without_ffn[index], without_kv[index]) {
        (true, true) => Kind::Mamba,
        (true, false) => Kind::Attention,
        _ if config.has_tensor(&format!("blk.{index}.ffn_gate_inp.weight")) => Kind::Experts,
        _ => Kind::Mlp,
    };
    Ok((0..without_kv.len()).map(kind).collect())
}

fn mamba(config: &mut Config) -> Result<RecurrentSpec> {
    const NAMES: StateKeys = StateKeys {
        key_heads: "n_groups",
        key_dim: "ssm_state_size",
        value_heads: "mamba_num_heads",
        value_dim: "mamba_head_dim",
        taps: "conv_kernel",
    };
    let old_names = [
        (NAMES.key_heads, "mamba_n_groups"),
        (NAMES.taps, "mamba_d_conv"),
        ("use_conv_bias", "mamba_conv_bias"),
        ("time_step_limit", "mamba_dt_limit"),
    ];
    old_names.into_iter().for_each(|(name, old)| config.alias(Key::json(name), Key::json(old)));
    config.json_defaults(&[(NAMES.key_heads, 8.0), (NAMES.key_dim, 128.0), (NAMES.value_heads, 128.0)]);
    config.json_defaults(&[(NAMES.value_dim, 64.0), (NAMES.taps, 4.0)]);
    config.expect_activation(Key::json("mamba_hidden_act"), &["silu", "swish"])?;
    config.mamba2(NAMES, ["use_conv_bias", "use_bias"])
}

/// `first` is the first layer that has them.
fn experts(config: &mut Config, first: usize) -> Result<ExpertsSpec> {
    for key in [keys::EXPERT_SIZE, keys::TOP_K] {
        if config.is_list(key)? {
            return Err(config.unsupported(key, "a model whose experts are alike in all layers"));
        }
    }
    config.alias(keys::EXPERTS, Key::json("n_routed_experts"));
    // However many shared experts there are, they are stored as one MLP.
    config.ignore(Key::gguf("expert_shared_count"));
    let ollama_latent_size = config.tensor_rows(&format!("blk.{first}.ffn_latent_in.weight"));
    Ok(ExpertsSpec {
        shared_size: config
            .mlp_size(Key("moe_shared_expert_intermediate_size", "expert_shared_feed_forward_length"))?,
        latent_size: config.mlp_size(Key("moe_latent_size", "moe_latent_size"))?.or(ollama_latent_size),
        ..config.sigmoid_experts(true, 1e-20)?
    })
}
