//! A model's files, found and checked against each other.

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use rekindle_kernels::Conversion;
use serde::Deserialize;

use crate::gguf::{Gguf, Vocabulary};
use crate::json::{Settings, read_text};
use crate::layout::{self, EMBEDDING, HEAD};
use crate::source::{Source, find_gguf};
use crate::tokenizer::named_token;
use crate::weights::Weights;
use crate::{ChatTemplate, DecoderConfig, DownloadProgress, DrafterCheckpoint, Error, Result, Tokenizer};

/// A model on this machine, whose weights are known to fit its config. None of them is in memory yet.
#[derive(Debug, Clone)]
pub struct Checkpoint {
    name: String,
    config: DecoderConfig,
    pub(crate) weights: Arc<Weights>,
    /// What a GGUF file calls its mixture of block types.
    pub(crate) mixture: Option<&'static str>,
    stop_tokens: Vec<u32>,
    tokenizer_config: Settings,
    tokenizer_source: TokenizerSource,
    template_file: Option<PathBuf>,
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
        if let Some(path) = find_gguf(model, progress.clone())? {
            return Self::from_gguf(model, Gguf::open(&path)?);
        }
        let source = Source::find(model, progress)?;
        let model_config = Settings::read(&source.required("config.json")?)?;
        let mut config = DecoderConfig::read(&model_config)?;

        let tokenizer_file = source.required("tokenizer.json")?;
        let settings = |file| source.optional(file)?.map_or_else(|| Ok(Settings::default()), |at| Settings::read(&at));
        let tokenizer_config = settings("tokenizer_config.json")?;
        let generation_config = settings("generation_config.json")?;
        let template_file = if source.has_weights() && tokenizer_config.value("chat_template").is_some() {
            source.local("chat_template.jinja")
        } else {
            source.optional("chat_template.jinja")?
        };

        let weights = Weights::open(model, source.weights()?)?;
        // Like transformers, believe the weights if the config ties a head that differs from the embedding.
        if config.tied_head && weights.contains(HEAD) {
            config.tied_head = weights.map(HEAD)?.tensor().bytes == weights.map(EMBEDDING)?.tensor().bytes;
        }
        weights.check(layout::tensors(&config), layout::is_redundant)?;

        let mut checkpoint = Self {
            name: model.to_owned(),
            config,
            weights: Arc::new(weights),
            mixture: None,
            stop_tokens: Vec::new(),
            tokenizer_config,
            tokenizer_source: TokenizerSource::File(tokenizer_file),
            template_file,
            drafter: None,
            tokenizer: OnceLock::new(),
        };
        checkpoint.stop_tokens = checkpoint.find_stop_tokens(&generation_config, &model_config)?;
        Ok(checkpoint)
    }

    fn from_gguf(model: &str, Gguf { config, weights, vocabulary, mixture }: Gguf) -> Result<Self> {
        Ok(Self {
            name: model.to_owned(),
            config,
            weights: Arc::new(weights),
            mixture,
            stop_tokens: vocabulary.stop_tokens()?,
            tokenizer_config: vocabulary.config()?,
            tokenizer_source: TokenizerSource::Gguf(Arc::new(vocabulary)),
            template_file: None,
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

    /// The tokens that end an answer: those of `generation_config.json`, or else the config's and the tokenizer's.
    pub fn stop_tokens(&self) -> &[u32] {
        &self.stop_tokens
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
        let templates = match &self.template_file {
            Some(path) => Some(Templates::One(read_text(path)?)),
            None => self.tokenizer_config.get("chat_template")?,
        };
        let template = match templates {
            None => return Ok(None),
            Some(Templates::One(source)) => ChatTemplate::new(&source, &self.tokenizer()?)?,
            Some(Templates::Named(all)) => {
                let named = |name| all.iter().find(|one| one.name == name).map(|one| one.template.as_str());
                let default = named("default").ok_or_else(|| Error::Template("none is named \"default\"".into()))?;
                ChatTemplate::with_tool_variant(default, named("tool_use").unwrap_or(default), &self.tokenizer()?)?
            }
        };
        Ok(Some(template))
    }

    fn find_stop_tokens(&self, generation_config: &Settings, model_config: &Settings) -> Result<Vec<u32>> {
        let ids = |settings: &Settings| -> Result<Vec<u32>> {
            Ok(match settings.get("eos_token_id")? {
                Some(TokenIds::One(id)) => vec![id],
                Some(TokenIds::Several(ids)) => ids,
                None => Vec::new(),
            })
        };
        let mut stops = ids(generation_config)?;
        if stops.is_empty() {
            stops = ids(model_config)?;
            if let Some(spelling) = named_token(&self.tokenizer_config, "eos_token") {
                stops.extend(self.tokenizer()?.token_id(spelling).filter(|id| !stops.contains(id)));
            }
        }
        match stops.iter().find(|&&id| id as usize >= self.config.vocab_size) {
            Some(id) => {
                let problem = format!("eos_token_id {id} is outside the vocabulary");
                Err(Error::Mismatched { model: self.name.clone(), problem })
            }
            None => Ok(stops),
        }
    }
}
