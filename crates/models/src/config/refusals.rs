//! Refuses the hyperparameters that would change what a model computes, and that its family has not read.

use serde_json::Value;

use super::source::Config;
use crate::Result;
use crate::spec::{AttentionSpec, ModelSpec};

const STANDARD_MODEL: &str = "a model without this option";
const GENERATIVE_MODEL: &str = "a model that generates text";

/// The starts of keys in `config.json` that change the arithmetic unless they are false or zero, and what to use
/// instead. transformers ignores all keys that it does not know, so checkpoints are full of harmless others.
const UNIMPLEMENTED: [(&str, &str); 18] = [
    ("mlp_bias", "a model without biases in its MLP"),
    ("num_experts", "a dense model, or a family that has experts"),
    ("num_local_experts", "a dense model, or a family that has experts"),
    ("rope_interleaved", "a model that rotates the two halves of a head"),
    ("attention_chunk_size", "a model with full or sliding attention"),
    ("dual_chunk_attention_config", "a model with full or sliding attention"),
    ("use_bidirectional_attention", "a causal model"),
    ("llama_4_scaling", "a model that does not scale its queries by position"),
    ("ada_rms_norm_t_cond", "a model with plain RMS norms"),
    ("attn_logit_softcapping", "a model that does not cap its attention scores"),
    ("final_logit_softcapping", "a model that does not cap its logits"),
    ("per_layer_config", "a model whose layers all have the same sizes"),
    ("rope_parameters.llama_4_scaling_beta", "a model that does not scale its queries by position"),
    ("rope_parameters.mrope_section", "a model with one rotation for all positions"),
    ("rope_parameters.sliding_attention.", "a model with one rotation for all layers"),
    ("rope_parameters.long_factor", "a config whose rope_type is longrope"),
    ("rope_parameters.long_mscale", STANDARD_MODEL),
    ("rope_parameters.short_mscale", STANDARD_MODEL),
];

/// Keys of a GGUF file outside the architecture's own that transform the weights or the activations.
const TRANSFORMS: [(&str, &str); 3] = [
    ("prism.hadamard.", "a file whose weights are not rotated by a Hadamard transform"),
    ("xielu.", "a model whose activation is silu"),
    ("adapter.", "a model with the adapter merged into its weights"),
];

/// The starts of GGUF keys that only describe the file, or that only tune a feature which another key has to switch on.
const INERT: [&str; 15] = [
    // The towers of a multimodal model, which text never passes.
    "vision.",
    "audio.",
    "mm.",
    // Ollama's notes on the format that it converted from.
    "source_quantization",
    "source_fp8_tensors",
    // Converters have written these two for architectures for which llama.cpp does not read them. The sections are
    // those of M-RoPE, which for text alone is the ordinary rotation.
    "use_parallel_residual",
    "rope.dimension_sections",
    "tensor_data_layout",
    "attention.layer_norm_epsilon",
    "attention.sliding_window_pattern",
    "rope.scaling.finetuned",
    "rope.scaling.original_context_length",
    "rope.scaling.low_freq_factor",
    "rope.scaling.high_freq_factor",
    "rope.scaling.yarn_",
];

impl Config<'_> {
    /// Call it once the family has made `spec`.
    pub fn refuse_unread(&self, spec: &ModelSpec) -> Result<()> {
        for (key, value) in self.settings.iter().filter(|(key, value)| !value.is_null() && !self.was_read(key)) {
            let instead = match self.gguf {
                None => instead_of_json(key, value, spec),
                Some((architecture, _)) => match key.strip_prefix(&format!("{architecture}.")) {
                    Some(_) if value.as_array().is_some_and(Vec::is_empty) => None,
                    Some(name) => instead_of_gguf(name, value, spec),
                    None => TRANSFORMS.iter().find(|(start, _)| key.starts_with(start)).map(|&(_, instead)| instead),
                },
            };
            if let Some(instead) = instead {
                return Err(self.settings.unsupported(key, instead));
            }
        }
        Ok(())
    }
}

fn is_off(value: &Value) -> bool {
    *value == false || *value == 0.0
}

