//! Qwen2 and Qwen2.5: biases on queries, keys and values.

use super::family::Family;
use crate::Result;
use crate::config::{Config, Key, keys};
use crate::spec::ModelSpec;

pub const QWEN2: Family = Family {
    model_types: &["qwen2"],
    classes: &["Qwen2ForCausalLM"],
    gguf_architectures: &["qwen2"],
    read,
    ..Family::DEFAULT
};

/// The default of `max_window_layers`.
const USUAL_FULL_LAYERS: usize = 28;

fn read(config: &mut Config) -> Result<ModelSpec> {
    let mut spec = config.plain_decoder()?;
    if config.is_gguf() {
        config.apply_attention_bias(&mut spec)?;
    } else {
        spec.attention_layers_mut().for_each(|(_, attention)| attention.qkv_bias = true);
    }
    apply_late_windows(config, &mut spec)?;
    Ok(spec)
}

/// Qwen's windows are off unless `use_sliding_window` is set, and then spare the first `max_window_layers` layers.
pub(super) fn apply_late_windows(config: &mut Config, spec: &mut ModelSpec) -> Result<()> {
    if !config.flag(Key::json("use_sliding_window"))? {
        config.ignore(Key::json(keys::WINDOW.0));
        return Ok(());
    }
    config.json_defaults(&[("sliding_window", 4096.0)]);
    let full_layers = config.get(Key::json("max_window_layers"))?.unwrap_or(USUAL_FULL_LAYERS);
    config.apply_windows(spec, |index| index >= full_layers).map(drop)
}
