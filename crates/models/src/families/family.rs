//! What a family has to say about itself.

use crate::Result;
use crate::config::Config;
use crate::spec::ModelSpec;
use crate::tensors::{Alias, Naming};

pub(crate) struct Family {
    /// Its `model_type`s in `config.json`.
    pub model_types: &'static [&'static str],
    /// The `model_type`s of multimodal checkpoints that hold it as their `text_config`.
    pub wrappers: &'static [&'static str],
    /// The `architectures` that generate text with it.
    pub classes: &'static [&'static str],
    /// Its `general.architecture`s in GGUF files.
    pub gguf_architectures: &'static [&'static str],
    /// Whether llama.cpp's converter reorders the rows of queries and keys, so that neighbours rotate together.
    pub gguf_interleaves_rope: bool,
    /// Its `tokenizer.ggml.pre`, for the files that give none or `default`, as Ollama's do.
    pub gguf_pre_tokenizer: &'static str,
    /// What its checkpoints' names may start with in place of `model.`.
    pub model_prefix: &'static str,
    /// See [`Naming::renames`].
    pub renames: &'static [(&'static str, &'static str)],
    /// The tensors that either kind of file may store under other names than the usual ones.
    pub aliases: &'static [Alias],
    pub read: fn(&mut Config) -> Result<ModelSpec>,
}

impl Family {
    /// For the fields that a family leaves out.
    pub const DEFAULT: Self = Self {
        model_types: &[],
        wrappers: &[],
        classes: &[],
        gguf_architectures: &[],
        gguf_interleaves_rope: false,
        gguf_pre_tokenizer: "default",
        model_prefix: "model.",
        renames: &[],
        aliases: &[],
        read: |config| config.plain_decoder(),
    };

    pub fn naming(&self, is_gguf: bool) -> Naming {
        let interleaved_rope = is_gguf && self.gguf_interleaves_rope;
        Naming { is_gguf, interleaved_rope, renames: self.renames, aliases: self.aliases }
    }

    pub fn spec(&self, config: &mut Config) -> Result<ModelSpec> {
        let spec = (self.read)(config)?;
        config.refuse_unread(&spec)?;
        Ok(spec)
    }
}
