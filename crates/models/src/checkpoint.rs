//! A model's files, found and checked against each other.

use std::sync::Arc;

use rekindle_kernels::Conversion;

use crate::config::Config;
use crate::families;
use crate::gguf::{self, Gguf};
use crate::json::Settings;
use crate::source::{CONFIG, Source};
use crate::template::TemplateSource;
use crate::tensors::{EMBEDDING, HEAD, ModelTensors, Naming};
use crate::weights::{MTP, Quantization, Weights};
use crate::{ChatTemplate, DownloadProgress, DrafterCheckpoint, Error, ModelSpec, Processor, Result, Tokenizer};

/// Lists the weights that are stored rotated, which is of no use without the same rotation of their inputs.
const HADAMARD_MANIFEST: &str = "hadamard_packing.json";

/// Many of NVIDIA's checkpoints say only here that they are quantized.
const MODEL_OPTIMIZER_CONFIG: &str = "hf_quant_config.json";

/// A model on this machine, whose weights are known to fit its config. None of them is in memory yet.
#[derive(Debug, Clone)]
pub struct Checkpoint {
    name: String,
    spec: ModelSpec,
    pub(crate) weights: Arc<Weights>,
    /// How the files name their tensors.
    pub(crate) naming: Naming,
    /// What the files call their mixture of block types.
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
        let (family, text_config) = families::of_config(&model_config)?;
        let settings = text_config.as_ref().unwrap_or(&model_config);
        let mut spec = family.spec(&mut Config::json(settings)?)?;
        let quantization = read_quantization(&source, settings)?;

        if source.optional_if(false, HADAMARD_MANIFEST)?.is_some() {
            let instead = "a checkpoint whose weights are not rotated by a Hadamard transform";
            return Err(Error::Unsupported { what: format!("{HADAMARD_MANIFEST} in {model}"), instead });
        }

        let processor = Processor::open(model, &source, &model_config, spec.vocab_size)?;

        let mut weights = Weights::open(model, source.weights()?)?;
        weights.keep_text_model();
        weights.rename_prefix("model.mtp.", MTP);
        weights.rename_prefix(family.model_prefix, "model.");
        if let Some(quantization) = quantization {
            weights.join_scales(quantization)?;
        }
        let naming = family.naming(false);
        // Like transformers, believe the weights if the config ties a head that differs from the embedding.
        if spec.head.tied && weights.contains(HEAD) {
            spec.head.tied =
                weights.map(HEAD)?.tensor().bytes == weights.map(&naming.renamed(EMBEDDING))?.tensor().bytes;
        }
        let stray = naming.resolve(&ModelTensors::of(&spec).list, &mut weights)?;
        // Early checkpoints stored the rotary frequencies.
        if let Some(name) = stray.iter().find(|name| !name.ends_with(".rotary_emb.inv_freq") && !name.starts_with(MTP))
        {
            return Err(weights.stray(name));
        }

        let mixture = (quantization == Some(Quantization::Mxfp4)).then_some("MXFP4");
        Ok(Self { name: model.to_owned(), spec, weights: Arc::new(weights), naming, mixture, processor, drafter: None })
    }

    fn from_gguf(model: &str, Gguf { spec, weights, naming, vocabulary, mixture }: Gguf) -> Result<Self> {
        Ok(Self {
            name: model.to_owned(),
            processor: Processor::from_gguf(model, vocabulary, spec.vocab_size)?,
            spec,
            weights: Arc::new(weights),
            naming,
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

    /// Replaces its chat template with a Jinja file, or with that of a folder or of a Hugging Face name.
    pub fn with_chat_template(mut self, name: &str, progress: Option<Arc<dyn DownloadProgress>>) -> Result<Self> {
        self.processor.replace_template(TemplateSource::open(name, progress)?)?;
        Ok(self)
    }

    /// Opens a drafter for it now, where `progress` can show its download.
    pub fn with_drafter(mut self, name: &str, progress: Option<Arc<dyn DownloadProgress>>) -> Result<Self> {
        self.drafter =
            Some((name.to_owned(), Arc::new(DrafterCheckpoint::open(name, &self.name, &self.spec, progress)?)));
        Ok(self)
    }

    /// Opens the drafter of this name, or shares the one that is open.
    pub fn drafter(&self, name: &str) -> Result<Arc<DrafterCheckpoint>> {
        match &self.drafter {
            Some((open, drafter)) if open == name => Ok(drafter.clone()),
            _ => DrafterCheckpoint::open(name, &self.name, &self.spec, None).map(Arc::new),
        }
    }

    /// The name or folder, as it was given.
    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn spec(&self) -> &ModelSpec {
        &self.spec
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

    /// See [`Processor::chat_template`].
    pub fn chat_template(&self) -> Result<Option<ChatTemplate>> {
        self.processor.chat_template()
    }
}

fn read_quantization(source: &Source, config: &Settings) -> Result<Option<Quantization>> {
    if let Some(quantization) = Quantization::read(config)? {
        return Ok(Some(quantization));
    }
    let own_file = Settings::read_optional(source.optional_if(false, MODEL_OPTIMIZER_CONFIG)?)?;
    Quantization::of_model_optimizer(&own_file.section("quantization")?.unwrap_or_default())
}
