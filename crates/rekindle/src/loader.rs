//! Where a model comes from and how it is placed.

use std::fmt;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::Arc;

use rekindle_engine::{Engine, Options, TierOptions};
use rekindle_kernels::cuda::{Cuda, has_gpu};
use rekindle_kernels::{Conversion, Format, KvFormat};
use rekindle_models::{Checkpoint, DownloadProgress};

use crate::{Device, Draft, Error, ErrorKind, Model, Result, Verify};

/// The model that the command line uses unless told otherwise. On a CPU it is loaded as [`Weights::Q8`], unless
/// [`Loader::weights`] chooses a format.
pub const DEFAULT_MODEL: &str = "HuggingFaceTB/SmolLM3-3B";

/// The format in which weights are kept, and also KV unless [`Loader::kv`] rounds it further.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Weights {
    /// 32-bit floats, which lose nothing of any checkpoint.
    F32,
    /// IEEE half precision.
    F16,
    /// bfloat16.
    Bf16,
    /// Matrices in 8 bits, and KV in bfloat16.
    Q8,
    /// Matrices in 4 bits, but for the embedding and the head in 8, and KV in bfloat16.
    Q4,
}

impl Weights {
    pub(crate) fn conversion(self) -> Conversion {
        match self {
            Self::Q8 => Conversion::Q8,
            Self::Q4 => Conversion::Q4,
            Self::F32 | Self::F16 | Self::Bf16 => Conversion::Float(self.float_format()),
        }
    }

    pub(crate) fn float_format(self) -> Format {
        match self {
            Self::F32 => Format::F32,
            Self::F16 => Format::F16,
            Self::Bf16 | Self::Q8 | Self::Q4 => Format::Bf16,
        }
    }
}

/// How the KV cache holds keys and values.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Kv {
    /// In the float format that goes with the [`Weights`].
    #[default]
    Full,
    /// In 8.25 bits a value, which loses a little. Batching and caching still never change a reply.
    Q8,
}

/// Settings for loading a model. Make one with [`Model::loader`].
#[derive(Clone)]
#[must_use]
pub struct Loader {
    model: String,
    conversion: Option<Conversion>,
    chat_template: Option<String>,
    pub(crate) options: Options,
    pub(crate) progress: Option<Arc<dyn DownloadProgress>>,
}

impl fmt::Debug for Loader {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let mut fields = formatter.debug_struct("Loader");
        fields.field("model", &self.model).field("device", &self.options.device).finish_non_exhaustive()
    }
}

struct Callback<F>(F);

impl<F: Fn(&str, u64, u64) + Send + Sync> DownloadProgress for Callback<F> {
    fn update(&self, file: &str, done: u64, total: u64) {
        self.0(file, done, total);
    }
}

impl Model {
    /// Loads a Hugging Face name, a folder or a GGUF file with the default settings.
    pub fn load(model: &str) -> Result<Self> {
        Self::loader(model).load()
    }

    /// Starts the settings for loading a Hugging Face name, a folder or a GGUF file.
    pub fn loader(model: &str) -> Loader {
        Loader::new(model)
    }
}

impl Loader {
    fn new(model: &str) -> Self {
        Self {
            model: model.to_owned(),
            conversion: None,
            chat_template: None,
            options: Options { tiers: TierOptions::standard(), ..Options::default() },
            progress: None,
        }
    }

    /// Where to run. The default is [`Device::Auto`].
    pub fn device(mut self, device: Device) -> Self {
        self.options.device = device;
        self
    }

    /// How many threads a CPU runs the model on. The default, or 0, is one for each physical core.
    pub fn threads(mut self, threads: usize) -> Self {
        self.options.threads = NonZeroUsize::new(threads);
        self
    }

    /// Converts the weights at load. By default they stay as stored, except for [`DEFAULT_MODEL`] on a CPU.
    pub fn weights(mut self, weights: Weights) -> Self {
        (self.conversion, self.options.format) = (Some(weights.conversion()), Some(weights.float_format()));
        self
    }

