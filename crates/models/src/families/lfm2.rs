//! LFM2 and LFM2.5, dense and with experts: mostly gated short convolutions, and some attention.

use rekindle_kernels::state::RecurrentShape;

use super::family::Family;
use crate::Result;
use crate::config::{Config, Key, keys};
use crate::spec::{Ffn, ModelSpec, RecurrentSpec};
use crate::tensors::Alias;

pub const LFM2: Family = Family {
    model_types: &["lfm2"],
    wrappers: &["lfm2_vl"],
    classes: &["Lfm2ForCausalLM", "Lfm2VlForConditionalGeneration"],
    gguf_architectures: &["lfm2"],
    gguf_pre_tokenizer: "lfm2",
    renames: &[
        ("model.norm.", "model.embedding_norm."),
        (".input_layernorm.", ".operator_norm."),
        (".post_attention_layernorm.", ".ffn_norm."),
        (".o_proj.", ".out_proj."),
        (".q_norm.", ".q_layernorm."),
        (".k_norm.", ".k_layernorm."),
        (".mlp.", ".feed_forward."),
        (".gate_proj.", ".w1."),
        (".down_proj.", ".w2."),
        (".up_proj.", ".w3."),
        (".gate.e_score_correction_bias", ".expert_bias"),
    ],
    aliases: &[Alias::new("token_embd_norm.weight", &["output_norm.weight"])],
    read: read_dense,
    ..Family::DEFAULT
};

pub const LFM2_MOE: Family = Family {
    model_types: &["lfm2_moe"],
    wrappers: &[],
    classes: &["Lfm2MoeForCausalLM"],
    gguf_architectures: &["lfm2moe"],
    read: read_with_experts,
    ..LFM2
};

const TAPS: Key = Key("conv_L_cache", "shortconv.l_cache");

fn decoder(config: &mut Config) -> Result<ModelSpec> {
    config.alias(Key::json(keys::NORM_EPSILON.0), Key::json("norm_eps"));
    config.json_defaults(&[("rms_norm_eps", 1e-5), ("rope_parameters.rope_theta", 1e6), (TAPS.0, 3.0)]);
    config.default(Key::json("tie_word_embeddings"), true);
    if let Some(tied) = config.get::<bool>(Key::json("tie_embedding"))? {
        config.set(Key::json("tie_word_embeddings"), tied);
    }
    let without_kv = config.layers_without(keys::KV_HEADS)?;
    let mut spec = config.plain_decoder()?;
    spec.attention_layers_mut().for_each(|(_, attention)| attention.qk_norms = true);

    let layers = spec.layers.len();
    let attention_layers: Option<Vec<usize>> = config.get(Key::json("full_attn_idxs"))?;
    let unlisted = attention_layers.map(|listed| (0..layers).map(|index| !listed.contains(&index)).collect());
    let is_conv = config.listed_recurrent_layers(layers, &["conv"])?.or(unlisted).or(without_kv).unwrap_or_default();
    let biased = config.flag(Key::json("conv_bias"))? || config.has_layer_tensor("shortconv.conv.bias");
    let plain = RecurrentSpec::plain(RecurrentShape::short_conv(spec.hidden_size, config.taps(TAPS)?));
    config.apply_recurrent_layers(
        &mut spec,
        &is_conv,
        RecurrentSpec { conv_bias: biased, projection_bias: biased, ..plain },
    )?;
    Ok(spec)
}

fn read_dense(config: &mut Config) -> Result<ModelSpec> {
    // Some of Ollama's files give the size before its adjustment.
    let size = if config.is_gguf() { config.tensor_rows("blk.0.ffn_up.weight") } else { adjusted_mlp_size(config)? };
    if let Some(size) = size {
        config.set(keys::INTERMEDIATE_SIZE, size);
    }
    decoder(config)
}

/// A config's size is usually that of an MLP without a gate, of which two thirds give as many weights.
fn adjusted_mlp_size(config: &mut Config) -> Result<Option<usize>> {
    const MULTIPLIER: Key = Key::json("block_ffn_dim_multiplier");
    let given = config.mlp_size(Key::json("block_ff_dim"))?.or(config.mlp_size(keys::INTERMEDIATE_SIZE)?);
    let is_adjusted = config.get(Key::json("block_auto_adjust_ff_dim"))?.unwrap_or(true);
    let Some(size) = given.filter(|_| is_adjusted) else { return Ok(given) };
    config.default(MULTIPLIER, 1);
    let Some(multiplier) = config.get::<f64>(MULTIPLIER)? else { return Ok(Some(2 * size / 3)) };
    let step = config.size(Key::json("block_multiple_of"), Some(256), 1 << 20)?;
    let scaled = (multiplier * (2 * size / 3) as f64) as u32;
    Ok(Some((scaled as usize).next_multiple_of(step)))
}

fn read_with_experts(config: &mut Config) -> Result<ModelSpec> {
    let mut spec = decoder(config)?;
    config.alias(keys::EXPERTS, Key::json("num_experts"));
    let has_bias = !config.is_gguf() || config.has_layer_tensor("exp_probs_b.bias");
    let experts = config.sigmoid_experts(config.get(Key::json("use_expert_bias"))?.unwrap_or(has_bias), 1e-6)?;
    config.json_defaults(&[("num_dense_layers", 2.0)]);
    let dense_layers = config.get(Key("num_dense_layers", "leading_dense_block_count"))?.unwrap_or(0);
    spec.layers.iter_mut().skip(dense_layers).for_each(|layer| layer.ffn = Some(Ffn::Experts(experts)));
    Ok(spec)
}
