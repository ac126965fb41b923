//! SmolLM3: Llama, but every fourth layer has no position embedding.

use super::family::Family;
use crate::Result;
use crate::config::{Config, Key, keys};
use crate::spec::{ModelSpec, Rope};

pub const SMOLLM3: Family = Family {
    model_types: &["smollm3"],
    classes: &["SmolLM3ForCausalLM"],
    gguf_architectures: &["smollm3"],
    gguf_interleaves_rope: true,
    read,
    ..Family::DEFAULT
};

fn read(config: &mut Config) -> Result<ModelSpec> {
    config.json_defaults(&[("rope_parameters.rope_theta", 2e6)]);
    config.default(Key::json("tie_word_embeddings"), true);
    let mut spec = config.plain_decoder()?;
    config.apply_attention_bias(&mut spec)?;

    // Despite its name, `no_rope_layers` has a one for each layer with rope.
    let listed = config.per_layer_flags(Key("no_rope_layers", "attention.rope_pattern"), spec.layers.len())?;
    let period = config.size(Key::json("no_rope_layer_interval"), Some(4), usize::MAX)?;
    let has_rope = |index: usize| listed.as_ref().map_or(!(index + 1).is_multiple_of(period), |listed| listed[index]);
    for (_, attention) in spec.attention_layers_mut().filter(|&(index, _)| !has_rope(index)) {
        attention.rope = Rope::NONE;
    }

    if config.flag(Key::json("use_sliding_window"))? {
        config.apply_windows(&mut spec, |index| !has_rope(index))?;
    }
    config.ignore(Key::json(keys::WINDOW.0));
    Ok(spec)
}
