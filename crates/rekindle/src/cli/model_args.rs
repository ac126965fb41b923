//! The options that choose a model and place it, shared by every command.

use std::sync::Arc;

use bytesize::ByteSize;
use clap::builder::{BoolishValueParser, NonEmptyStringValueParser};
use rekindle_cache::DiskStore;
use rekindle_decide::{Decider, EncoderEngine};
use rekindle_engine::{Engine, Options, TierOptions};
use rekindle_handoff::KvHeader;
use rekindle_models::{Checkpoint, EncoderCheckpoint};

use super::store_args::StoreArgs;
use super::values::{self, Choices, one_of};
use super::{progress, sender};
use crate::{DEFAULT_MODEL, Device, Draft, Kv, Loader, Model, Verify, Weights};

#[derive(clap::Args)]
#[command(next_help_heading = "Model")]
pub struct ModelArgs {
    #[arg(short, long, env = "REKINDLE_MODEL", help = model_help())]
    model: Option<String>,
    #[command(flatten)]
    device: DeviceArgs,
    /// Convert the weights at load [default: as stored, but q8 for the default model on a CPU]
    #[arg(long, env = "REKINDLE_WEIGHTS", value_name = "FORMAT", value_parser = one_of(FORMATS))]
    weights: Option<Weights>,
    /// How the KV cache holds keys and values
    #[arg(long, env = "REKINDLE_KV", value_name = "FORMAT", default_value = "full", value_parser = one_of(KV_FORMATS))]
    kv: Kv,
    /// A Jinja file, or a Hugging Face name or folder whose template to use [default: the model's own]
    #[arg(long, env = "REKINDLE_CHAT_TEMPLATE", value_name = "SOURCE", value_parser = NonEmptyStringValueParser::new())]
    chat_template: Option<String>,
    /// Where drafts come from: auto, off, suffix, mtp (the model's own multi-token head), or a drafter model's Hugging Face name or folder
    #[arg(long, env = "REKINDLE_DRAFT", value_name = "SOURCE", default_value = "auto")]
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    draft: String,
    /// How a drafter model's tokens are accepted
    #[arg(long, env = "REKINDLE_VERIFY", value_name = "RULE", default_value = "exact", value_parser = one_of(RULES))]
    verify: Verify,
    /// Memory for the KV cache on the device, such as 512MiB [default: follows the free memory]
    #[arg(long, env = "REKINDLE_CACHE_DEVICE", value_name = "SIZE")]
    #[arg(value_parser = values::size, help_heading = "Cache")]
    cache_device: Option<ByteSize>,
    /// Host memory for the KV cache; 0 turns it off [default: 0 on a CPU; follows the free memory on a GPU]
    #[arg(long, env = "REKINDLE_CACHE_HOST", value_name = "SIZE", value_parser = values::size, help_heading = "Cache")]
    cache_host: Option<ByteSize>,
    /// Load from a lower tier even where recomputing has been faster
    #[arg(long, env = "REKINDLE_CACHE_ALWAYS_LOAD", help_heading = "Cache", value_parser = BoolishValueParser::new())]
    cache_always_load: bool,
    #[command(flatten)]
    stores: StoreArgs,
}

#[derive(clap::Args)]
pub struct DeviceArgs {
    /// Where to run: auto, cpu, cuda or cuda:N
    #[arg(long, env = "REKINDLE_DEVICE", default_value = "auto")]
    pub device: Device,
    /// CPU threads [default: one for each physical core]
    #[arg(long, env = "REKINDLE_THREADS", value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    threads: Option<u16>,
}

impl DeviceArgs {
    /// 0 for the default.
    pub fn threads(&self) -> usize {
        self.threads.unwrap_or(0).into()
    }
}

fn model_help() -> String {
    format!(
        "A Hugging Face name, a folder, a GGUF file, or a GGUF on Hugging Face as in owner/name:Q4_K_M \
         [default: {DEFAULT_MODEL}, or for a context file the file's own model if it is on this machine]"
    )
}

const RULES: Choices<Verify> = &[
    ("exact", Verify::Exact, "Never changes a reply"),
    ("rejection", Verify::Rejection, "Keeps the distribution, but not a seed's tokens"),
];
const FORMATS: Choices<Weights> = &[
    ("f32", Weights::F32, "32-bit floats"),
    ("f16", Weights::F16, "IEEE half precision"),
    ("bf16", Weights::Bf16, "bfloat16"),
    ("q8", Weights::Q8, "Matrices in 8 bits"),
    ("q4", Weights::Q4, "Matrices in 4 bits"),
];
const KV_FORMATS: Choices<Kv> = &[
    ("full", Kv::Full, "In the model's float format"),
    ("q8", Kv::Q8, "In 8 bits: about half the memory of bf16, at a small loss"),
];

