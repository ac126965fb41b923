//! What callers may know of the loaded model, and the limit that it sets on a prompt.

use std::fmt::Display;
use std::path::PathBuf;
use std::sync::OnceLock;

use rekindle_dialect::Dialect;
use rekindle_executor::Placement;
use rekindle_kernels::{KvGroup, PAGE_TOKENS};
use rekindle_models::{ChatTemplate, Checkpoint, ModelSpec, ReasoningFormat, SamplingDefaults, Storage, Tokenizer};

use crate::grammar::Compiler;
use crate::{Error, Result};

pub struct Model {
    pub name: String,
    pub spec: ModelSpec,
    /// The layers that are cached together, full attention first.
    pub kv_groups: Vec<KvGroup>,
    pub placement: Placement,
    pub storage: Storage,
    pub tokenizer: Tokenizer,
    pub stop_tokens: Vec<u32>,
    chat_template: Option<ChatTemplate>,
    dialect: OnceLock<Dialect>,
    /// The longest sequence that the KV cache holds.
    cache_tokens: usize,
    /// Built when the first grammar is asked for.
    pub(crate) grammars: OnceLock<Compiler>,
    checkpoint: Checkpoint,
    hash_directory: Option<PathBuf>,
    fingerprint: OnceLock<[u8; 32]>,
}

/// The parts of a checkpoint that deal with text.
pub(crate) struct Language {
    tokenizer: Tokenizer,
    chat_template: Option<ChatTemplate>,
}

impl Language {
    pub fn load(checkpoint: &Checkpoint) -> Result<Self> {
        Ok(Self { tokenizer: checkpoint.tokenizer()?, chat_template: checkpoint.chat_template()? })
    }
}

impl Model {
    pub(crate) fn new(
        checkpoint: &Checkpoint,
        language: Language,
        placement: Placement,
        hash_directory: Option<PathBuf>,
    ) -> Self {
        Self {
            name: checkpoint.name().to_owned(),
            spec: checkpoint.spec().clone(),
            kv_groups: checkpoint.spec().kv_groups(),
            storage: checkpoint.storage(placement.format),
            stop_tokens: checkpoint.stop_tokens().to_vec(),
            tokenizer: language.tokenizer,
            chat_template: language.chat_template,
            dialect: OnceLock::new(),
            grammars: OnceLock::new(),
            checkpoint: checkpoint.clone(),
            fingerprint: OnceLock::new(),
            hash_directory,
            cache_tokens: placement.layout.longest_sequence() * PAGE_TOKENS,
            placement,
        }
    }

    /// See [`Checkpoint::fingerprint`]. The first call may take seconds.
    pub fn fingerprint(&self) -> Result<[u8; 32]> {
        if let Some(known) = self.fingerprint.get() {
            return Ok(*known);
        }
        let fingerprint = self.checkpoint.fingerprint(self.hash_directory.as_deref())?;
        Ok(*self.fingerprint.get_or_init(|| fingerprint))
    }

    pub fn chat_template(&self) -> Result<&ChatTemplate> {
        self.chat_template.as_ref().ok_or_else(|| {
            Error::invalid(
                "model",
                format!(
                    "{} has no chat template; choose an instruction-tuned model, or if it is one, as most of Ollama's \
                     files are, give --chat-template a Jinja file or the original's Hugging Face name",
                    self.name
                ),
            )
        })
    }

    /// What its chat template can express. The first call finds that out by rendering some conversations.
    pub fn dialect(&self) -> &Dialect {
        let probe = |template| Dialect::of(template, &self.tokenizer);
        self.dialect.get_or_init(|| self.chat_template.as_ref().map(probe).unwrap_or_default())
    }

    /// See [`Processor::replacement_template`](rekindle_models::Processor::replacement_template).
    pub fn replacement_template(&self) -> Option<&str> {
        self.checkpoint.processor().replacement_template()
    }

    /// How its replies in a chat set their reasoning apart.
    pub fn reasoning(&self) -> ReasoningFormat {
        self.chat_template.as_ref().map_or(ReasoningFormat::None, ChatTemplate::reasoning)
    }

    /// What the checkpoint recommends. A [`Request`](crate::Request) does not follow it unless its caller does.
    pub fn sampling_defaults(&self) -> SamplingDefaults {
        self.checkpoint.processor().sampling_defaults()
    }

    /// The tokens that no reply may have.
    pub(crate) fn suppressed_tokens(&self) -> &[u32] {
        self.checkpoint.processor().suppressed_tokens()
    }

    /// The most tokens that a prompt and its reply may have together: the model's context, or the whole KV cache if
    /// that holds fewer.
    pub fn context_length(&self) -> usize {
        self.spec.context_length.min(self.cache_tokens)
    }

    /// Whether some layers attend only to a sliding window.
    pub fn has_windows(&self) -> bool {
        self.placement.layout.groups.iter().any(|group| group.kind.is_window())
    }

    /// Whether the KV of a text also serves any start of that text, as it does if all layers attend to all tokens.
    pub fn resumes_anywhere(&self) -> bool {
        self.placement.layout.resumes_anywhere()
    }

    /// Whether some layers are recurrent.
    pub fn has_state(&self) -> bool {
        self.placement.layout.state_group().is_some()
    }

    /// Refuses a text that is surely beyond the context, without tokenizing all of it. `what` names it for the message.
    pub fn check_text_fits(&self, what: &str, text: &str) -> Result<()> {
        match self.tokenizer.exceeds(text, self.context_length()) {
            Some(tokens) => {
                let estimate = tokens.max(text.len() / USUAL_TOKEN_BYTES);
                Err(self.too_long(tokens, self.way_out(what, format!("at least {tokens}"), estimate)))
            }
            None => Ok(()),
        }
    }

    /// Refuses a prompt of `tokens` tokens that leaves no position for a reply. `what` names it for the message.
    pub fn check_fits(&self, what: &str, tokens: usize) -> Result<()> {
        if tokens < self.context_length() {
            Ok(())
        } else {
            Err(self.too_long(tokens, self.way_out(what, tokens, tokens)))
        }
    }

    fn too_long(&self, tokens: usize, message: String) -> Error {
        Error::TooLong { message, tokens, limit: self.context_length() - 1 }
    }

    /// Says which limit about so many `tokens` pass, and what to do.
    fn way_out(&self, what: &str, count: impl Display, tokens: usize) -> String {
        let (name, context, cache) = (&self.name, self.spec.context_length, self.context_length());
        if tokens < context {
            return format!(
                "{what} has {count} tokens, but the KV cache holds {cache}, the reply included; raise --cache-device or free some memory"
            );
        }
        let longer = LONGER_MODELS.iter().find(|&&(_, length)| length > tokens);
        let way_out = match longer {
            Some((name, length)) => {
                format!("shorten it, or use a model with a longer context, such as {name} ({length})")
            }
            None => "split it, or use a model with a longer context".to_owned(),
        };
        format!("{what} has {count} tokens, but {name} takes {context}, the reply included; {way_out}")
    }
}

/// A text that is far too long is not counted to its end, so a model for it is suggested by its size.
const USUAL_TOKEN_BYTES: usize = 4;

/// Openly licensed models of supported architectures, with their context lengths.
const LONGER_MODELS: [(&str, usize); 2] =
    [("Qwen/Qwen2.5-1.5B-Instruct", 32_768), ("Qwen/Qwen3-4B-Instruct-2507", 262_144)];
