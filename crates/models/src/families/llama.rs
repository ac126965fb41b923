//! Llama 2 and 3, and SmolLM2. Mistral's GGUF files call themselves `llama` too.

use super::family::Family;
use crate::Result;
use crate::config::Config;
use crate::spec::ModelSpec;

pub const LLAMA: Family = Family {
    model_types: &["llama"],
    classes: &["LlamaForCausalLM"],
    gguf_architectures: &["llama"],
    gguf_interleaves_rope: true,
    read,
    ..Family::DEFAULT
};

fn read(config: &mut Config) -> Result<ModelSpec> {
    let mut spec = config.plain_decoder()?;
    config.apply_attention_bias(&mut spec)?;
    if config.is_gguf() {
        config.apply_windows(&mut spec, |_| true)?;
    }
    Ok(spec)
}