fn is_silu(value: &Value) -> bool {
    *value == "silu" || *value == "swish"
}

fn is_whole_context(window: &Value, spec: &ModelSpec) -> bool {
    is_off(window) || window.as_f64().is_some_and(|window| window >= spec.context_length as f64)
}

/// What to use instead of a model with this unread key in its `config.json`, or `None` if the key changes nothing.
fn instead_of_json(key: &str, value: &Value, spec: &ModelSpec) -> Option<&'static str> {
    const FULL_ATTENTION: &str = "a model with full attention in every layer";
    let (is_harmless, instead) = match key {
        "hidden_act" => (is_silu(value), "a model whose activation is silu"),
        "logit_scale" => (*value == 1.0, "a model that does not scale its logits"),
        "is_causal" => (*value != false, "a causal model"),
        "sliding_window" => (is_whole_context(value, spec), FULL_ATTENTION),
        "layer_types" => (value.as_array()?.iter().all(|kind| kind == "full_attention"), FULL_ATTENTION),
        "rope_parameters.partial_rotary_factor" => (*value == 1.0, "a model that rotates whole heads"),
        "rope_parameters.attn_factor" => (*value == 1.0, "attention_factor"),
        _ => {
            let matches = |name: &str| key == name || (name.ends_with('.') && key.starts_with(name));
            (is_off(value), UNIMPLEMENTED.iter().find(|(name, _)| matches(name))?.1)
        }
    };
    (!is_harmless).then_some(instead)
}

/// The same in a GGUF file. There every key under the architecture's name is a hyperparameter, so one that is unknown
/// is refused unless it is off.
fn instead_of_gguf(name: &str, value: &Value, spec: &ModelSpec) -> Option<&'static str> {
    let number = value.as_f64().unwrap_or(f64::NAN);
    let layers = |has_window: bool| {
        spec.attention_layers().map(|(_, attention)| attention).filter(move |one| one.window.is_some() == has_window)
    };
    let has_this_head_dim = |attention: &AttentionSpec| number == attention.head_dim as f64;
    // A key without `_swa` is that of the layers with full attention, if there are any.
    let is_head_dim = layers(layers(false).next().is_none()).any(has_this_head_dim);
    let (is_harmless, instead) = match name {
        "expert_count" => (is_off(value), "a dense model, or a family that has experts"),
        "pooling_type" => (is_off(value), GENERATIVE_MODEL),
        "embedding_length_out" => (is_off(value) || number == spec.hidden_size as f64, GENERATIVE_MODEL),
        "hidden_activation" => (is_silu(value), "a model whose activation is silu"),
        "logit_scale" | "embedding_scale" | "residual_scale" | "rope.scale_linear" | "rope.scaling.attn_factor" => {
            (is_off(value) || number == 1.0, STANDARD_MODEL)
        }
        "attention.causal" => (*value == true, "a causal model"),
        "attention.scale" => {
            let is_own = |divisor: f32| (number * f64::from(divisor) - 1.0).abs() < 1e-6;
            let agrees = spec.attention_layers().all(|(_, attention)| is_own(attention.score_divisor));
            (is_off(value) || agrees, STANDARD_MODEL)
        }
        "attention.value_length" => (is_head_dim, "a model whose values are as wide as its keys"),
        "attention.sliding_window" => (is_whole_context(value, spec), "a model with full attention in every layer"),
        "rope.dimension_count" => (is_head_dim, "a model that rotates whole heads"),
        "attention.key_length_swa" | "attention.value_length_swa" | "rope.dimension_count_swa" => {
            (is_off(value) || layers(true).all(has_this_head_dim), STANDARD_MODEL)
        }
        "rope.freq_base_swa" => {
            let agrees = layers(true).all(|attention| attention.rope.theta == number as f32);
            (is_off(value) || agrees, "a model with one rotation for all layers")
        }
        _ => {
            let tunes_absent_experts = name.starts_with("expert_") && spec.expert_layers().next().is_none();
            (is_off(value) || tunes_absent_experts || INERT.iter().any(|start| name.starts_with(start)), STANDARD_MODEL)
        }
    };
    (!is_harmless).then_some(instead)
}