    /// How the KV cache holds keys and values. The default is [`Kv::Full`].
    pub fn kv(mut self, kv: Kv) -> Self {
        self.options.kv = match kv {
            Kv::Full => KvFormat::Full,
            Kv::Q8 => KvFormat::Q8,
        };
        self
    }

    /// Replaces the model's chat template with a Jinja file, or with that of a folder or of a Hugging Face name, whose
    /// weights are not downloaded. Many of Ollama's files have none of their own.
    pub fn chat_template(mut self, source: &str) -> Self {
        self.chat_template = Some(source.to_owned());
        self
    }

    /// Where drafts come from. The default is [`Draft::Auto`].
    pub fn draft(mut self, draft: Draft) -> Self {
        self.options.draft = draft;
        self
    }

    /// When a drafter model's tokens are accepted. The default, [`Verify::Exact`], never changes a reply.
    pub fn verify(mut self, verify: Verify) -> Self {
        self.options.verify = verify;
        self
    }

    /// The bytes of KV cache on the device. The default follows the free memory.
    pub fn cache_device(mut self, bytes: usize) -> Self {
        self.options.cache_bytes = Some(bytes);
        self
    }

    /// The bytes of KV cache in host memory, under a GPU's. 0 turns it off, which is the default on a CPU.
    pub fn cache_host(mut self, bytes: usize) -> Self {
        self.options.tiers.host_bytes = Some(bytes);
        self
    }

    /// The bytes of KV cache on disk. 0 turns it off. The default is 16 GiB, or a tenth of the free space if less.
    pub fn cache_disk(mut self, bytes: u64) -> Self {
        self.options.tiers.disk_bytes = Some(bytes);
        self
    }

    /// Where the disk cache lies. The default is `rekindle` in the user's cache folder.
    pub fn cache_dir(mut self, directory: impl Into<PathBuf>) -> Self {
        self.options.tiers.directory = Some(directory.into());
        self
    }

    /// Shares KV with other machines through a `redis://`, `rediss://` or `s3://` store.
    pub fn cache_remote(mut self, url: &str) -> Result<Self> {
        self.options.tiers.remote = Some(url.parse().map_err(Error::invalid)?);
        Ok(self)
    }

    /// Calls `progress` during a download with a file's name, its bytes so far, and its size.
    pub fn on_download(mut self, progress: impl Fn(&str, u64, u64) + Send + Sync + 'static) -> Self {
        self.progress = Some(Arc::new(Callback(progress)));
        self
    }

    /// Downloads the model unless it is a folder, a file or in the Hugging Face cache, and loads it.
    pub fn load(&self) -> Result<Model> {
        Ok(Model::new(Engine::load(&self.open()?, &self.options)?))
    }

    pub(crate) fn open(&self) -> Result<Checkpoint> {
        let opened = Checkpoint::open(&self.model, self.progress.clone())
            .and_then(|target| match &self.chat_template {
                Some(source) => target.with_chat_template(source, self.progress.clone()),
                None => Ok(target),
            })
            .and_then(|target| match &self.options.draft {
                Draft::Model(drafter) => target.with_drafter(drafter, self.progress.clone()),
                _ => Ok(target),
            });
        let checkpoint = opened.map_err(|error| Error::new(ErrorKind::Load, error))?;
        Ok(self.conversion.or_else(|| self.default_conversion()).into_iter().fold(checkpoint, Checkpoint::converted))
    }

    /// In 8 bits the default model takes half the memory, and a CPU runs it about twice as fast.
    fn default_conversion(&self) -> Option<Conversion> {
        let runs_on_cpu = || match self.options.device {
            // A GPU may be there and still be of no use, as without NVIDIA's libraries.
            Device::Auto => !has_gpu() || Cuda::new(0, Format::Bf16).is_err(),
            device => device == Device::Cpu,
        };
        (self.model == DEFAULT_MODEL && runs_on_cpu()).then_some(Conversion::Q8)
    }
}
