//! Mistral and Mistral Small 3, and Ministral 3, which adds YaRN and scales its queries by position.

use super::family::Family;
use crate::Result;
use crate::config::{Config, Key, keys};
use crate::spec::{ModelSpec, QueryScaling};

pub const MISTRAL: Family = Family {
    model_types: &["mistral"],
    wrappers: &["mistral3"],
    classes: &["MistralForCausalLM", "Mistral3ForConditionalGeneration"],
    read: read_mistral,
    ..Family::DEFAULT
};

pub const MINISTRAL3: Family = Family {
    model_types: &["ministral3"],
    wrappers: &["mistral3"],
    classes: &["Ministral3ForCausalLM", "Mistral3ForConditionalGeneration"],
    gguf_architectures: &["mistral3"],
    gguf_interleaves_rope: true,
    gguf_pre_tokenizer: "tekken",
    read: read_ministral3,
    ..Family::DEFAULT
};

const QUERY_SCALING: Key = Key("rope_parameters.llama_4_scaling_beta", "attention.temperature_scale");

fn read_mistral(config: &mut Config) -> Result<ModelSpec> {
    // Only null means that there is no window.
    config.json_defaults(&[("sliding_window", 4096.0)]);
    let mut spec = config.plain_decoder()?;
    config.apply_windows(&mut spec, |_| true)?;
    Ok(spec)
}

fn read_ministral3(config: &mut Config) -> Result<ModelSpec> {
    config.json_defaults(&[("head_dim", 128.0), ("rms_norm_eps", 1e-5)]);
    if !config.is_gguf() && config.get::<f64>(Key::json("rope_parameters.rope_theta"))?.is_none() {
        return Err(config.damaged(Key::json("rope_parameters"), "lacks rope_theta"));
    }
    rename_ollama_s_keys(config)?;
    let mut spec = config.plain_decoder()?;
    config.apply_windows(&mut spec, |_| true)?;

    let beta = config.positive_if_on(QUERY_SCALING)?;
    if let Some(beta) = beta {
        let scaling = QueryScaling { beta, step: config.size(keys::ORIGINAL_CONTEXT, None, 1 << 24)? };
        spec.attention_layers_mut().for_each(|(_, attention)| attention.query_scaling = Some(scaling));
    }
    Ok(spec)
}

fn rename_ollama_s_keys(config: &mut Config) -> Result<()> {
    let query_scaling = Key::gguf("rope.scaling_beta");
    // The first of its files of Ministral 3 have this key, but say nothing of the model's YaRN.
    if config.has(query_scaling) && !config.has(keys::ROPE_TYPE) {
        return Err(config.unsupported(query_scaling, "a newer copy that also has YaRN's settings: run `ollama pull`"));
    }
    config.alias(QUERY_SCALING, query_scaling);
    config.alias(keys::YARN_BETA_FAST, Key::gguf("rope.scaling.beta_fast"));
    config.alias(keys::YARN_BETA_SLOW, Key::gguf("rope.scaling.beta_slow"));
    config.alias(keys::YARN_MSCALE_ALL_DIM, Key::gguf("rope.scaling.mscale_all_dim"));
    config.ignore(Key::gguf("image_token_index"));
    config.ignore(Key::gguf("spatial_merge_size"));
    Ok(())
}