impl ModelArgs {
    fn model(&self) -> &str {
        self.model.as_deref().unwrap_or(DEFAULT_MODEL)
    }

    /// Unless a model was chosen, takes the one that can use this KV, in the same format unless another was chosen.
    pub fn default_to_sender(&mut self, kv: &KvHeader) -> anyhow::Result<()> {
        if self.model.is_some() {
            return Ok(());
        }
        if kv.model == DEFAULT_MODEL {
            // It would be downloaded in any case, and only then can its format be matched with the file's.
            self.open()?;
        }
        if let Some(sender) = sender::find(kv, self.stores.options().hash_directory().as_deref()) {
            (self.model, self.weights) = (Some(sender.path), self.weights.or(sender.weights));
        }
        Ok(())
    }

    /// The names or paths of the model, of its drafter and of its chat template.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        let is_drafter = matches!(self.draft(), Draft::Model(_));
        [self.model()].into_iter().chain(is_drafter.then_some(self.draft.as_str())).chain(self.chat_template.as_deref())
    }

    /// Finds the model's files, downloading them if need be.
    pub fn open(&self) -> anyhow::Result<Checkpoint> {
        self.open_other(self.model())
    }

    /// The same for another `model` than the one that the options name.
    pub fn open_other(&self, model: &str) -> anyhow::Result<Checkpoint> {
        Ok(self.downloader(model).open()?)
    }

    /// Loads a chat model or a decision encoder.
    pub fn load_decider(&self, options: &Options) -> anyhow::Result<Decider> {
        let (loader, spinner) =
            (self.downloader(self.model()), || progress::spinner(format!("Loading {}", self.model())));
        match loader.open() {
            Ok(checkpoint) => {
                let _spinner = spinner();
                Ok(Engine::load(&checkpoint, options)?.into())
            }
            Err(refusal) => {
                let checkpoint = Arc::new(EncoderCheckpoint::open(self.model(), loader.progress)?.ok_or(refusal)?);
                let _spinner = spinner();
                Ok(EncoderEngine::load(checkpoint, options)?.into())
            }
        }
    }

    fn downloader(&self, model: &str) -> Loader {
        let download = progress::Download::new();
        self.loader(model).on_download(move |file, done, total| download.update(file, done, total))
    }

    pub fn options(&self) -> Options {
        self.loader(self.model()).options
    }

    /// The disk cache, unless it is off.
    pub fn disk_cache(&self) -> Option<DiskStore> {
        self.stores.options().disk().filter(|disk| disk.budget() > 0)
    }

    /// What a server needs to run the same model in the same way. It leaves out the cache.
    pub fn server_arguments(&self) -> Vec<String> {
        let weights = FORMATS.iter().find(|format| Some(format.1) == self.weights);
        let kv = KV_FORMATS.iter().find(|format| format.1 == self.kv);
        [
            format!("--model={}", self.model()),
            format!("--device={}", self.device.device),
            format!("--draft={}", self.draft),
        ]
        .into_iter()
        .chain(self.device.threads.map(|threads| format!("--threads={threads}")))
        .chain(weights.map(|(name, ..)| format!("--weights={name}")))
        .chain(kv.map(|(name, ..)| format!("--kv={name}")))
        .chain(self.chat_template.iter().map(|source| format!("--chat-template={source}")))
        .collect()
    }

    pub fn load_model(&self) -> anyhow::Result<Model> {
        let checkpoint = self.open()?;
        let spinner = progress::spinner(format!("Loading {}", checkpoint.name()));
        let model = Model::new(Engine::load(&checkpoint, &self.options())?);
        drop(spinner);
        progress::status(&format!("{} on {}", model.name(), model.runs_on()));
        Ok(model)
    }

    fn draft(&self) -> Draft {
        match self.draft.as_str() {
            "auto" => Draft::Auto,
            "off" => Draft::Off,
            "suffix" => Draft::Suffix,
            "mtp" => Draft::Mtp,
            drafter => Draft::Model(drafter.to_owned()),
        }
    }

    fn loader(&self, model: &str) -> Loader {
        let mut loader = Model::loader(model).device(self.device.device).threads(self.device.threads());
        loader = loader.kv(self.kv).verify(self.verify).draft(self.draft());
        if let Some(weights) = self.weights {
            loader = loader.weights(weights);
        }
        if let Some(source) = self.chat_template.as_deref().filter(|_| model == self.model()) {
            loader = loader.chat_template(source);
        }
        if let Some(size) = self.cache_device {
            loader = loader.cache_device(size.as_u64() as usize);
        }
        let host_bytes = self.cache_host.map(|size| size.as_u64() as usize);
        loader.options.tiers = TierOptions { host_bytes, always_load: self.cache_always_load, ..self.stores.options() };
        loader
    }
}
