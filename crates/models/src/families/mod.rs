//! The model families. Each turns its config into a spec, and names the tensors that it stores in an unusual way.

mod family;
mod gemma3;
mod gemma4;
mod gpt_oss;
mod granite;
mod lfm2;
mod llama;
mod mistral;
mod nemotron_h;
mod phi3;
mod qwen2;
mod qwen3;
mod qwen3_5;
mod smollm3;

pub(crate) use family::Family;
pub(crate) use qwen3::QWEN3;

use crate::json::Settings;
use crate::{Error, Result};

const ALL: [&Family; 18] = [
    &llama::LLAMA,
    &mistral::MISTRAL,
    &mistral::MINISTRAL3,
    &qwen2::QWEN2,
    &qwen3::QWEN3,
    &qwen3::QWEN3_MOE,
    &qwen3_5::QWEN3_5,
    &qwen3_5::QWEN3_5_MOE,
    &smollm3::SMOLLM3,
    &granite::GRANITE,
    &gemma3::GEMMA3,
    &gemma4::GEMMA4,
    &gpt_oss::GPT_OSS,
    &gpt_oss::GPT_OSS_OF_OLLAMA,
    &phi3::PHI3,
    &lfm2::LFM2,
    &lfm2::LFM2_MOE,
    &nemotron_h::NEMOTRON_H,
];

const SUPPORTED: &str = "a Llama, Mistral, Qwen2, Qwen3, Qwen3.5, SmolLM3, Granite, Gemma 3, Gemma 4, gpt-oss, Phi-4, \
                         LFM2 or Nemotron-H model that generates text";

/// The family of a `config.json`, and the settings of its text model if it is that of a multimodal checkpoint.
pub(crate) fn of_config(config: &Settings) -> Result<(&'static Family, Option<Settings>)> {
    let model_type: &str = config.require("model_type")?;
    let is_wrapper = ALL.iter().any(|family| family.wrappers.contains(&model_type));
    let text = is_wrapper.then(|| text_config(config)).transpose()?;
    let text_type = text.as_ref().map_or(Ok(Some(model_type)), |text| text.get("model_type"))?;
    let fits = |family: &&Family| {
        let is_wrapped_so = !is_wrapper || family.wrappers.contains(&model_type);
        is_wrapped_so && text_type.is_none_or(|text_type| family.model_types.contains(&text_type))
    };
    let family = ALL.into_iter().find(fits);
    let family = family.ok_or_else(|| text.as_ref().unwrap_or(config).unsupported("model_type", SUPPORTED))?;

    let classes: Vec<&str> = config.get("architectures")?.unwrap_or_default();
    match classes.iter().find(|class| !family.classes.iter().any(|own| own.eq_ignore_ascii_case(class))) {
        Some(class) => Err(Error::Unsupported { what: format!("the architecture {class:?}"), instead: SUPPORTED }),
        None => Ok((family, text)),
    }
}

fn text_config(wrapper: &Settings) -> Result<Settings> {
    let text = wrapper.section("text_config")?.ok_or_else(|| wrapper.damaged("text_config is missing".into()))?;
    let inherited = ["tie_word_embeddings", "quantization_config"].into_iter().filter(|key| !text.mentions(key));
    Ok(text.with(inherited.filter_map(|key| Some((key.to_owned(), wrapper.value(key)?.clone())))))
}

/// The family of a GGUF file, and its name for it.
pub(crate) fn of_gguf(metadata: &Settings) -> Result<(&'static Family, &str)> {
    let architecture: &str = metadata.require("general.architecture")?;
    let family = ALL.into_iter().find(|family| family.gguf_architectures.contains(&architecture));
    let family = family.ok_or_else(|| metadata.unsupported("general.architecture", SUPPORTED))?;
    if !matches!(metadata.get("general.type")?, None | Some("model")) {
        return Err(metadata.unsupported("general.type", SUPPORTED));
    }
    Ok((family, architecture))
}
