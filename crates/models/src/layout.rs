//! The tensors that a decoder's checkpoint must hold.

use crate::DecoderConfig;

pub(crate) const EMBEDDING: &str = "model.embed_tokens.weight";
pub(crate) const HEAD: &str = "lm_head.weight";

/// Every tensor's name and shape.
pub(crate) fn tensors(config: &DecoderConfig) -> Vec<(String, Vec<usize>)> {
    let &DecoderConfig { vocab_size, hidden_size: hidden, .. } = config;
    let mut tensors = vec![(EMBEDDING.into(), vec![vocab_size, hidden]), ("model.norm.weight".into(), vec![hidden])];
    if !config.tied_head {
        tensors.push((HEAD.into(), vec![vocab_size, hidden]));
    }
    tensors.extend(layer_tensors("model.", config));
    tensors
}

/// Those of its layers, whose names start with `parent`.
pub(crate) fn layer_tensors(parent: &str, config: &DecoderConfig) -> Vec<(String, Vec<usize>)> {
    let (&DecoderConfig { hidden_size: hidden, mlp_size, attention, .. }, mut tensors) = (config, Vec::new());
    let linears = [
        ("self_attn.q_proj", attention.query_width(), hidden, config.qkv_bias),
        ("self_attn.k_proj", attention.kv_width(), hidden, config.qkv_bias),
        ("self_attn.v_proj", attention.kv_width(), hidden, config.qkv_bias),
        ("self_attn.o_proj", hidden, attention.query_width(), config.output_bias),
        ("mlp.gate_proj", mlp_size, hidden, false),
        ("mlp.up_proj", mlp_size, hidden, false),
        ("mlp.down_proj", hidden, mlp_size, false),
    ];
    let mut norms = vec![("input_layernorm", hidden), ("post_attention_layernorm", hidden)];
    if config.head_norms {
        norms.extend([("self_attn.q_norm", attention.head_dim), ("self_attn.k_norm", attention.head_dim)]);
    }
    for layer in 0..attention.layers {
        for (name, outputs, inputs, bias) in linears {
            tensors.push((format!("{parent}layers.{layer}.{name}.weight"), vec![outputs, inputs]));
            tensors.extend(bias.then(|| (format!("{parent}layers.{layer}.{name}.bias"), vec![outputs])));
        }
        tensors
            .extend(norms.iter().map(|(name, width)| (format!("{parent}layers.{layer}.{name}.weight"), vec![*width])));
    }
    tensors
}

/// Whether a tensor that the decoder does not read may be there all the same: the copy of a tied head, or rotary
/// frequencies, which early checkpoints stored.
pub(crate) fn is_redundant(name: &str) -> bool {
    name == HEAD || name.ends_with(".rotary_emb.inv_freq")
}
