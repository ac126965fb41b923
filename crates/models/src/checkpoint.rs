//! A model's files, found and checked against each other.

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use rekindle_kernels::Conversion;
use serde::Deserialize;

use crate::gguf::{self, Gguf, Vocabulary};
use crate::json::{Settings, read_text};
use crate::layout::{self, EMBEDDING, HEAD};
use crate::source::{CONFIG, Source};
use crate::stop_tokens::END_OF_INFILL;
use crate::tokenizer::{NAMED_TOKENS, named_token};
use crate::weights::Weights;
use crate::{ChatTemplate, DecoderConfig, DownloadProgress, DrafterCheckpoint, Error, Result, Tokenizer};

/// Lists the weights that are stored rotated, which is of no use without the same rotation of their inputs.
const HADAMARD_MANIFEST: &str = "hadamard_packing.json";

/// A model on this machine, whose weights are known to fit its config. None of them is in memory yet.
#[derive(Debug, Clone)]
pub struct Checkpoint {
    name: String,
    config: DecoderConfig,
    pub(crate) weights: Arc<Weights>,
    /// What a GGUF file calls its mixture of block types.
    pub(crate) mixture: Option<&'static str>,
    /// The stop tokens that the files give by id.
    stop_ids: Vec<u32>,
    /// Those and the ones that the tokenizer has to look up.
    stop_tokens: OnceLock<Vec<u32>>,
    tokenizer_config: Settings,
    tokenizer_source: TokenizerSource,
    template_file: Option<PathBuf>,
    tool_template_file: Option<PathBuf>,
    tokenizer: OnceLock<Tokenizer>,
    /// A drafter that was opened with it, by its name.
    drafter: Option<(String, Arc<DrafterCheckpoint>)>,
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

impl Checkpoint {
    /// Opens a folder, a GGUF file, or a Hugging Face name such as `HuggingFaceTB/SmolLM2-135M-Instruct` or
    /// `owner/name:Q4_K_M`. Files that the Hugging Face cache lacks are downloaded, the weights last.
    pub fn open(model: &str, progress: Option<Arc<dyn DownloadProgress>>) -> Result<Self> {
        if let Some(path) = gguf::find(model, progress.clone())? {
            return Self::from_gguf(model, Gguf::open(&path)?);
        }
        let source = Source::find(model, progress)?;
        let model_config = Settings::read(&source.required(CONFIG)?)?;
        let mut config = DecoderConfig::read(&model_config)?;

        if source.optional_if(false, HADAMARD_MANIFEST)?.is_some() {
            let instead = "a checkpoint whose weights are not rotated by a Hadamard transform";
            return Err(Error::Unsupported { what: format!("{HADAMARD_MANIFEST} in {model}"), instead });
        }

        let tokenizer_file = source.required("tokenizer.json")?;
        let tokenizer_config = read_tokenizer_config(&source)?;
        let generation_config = read_settings(source.optional("generation_config.json")?)?;
        let stop_ids = read_stop_ids(&generation_config, &model_config)?;
        if let Some(id) = stop_ids.iter().find(|&&id| id as usize >= config.vocab_size) {
            let problem = format!("eos_token_id {id} is outside the vocabulary");
            return Err(Error::Mismatched { model: model.to_owned(), problem });
        }
        // transformers saves a model's templates either all in the tokenizer's config or all in files.
        let template_file =
            source.optional_if(tokenizer_config.value("chat_template").is_none(), "chat_template.jinja")?;
        let tool_template_file =
            source.optional_if(template_file.is_some(), "additional_chat_templates/tool_use.jinja")?;

        let weights = Weights::open(model, source.weights()?)?;
        // Like transformers, believe the weights if the config ties a head that differs from the embedding.
        if config.tied_head && weights.contains(HEAD) {
            config.tied_head = weights.map(HEAD)?.tensor().bytes == weights.map(EMBEDDING)?.tensor().bytes;
        }
        weights.check(layout::tensors(&config), layout::is_redundant)?;

        Ok(Self {
            name: model.to_owned(),
            config,
            weights: Arc::new(weights),
            mixture: None,
            stop_ids,
            stop_tokens: OnceLock::new(),
            tokenizer_config,
            tokenizer_source: TokenizerSource::File(tokenizer_file),
            template_file,
            tool_template_file,
            drafter: None,
            tokenizer: OnceLock::new(),
        })
    }

    fn from_gguf(model: &str, Gguf { config, weights, vocabulary, mixture }: Gguf) -> Result<Self> {
        Ok(Self {
            name: model.to_owned(),
            config,
            weights: Arc::new(weights),
            mixture,
            stop_ids: vocabulary.stop_tokens()?,
            stop_tokens: OnceLock::new(),
            tokenizer_config: vocabulary.config()?,
            tokenizer_source: TokenizerSource::Gguf(Arc::new(vocabulary)),
            template_file: None,
            tool_template_file: None,
            drafter: None,
            tokenizer: OnceLock::new(),
        })
    }

    /// Has the matrices converted as they are loaded.
    #[must_use]
    pub fn converted(mut self, conversion: Conversion) -> Self {
        Arc::make_mut(&mut self.weights).conversion = Some(conversion);
        self
    }

    /// Opens a drafter for it now, where `progress` can show its download.
    pub fn with_drafter(mut self, name: &str, progress: Option<Arc<dyn DownloadProgress>>) -> Result<Self> {
        self.drafter = Some((name.to_owned(), Arc::new(DrafterCheckpoint::open(name, &self, progress)?)));
        Ok(self)
    }

    /// Opens the drafter of this name, or shares the one that is open.
    pub fn drafter(&self, name: &str) -> Result<Arc<DrafterCheckpoint>> {
        match &self.drafter {
            Some((open, drafter)) if open == name => Ok(drafter.clone()),
            _ => DrafterCheckpoint::open(name, self, None).map(Arc::new),
        }
    }

    /// The name or folder, as it was given.
    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn config(&self) -> &DecoderConfig {
        &self.config
    }

    /// The tokens that end a reply: the `eos_token_id`s of `generation_config.json` or else of the config, the
    /// tokenizer's `eos_token`, and the tokens that end an infill. The first call may load the tokenizer.
    pub fn stop_tokens(&self) -> &[u32] {
        self.stop_tokens.get_or_init(|| {
            let mut stops = self.stop_ids.clone();
            // A GGUF file's ids are complete. If the tokenizer does not load, `tokenizer` reports that.
            if let TokenizerSource::File(_) = self.tokenizer_source
                && let Ok(tokenizer) = self.tokenizer()
            {
                let eos = named_token(&self.tokenizer_config, "eos_token").and_then(|eos| tokenizer.token_id(eos));
                let infill_spellings = END_OF_INFILL.iter().flat_map(|(_, spellings)| *spellings);
                for id in eos.into_iter().chain(infill_spellings.filter_map(|text| tokenizer.added_token_id(text))) {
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
        tokenizer.check_fits(&self.name, self.config.vocab_size)?;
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
    for settings in [generation_config, model_config] {
        match settings.get("eos_token_id")? {
            Some(TokenIds::One(id)) => return Ok(vec![id]),
            Some(TokenIds::Several(ids)) if !ids.is_empty() => return Ok(ids),
            _ => {}
        }
    }
    Ok(Vec::new())
}
