//! Gemma 3: five window layers and then a global one, and norms on both sides of each branch.

use rekindle_kernels::Gating;

use super::family::Family;
use crate::Result;
use crate::config::{Config, Key, keys};
use crate::spec::ModelSpec;

pub const GEMMA3: Family = Family {
    model_types: &["gemma3_text"],
    wrappers: &["gemma3"],
    classes: &["Gemma3ForCausalLM", "Gemma3ForConditionalGeneration"],
    gguf_architectures: &["gemma3"],
    gguf_pre_tokenizer: "gemma3",
    read,
    ..Family::DEFAULT
};

/// The only model whose scores are not scaled by the width of a head is the 27B, which has this many layers.
const LAYERS_OF_27B: usize = 62;
/// Those of the 4B, the 12B and the 27B, which stretch the rope of their global layers.
const LAYERS_OF_STRETCHED: [usize; 3] = [34, 48, LAYERS_OF_27B];

// Only Ollama writes these three.
const TOWER_LAYERS: Key = Key::gguf("vision.block_count");
const LOCAL_THETA: Key = Key::gguf("rope.local.freq_base");
const GLOBAL_THETA: Key = Key::gguf("rope.global.freq_base");

fn read(config: &mut Config) -> Result<ModelSpec> {
    config.json_defaults(&[("vocab_size", 262_208.0), ("sliding_window", 4096.0), ("query_pre_attn_scalar", 256.0)]);
    complete_ollama_s_keys(config)?;
    add_gemma_defaults(config);
    let mut spec = config.plain_decoder()?;
    apply_gemma_layers(config, &mut spec)?;
    // The version of Ollama's converter that wrote this key also wrote a cap of 30 where the config had none.
    spec.head.soft_cap.take_if(|cap| *cap == 30.0 && config.has(GLOBAL_THETA));
    // The converters have added the one already.
    spec.norm_offset = if config.is_gguf() { 0.0 } else { 1.0 };

    // Without a window, a GGUF file means that all layers are global.
    let has_local_layers = !config.is_gguf() || config.optional_size(keys::WINDOW, usize::MAX)?.is_some();
    let sliding = config.apply_windows(&mut spec, |index| has_local_layers && is_local(index))?;
    let scalar = config.positive(Key::json("query_pre_attn_scalar"))?;
    let (is_27b, hidden_size) = (spec.layers.len() == LAYERS_OF_27B, spec.hidden_size);
    for (index, attention) in spec.attention_layers_mut() {
        // GGUF files do not store the scalar.
        let usual = if is_27b { hidden_size / attention.query_heads } else { attention.head_dim };
        attention.score_divisor = scalar.unwrap_or(usual as f32).sqrt();
        let local_rope = config.local_rope(attention.head_dim)?;
        if sliding[index] {
            attention.rope = local_rope;
        }
    }
    Ok(spec)
}

/// Ollama's converter drops linear rope scaling, which all multimodal models have, even without their tower.
fn complete_ollama_s_keys(config: &mut Config) -> Result<()> {
    config.alias(keys::ROPE_THETA, GLOBAL_THETA);
    config.alias(keys::LOCAL_ROPE_THETA, LOCAL_THETA);
    let has_stretched_size = config.get(keys::LAYERS)?.is_some_and(|layers| LAYERS_OF_STRETCHED.contains(&layers));
    // A file whose tower was cut out is still known by its missing epsilon.
    let is_from_ollama = config.has(LOCAL_THETA) || (config.is_gguf() && !config.has(keys::NORM_EPSILON));
    if config.has(TOWER_LAYERS) || (is_from_ollama && has_stretched_size) {
        config.default(keys::ROPE_FACTOR, 8);
    }
    Ok(())
}

pub(super) fn is_local(index: usize) -> bool {
    !(index + 1).is_multiple_of(6)
}

/// Multimodal checkpoints leave out whatever equals these, and Ollama's files the first two.
pub(super) fn add_gemma_defaults(config: &mut Config) {
    config.default(keys::ROPE_THETA, 1e6);
    config.default(keys::NORM_EPSILON, 1e-6);
    config.default(Key::json("tie_word_embeddings"), true);
    config.json_defaults(&[
        ("hidden_size", 2304.0),
        ("intermediate_size", 9216.0),
        ("num_hidden_layers", 26.0),
        ("num_attention_heads", 8.0),
        ("num_key_value_heads", 4.0),
        ("head_dim", 256.0),
        ("max_position_embeddings", 131_072.0),
    ]);
}

/// What Gemma 3 and Gemma 4 have in common.
pub(super) fn apply_gemma_layers(config: &Config, spec: &mut ModelSpec) -> Result<()> {
    config.expect_activation(Key("hidden_activation", "hidden_activation"), &["gelu_pytorch_tanh", "gelu_new"])?;
    config.ignore(Key::json("hidden_act"));
    config.apply_attention_bias(spec)?;
    spec.embedding_scale = (spec.hidden_size as f32).sqrt();
    spec.head.soft_cap = config.positive_if_on(keys::SOFT_CAP)?;
    spec.attention_layers_mut().for_each(|(_, attention)| attention.qk_norms = true);
    for layer in &mut spec.layers {
        layer.gating = Gating::GeluTanh;
        layer.post_norms = true;
    }
    Ok(())
}
