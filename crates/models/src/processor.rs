//! A checkpoint's text side: its tokenizer, its chat template and its generation settings.

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use serde::Deserialize;

use crate::gguf::Vocabulary;
use crate::json::Settings;
use crate::source::Source;
use crate::stop_tokens::{END_OF_INFILL, OFTEN_UNNAMED, end_of_turn};
use crate::template::TemplateSource;
use crate::tokenizer::{NAMED_TOKENS, named_token};
use crate::{ChatTemplate, Error, Result, SamplingDefaults, Tokenizer};

/// What turns text and conversations into a model's tokens, and says where its replies end.
#[derive(Debug, Clone)]
pub struct Processor {
    model: String,
    /// The rows of the model's embedding.
    vocab_size: usize,
    /// The stop tokens that the files give by id.
    stop_ids: Vec<u32>,
    /// Those and the ones that the tokenizer has to look up.
    stop_tokens: OnceLock<Vec<u32>>,
    suppressed_tokens: Vec<u32>,
    generation_config: Settings,
    tokenizer_config: Settings,
    tokenizer_source: TokenizerSource,
    template: TemplateSource,
    replacement_template: Option<String>,
    tokenizer: OnceLock<Tokenizer>,
}

#[derive(Debug, Clone)]
enum TokenizerSource {
    File(PathBuf),
    Gguf(Arc<Vocabulary>),
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a token id or a list of them")]
enum TokenIds {
    One(u32),
    Several(Vec<u32>),
}

impl Processor {
    /// Fetches the files, so call it before the weights are fetched. `model_config` is the whole of `config.json`.
    pub(crate) fn open(model: &str, source: &Source, model_config: &Settings, vocab_size: usize) -> Result<Self> {
        let tokenizer_file = source.required("tokenizer.json")?;
        let tokenizer_config = read_tokenizer_config(source)?;
        let generation_config = Settings::read_optional(source.optional("generation_config.json")?)?;
        let stop_ids = read_stop_ids(&generation_config, model_config)?;
        check_in_vocabulary(model, "eos_token_id", &stop_ids, vocab_size)?;
        let is_multimodal = model_config.mentions("text_config");
        let template = TemplateSource::of_checkpoint(source, tokenizer_config.clone(), is_multimodal)?;

        Ok(Self {
            model: model.to_owned(),
            vocab_size,
            stop_ids,
            suppressed_tokens: read_suppressed_tokens(model, &generation_config, vocab_size)?,
            generation_config,
            stop_tokens: OnceLock::new(),
            tokenizer_config,
            tokenizer_source: TokenizerSource::File(tokenizer_file),
            template,
            replacement_template: None,
            tokenizer: OnceLock::new(),
        })
    }

    pub(crate) fn from_gguf(model: &str, vocabulary: Vocabulary, vocab_size: usize) -> Result<Self> {
        let (generation_config, tokenizer_config) = (vocabulary.generation_config()?, vocabulary.config()?);
        Ok(Self {
            model: model.to_owned(),
            vocab_size,
            stop_ids: vocabulary.stop_tokens()?,
            suppressed_tokens: read_suppressed_tokens(model, &generation_config, vocab_size)?,
            generation_config,
            stop_tokens: OnceLock::new(),
            template: TemplateSource::in_config(tokenizer_config.clone()),
            replacement_template: None,
            tokenizer_config,
            tokenizer_source: TokenizerSource::Gguf(Arc::new(vocabulary)),
            tokenizer: OnceLock::new(),
        })
    }

    pub(crate) fn replace_template(&mut self, template: TemplateSource) -> Result<()> {
        // Blank space around a file and its line endings depend on the editor that saved it.
        let hash = |sources: [String; 2]| {
            let sources = sources.map(|source| source.trim().replace("\r\n", "\n"));
            blake3::hash(sources.join("\0").as_bytes()).to_string()
        };
        // The checkpoint's own may be replaced because it cannot be read.
        let (own, replacement) = (self.template.read().ok().flatten().map(hash), template.read()?.map(hash));
        if replacement != own {
            self.replacement_template = replacement;
        }
        self.template = template;
        Ok(())
    }

    /// A hash of the chat template, if it is not the checkpoint's own. A context's KV begins with its template's head.
    pub fn replacement_template(&self) -> Option<&str> {
        self.replacement_template.as_deref()
    }

    /// Each call warns of the values that it cannot use.
    pub fn sampling_defaults(&self) -> SamplingDefaults {
        SamplingDefaults::read(&self.generation_config)
    }

