//! Refuses the metadata that would change what a model computes, and that the decoder does not implement.

use serde_json::Value;

use super::header::Header;
use crate::config::FAMILIES;
use crate::{DecoderConfig, Result};

const UNSCALED_ROPE: &str = "a model whose rope scaling is llama3, or none";
const STANDARD_MODEL: &str = "a file without this option, or llama.cpp";

/// Keys outside the architecture's own that transform the weights, the activations or the logits.
const TRANSFORMS: [(&str, &str); 3] = [
    ("prism.hadamard.", "a file whose weights are not rotated by a Hadamard transform"),
    ("xielu.", "a model whose activation is silu"),
    ("adapter.", "a model with the adapter merged into its weights"),
];

/// Hyperparameters that the config is read from.
const IMPLEMENTED: [&str; 10] = [
    "vocab_size",
    "context_length",
    "embedding_length",
    "feed_forward_length",
    "block_count",
    "attention.head_count",
    "attention.head_count_kv",
    "attention.key_length",
    "attention.layer_norm_rms_epsilon",
    "rope.freq_base",
];

/// The starts of keys that only describe the file, or that only tune a feature which another key has to switch on.
const INERT: [&str; 15] = [
    // Converters have written these two for architectures for which llama.cpp does not read them. The sections are
    // those of M-RoPE, which for text alone is the ordinary rotation.
    "use_parallel_residual",
    "rope.dimension_sections",
    "tensor_data_layout",
    "attention.layer_norm_epsilon",
    "attention.sliding_window_pattern",
    "attention.key_length_swa",
    "attention.value_length_swa",
    "rope.dimension_count_swa",
    "rope.freq_base_swa",
    "rope.scaling.finetuned",
    "rope.scaling.original_context_length",
    "rope.scaling.low_freq_factor",
    "rope.scaling.high_freq_factor",
    "rope.scaling.yarn_",
    "expert_",
];

/// Every key under the architecture's name is a hyperparameter, so one that is unknown is refused unless it is off.
pub fn refuse_unimplemented(header: &Header, architecture: &str, config: &DecoderConfig) -> Result<()> {
    let (settings, prefix) = (&header.settings, format!("{architecture}."));
    let is_rope_scaling_off = settings.get(&format!("{prefix}rope.scaling.type"))? == Some("none");
    for (key, value) in settings.iter() {
        let is_empty_list = header.lists.get(key).is_some_and(|list| list.length == 0);
        let instead = match key.strip_prefix(&prefix) {
            _ if is_empty_list => None,
            Some("rope.scaling.factor" | "rope.scale_linear") if is_rope_scaling_off => None,
            Some(name) => alternative(name, value, config),
            None => TRANSFORMS.iter().find(|(start, _)| key.starts_with(start)).map(|&(_, instead)| instead),
        };
        if let Some(instead) = instead {
            return Err(settings.unsupported(key, instead));
        }
    }
    Ok(())
}

/// What to use instead of a model with this hyperparameter, or `None` if the decoder computes it rightly.
fn alternative(name: &str, value: &Value, config: &DecoderConfig) -> Option<&'static str> {
    let (number, head_dim) = (value.as_f64().unwrap_or(f64::NAN), config.attention.head_dim as f64);
    let is_off = number == 0.0 || *value == false;
    let is_neutral_factor = is_off || number == 1.0;
    let (is_supported, instead) = match name {
        "expert_count" => (is_off, "a dense model"),
        "pooling_type" => (is_off, FAMILIES),
        "embedding_length_out" => (is_off || number == config.hidden_size as f64, FAMILIES),
        "hidden_activation" => (*value == "silu" || *value == "swish", "a model whose activation is silu"),
        "logit_scale" | "embedding_scale" | "residual_scale" => (is_neutral_factor, STANDARD_MODEL),
        "attention.causal" => (*value == true, "a causal model"),
        "attention.scale" => (is_off || (number * head_dim.sqrt() - 1.0).abs() < 1e-6, STANDARD_MODEL),
        "attention.value_length" => (number == head_dim, "a model whose values are as wide as its keys"),
        "attention.sliding_window" => {
            (is_off || number >= config.context_length as f64, "a model with full attention in every layer")
        }
        "rope.dimension_count" => (number == head_dim, "a model that rotates whole heads"),
        "rope.scaling.type" => (*value == "none" || *value == "linear", UNSCALED_ROPE),
        "rope.scaling.factor" | "rope.scale_linear" | "rope.scaling.attn_factor" => (is_neutral_factor, UNSCALED_ROPE),
        _ => {
            let is_known = IMPLEMENTED.contains(&name) || INERT.iter().any(|start| name.starts_with(start));
            (is_known || is_off, STANDARD_MODEL)
        }
    };
    (!is_supported).then_some(instead)
}
