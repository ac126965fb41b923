//! A checkpoint's text side: its tokenizer, its chat template and its generation settings.

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use serde::Deserialize;

use crate::gguf::Vocabulary;
use crate::json::{Settings, read_text};
use crate::source::Source;
use crate::stop_tokens::{END_OF_INFILL, OFTEN_UNNAMED, end_of_turn};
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
    template_file: Option<PathBuf>,
    tool_template_file: Option<PathBuf>,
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

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a template or a list of named ones")]
enum Templates {
    One(String),
    Named(Vec<NamedTemplate>),
}

#[derive(Deserialize)]
struct NamedTemplate {
    name: String,
    template: String,
}

impl Processor {
    /// Fetches the files, so call it before the weights are fetched. `model_config` is the whole of `config.json`.
    pub(crate) fn open(model: &str, source: &Source, model_config: &Settings, vocab_size: usize) -> Result<Self> {
        let tokenizer_file = source.required("tokenizer.json")?;
        let mut tokenizer_config = read_tokenizer_config(source)?;
        let generation_config = read_settings(source.optional("generation_config.json")?)?;
        let stop_ids = read_stop_ids(&generation_config, model_config)?;
        check_in_vocabulary(model, "eos_token_id", &stop_ids, vocab_size)?;
        // transformers saves a model's templates either all in the tokenizer's config or all in files.
        let template_file =
            source.optional_if(tokenizer_config.value("chat_template").is_none(), "chat_template.jinja")?;
        let tool_template_file =
            source.optional_if(template_file.is_some(), "additional_chat_templates/tool_use.jinja")?;
        // An older multimodal checkpoint, such as Mistral Small 3.1, may have its template only in this file.
        if template_file.is_none() && tokenizer_config.value("chat_template").is_none() {
            let is_multimodal = model_config.mentions("text_config");
            let legacy = read_settings(source.optional_if(is_multimodal, "chat_template.json")?)?;
            tokenizer_config = tokenizer_config
                .with(legacy.get::<String>("chat_template")?.map(|text| ("chat_template".into(), text.into())));
        }

        Ok(Self {
            model: model.to_owned(),
            vocab_size,
            stop_ids,
            suppressed_tokens: read_suppressed_tokens(model, &generation_config, vocab_size)?,
            generation_config,
            stop_tokens: OnceLock::new(),
            tokenizer_config,
            tokenizer_source: TokenizerSource::File(tokenizer_file),
            template_file,
            tool_template_file,
            tokenizer: OnceLock::new(),
        })
    }

    pub(crate) fn from_gguf(model: &str, vocabulary: Vocabulary, vocab_size: usize) -> Result<Self> {
        let generation_config = vocabulary.generation_config()?;
        Ok(Self {
            model: model.to_owned(),
            vocab_size,
            stop_ids: vocabulary.stop_tokens()?,
            suppressed_tokens: read_suppressed_tokens(model, &generation_config, vocab_size)?,
            generation_config,
            stop_tokens: OnceLock::new(),
            tokenizer_config: vocabulary.config()?,
            tokenizer_source: TokenizerSource::Gguf(Arc::new(vocabulary)),
            template_file: None,
            tool_template_file: None,
            tokenizer: OnceLock::new(),
        })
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

    /// `None` for a base model.
    pub fn chat_template(&self) -> Result<Option<ChatTemplate>> {
        let configured = match &self.template_file {
            Some(path) => Some(Templates::One(read_text(path)?)),
            None => self.tokenizer_config.get("chat_template")?,
        };
        let (default, configured_tool_use) = match configured {
            None if self.tool_template_file.is_none() => return Ok(None),
            None => (None, None),
            Some(Templates::One(source)) => (Some(source), None),
            Some(Templates::Named(all)) => {
                let named = |name| all.iter().find(|one| one.name == name).map(|one| one.template.clone());
                (named("default"), named("tool_use"))
            }
        };
        let default = default.ok_or_else(|| Error::Template("none is named \"default\"".into()))?;
        let tool_use = self.tool_template_file.as_deref().map(read_text).transpose()?.or(configured_tool_use);
        ChatTemplate::with_tool_variant(&default, tool_use.as_ref().unwrap_or(&default), &self.tokenizer()?).map(Some)
    }
}

fn read_settings(path: Option<PathBuf>) -> Result<Settings> {
    path.map_or_else(|| Ok(Settings::default()), |path| Settings::read(&path))
}

/// Older checkpoints name their special tokens only in `special_tokens_map.json`.
fn read_tokenizer_config(source: &Source) -> Result<Settings> {
    let config = read_settings(source.optional("tokenizer_config.json")?)?;
    if config.value("eos_token").is_some() {
        return Ok(config);
    }
    let token_map = read_settings(source.optional("special_tokens_map.json")?)?;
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