    /// The tokens that the model must never generate, such as those with which Gemma 4 closes an image.
    pub fn suppressed_tokens(&self) -> &[u32] {
        &self.suppressed_tokens
    }

    /// The tokens that end a reply: the `eos_token_id`s of `generation_config.json` or else of the config, the
    /// tokenizer's `eos_token`, and the tokens that end a turn or an infill. The first call may load the tokenizer.
    pub fn stop_tokens(&self) -> &[u32] {
        self.stop_tokens.get_or_init(|| {
            let mut stops = self.stop_ids.clone();
            // A GGUF file's ids are complete. If the tokenizer does not load, `tokenizer` reports that.
            if let TokenizerSource::File(_) = self.tokenizer_source
                && let Ok(tokenizer) = self.tokenizer()
            {
                let eos = named_token(&self.tokenizer_config, "eos_token").and_then(|eos| tokenizer.token_id(eos));
                let mut turn_spellings = end_of_turn(|spelling| tokenizer.added_token_id(spelling).is_some());
                turn_spellings.retain(|spelling| OFTEN_UNNAMED.contains(spelling));
                let spellings = turn_spellings.iter().chain(END_OF_INFILL.iter().flat_map(|(_, spellings)| *spellings));
                for id in eos.into_iter().chain(spellings.filter_map(|text| tokenizer.added_token_id(text))) {
                    if !stops.contains(&id) {
                        stops.push(id);
                    }
                }
            }
            stops
        })
    }

    /// Loads the tokenizer, or shares the one that is loaded.
    pub fn tokenizer(&self) -> Result<Tokenizer> {
        if let Some(tokenizer) = self.tokenizer.get() {
            return Ok(tokenizer.clone());
        }
        let tokenizer = match &self.tokenizer_source {
            TokenizerSource::File(path) => Tokenizer::read(path, &self.tokenizer_config)?,
            TokenizerSource::Gguf(vocabulary) => vocabulary.tokenizer(&self.tokenizer_config)?,
        };
        tokenizer.check_fits(&self.model, self.vocab_size)?;
        Ok(self.tokenizer.get_or_init(|| tokenizer).clone())
    }

    /// `None` for a base model, and for a GGUF file that was made without its template.
    pub fn chat_template(&self) -> Result<Option<ChatTemplate>> {
        let Some([default, tool_use]) = self.template.read()? else { return Ok(None) };
        ChatTemplate::with_tool_variant(&default, &tool_use, &self.tokenizer()?).map(Some)
    }
}

/// Older checkpoints name their special tokens only in `special_tokens_map.json`.
fn read_tokenizer_config(source: &Source) -> Result<Settings> {
    let config = Settings::read_optional(source.optional("tokenizer_config.json")?)?;
    if config.value("eos_token").is_some() {
        return Ok(config);
    }
    let token_map = Settings::read_optional(source.optional("special_tokens_map.json")?)?;
    let unnamed = NAMED_TOKENS.iter().filter(|key| config.value(key).is_none());
    Ok(config.with(unnamed.filter_map(|&key| Some((key.to_owned(), token_map.value(key)?.clone())))))
}

fn read_stop_ids(generation_config: &Settings, model_config: &Settings) -> Result<Vec<u32>> {
    let text_config = model_config.section("text_config")?.unwrap_or_default();
    for settings in [generation_config, model_config, &text_config] {
        match settings.get("eos_token_id")? {
            Some(TokenIds::One(id)) => return Ok(vec![id]),
            Some(TokenIds::Several(ids)) if !ids.is_empty() => return Ok(ids),
            _ => {}
        }
    }
    Ok(Vec::new())
}

fn read_suppressed_tokens(model: &str, generation_config: &Settings, vocab_size: usize) -> Result<Vec<u32>> {
    let ids: Vec<u32> = generation_config.get("suppress_tokens")?.unwrap_or_default();
    check_in_vocabulary(model, "suppress_tokens", &ids, vocab_size)?;
    Ok(ids)
}

fn check_in_vocabulary(model: &str, key: &str, ids: &[u32], vocab_size: usize) -> Result<()> {
    match ids.iter().find(|&&id| id as usize >= vocab_size) {
        Some(id) => {
            Err(Error::Mismatched { model: model.to_owned(), problem: format!("{key} {id} is outside the vocabulary") })
        }
        None => Ok(()),
    }
}
