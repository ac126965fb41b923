//! One model on the Hugging Face Hub, read through the cache that Python's tools share.

use std::cell::OnceCell;
use std::path::PathBuf;
use std::sync::Arc;
use std::{env, fs};

use hf_hub::progress::{DownloadEvent, Progress, ProgressEvent, ProgressHandler};
use hf_hub::{HFClientBuilder, HFClientSync, HFError};

use crate::{Error, Result};

/// Hears of each file as it is downloaded, and nothing of files that are cached.
pub trait DownloadProgress: Send + Sync {
    /// `done` of the file's `total` bytes have arrived.
    fn update(&self, file: &str, done: u64, total: u64);
}

/// One revision of a model, so that a push in the middle of a download cannot mix two.
pub(crate) struct Snapshot {
    model: String,
    /// The model's folder in the cache.
    folder: PathBuf,
    progress: Option<Progress>,
    /// Made for the first download, since it needs the system's certificates and takes time to read them.
    client: OnceCell<HFClientSync>,
    commit: OnceCell<String>,
}

impl Snapshot {
    /// The cached revision of `model`, or else its latest.
    pub fn open(model: &str, progress: Option<Arc<dyn DownloadProgress>>) -> Result<Self> {
        let snapshot = Self {
            model: model.to_owned(),
            folder: hf_hub::resolve_cache_dir().join(format!("models--{}", model.replace('/', "--"))),
            progress: progress.map(|listener| Progress::new(Relay(listener))),
            client: OnceCell::new(),
            commit: OnceCell::new(),
        };
        // A 404 does not say whether the file or the whole model is missing, but only the former leaves a folder.
        if snapshot.fetch("config.json")?.is_none() && !snapshot.folder.exists() {
            return Err(Error::UnknownModel(snapshot.model));
        }
        Ok(snapshot)
    }

    /// The file, if the cache holds it whole.
    pub fn cached(&self, file: &str) -> Option<PathBuf> {
        self.cache_entry("snapshots", file)
    }

    /// The file, or `None` if the model has none. The network is used only if the cache knows neither.
    pub fn fetch(&self, file: &str) -> Result<Option<PathBuf>> {
        let cached = self.cached(file);
        if cached.is_some() || self.cache_entry(".no_exist", file).is_some() {
            return Ok(cached);
        }
        let model = self.model.clone();
        if is_offline() {
            return Err(Error::Offline { model, file: file.to_owned() });
        }
        match self.download(file) {
            Ok(path) => Ok(Some(path)),
            Err(HFError::EntryNotFound { .. }) => Ok(None),
            // The Hub answers alike for a private model and for one that does not exist.
            Err(HFError::AuthRequired { context } | HFError::Forbidden { context }) => {
                Err(match context.error_code.as_deref() {
                    Some("GatedRepo") => Error::Gated(model),
                    _ => Error::UnknownModel(model),
                })
            }
            Err(cause) => Err(download_error(&model, file, &cause)),
        }
    }

    /// What `main` stood for when the cache first knew it.
    fn commit(&self) -> Option<&str> {
        if self.commit.get().is_none() {
            let commit = fs::read_to_string(self.folder.join("refs/main")).ok()?;
            self.commit.get_or_init(|| commit.trim().to_owned());
        }
        self.commit.get().map(String::as_str)
    }

    fn cache_entry(&self, kind: &str, file: &str) -> Option<PathBuf> {
        Some(self.folder.join(kind).join(self.commit()?).join(file)).filter(|path| path.is_file())
    }

    fn download(&self, file: &str) -> Result<PathBuf, HFError> {
        let client = self.client.get().cloned().map_or_else(|| HFClientBuilder::new().build_sync(), Ok)?;
        let (owner, name) = hf_hub::split_id(&self.model);
        let repository = self.client.get_or_init(|| client).model(owner, name);
        let request = repository.download_file().filename(file).revision(self.commit().unwrap_or("main"));
        request.maybe_progress(self.progress.clone()).send()
    }
}

/// The client finds the token and the endpoint itself, but does not know this setting.
fn is_offline() -> bool {
    let setting = env::var("HF_HUB_OFFLINE").unwrap_or_default().to_ascii_lowercase();
    matches!(&*setting, "1" | "true" | "yes" | "on")
}

/// The innermost cause says what happened, such as "Connection refused".
fn download_error(model: &str, file: &str, error: &HFError) -> Error {
    let mut cause: &dyn std::error::Error = error;
    while let Some(inner) = cause.source() {
        cause = inner;
    }
    Error::Download { model: model.to_owned(), file: file.to_owned(), cause: cause.to_string().replace('\n', " ") }
}

struct Relay(Arc<dyn DownloadProgress>);

impl ProgressHandler for Relay {
    fn on_progress(&self, event: &ProgressEvent) {
        if let ProgressEvent::Download(DownloadEvent::Progress { files }) = event {
            files.iter().for_each(|file| self.0.update(&file.filename, file.bytes_completed, file.total_bytes));
        }
    }
}
