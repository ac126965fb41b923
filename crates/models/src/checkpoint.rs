//! A model's files, found and checked against each other.

use std::sync::Arc;

use rekindle_kernels::Conversion;

use crate::gguf::{self, Gguf};
use crate::json::Settings;
use crate::layout::{self, EMBEDDING, HEAD};
use crate::source::{CONFIG, Source};
use crate::weights::Weights;
use crate::{ChatTemplate, DecoderConfig, DownloadProgress, DrafterCheckpoint, Error, Processor, Result, Tokenizer};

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
    processor: Processor,
    /// A drafter that was opened with it, by its name.
    drafter: Option<(String, Arc<DrafterCheckpoint>)>,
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

        let processor = Processor::open(model, &source, &model_config, config.vocab_size)?;

        let weights = Weights::open(model, source.weights()?)?;
        // Like transformers, believe the weights if the config ties a head that differs from the embedding.
        if config.tied_head && weights.contains(HEAD) {
            config.tied_head = weights.map(HEAD)?.tensor().bytes == weights.map(EMBEDDING)?.tensor().bytes;
        }
        weights.check(layout::tensors(&config), layout::is_redundant)?;

        Ok(Self { name: model.to_owned(), config, weights: Arc::new(weights), mixture: None, processor, drafter: None })
    }

    fn from_gguf(model: &str, Gguf { config, weights, vocabulary, mixture }: Gguf) -> Result<Self> {
        Ok(Self {
            name: model.to_owned(),
            processor: Processor::from_gguf(model, vocabulary, config.vocab_size)?,
            config,
            weights: Arc::new(weights),
            mixture,
            drafter: None,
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

    /// The tokenizer, the chat template and the generation settings.
    pub fn processor(&self) -> &Processor {
        &self.processor
    }

    /// See [`Processor::stop_tokens`].
    pub fn stop_tokens(&self) -> &[u32] {
        self.processor.stop_tokens()
    }

    /// Loads the tokenizer, or shares the one that is loaded.
    pub fn tokenizer(&self) -> Result<Tokenizer> {
        self.processor.tokenizer()
    }

    /// `None` for a base model.
    pub fn chat_template(&self) -> Result<Option<ChatTemplate>> {
        self.processor.chat_template()
    }
}
