//! One model on the Hugging Face Hub, read through the cache that Python's tools share.

use std::cell::OnceCell;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{env, fs};

use hf_hub::progress::{DownloadEvent, Progress, ProgressEvent, ProgressHandler};
use hf_hub::repository::RepoTreeEntry;
use hf_hub::{HFClientBuilder, HFClientSync, HFError, HFRepositorySync, RepoTypeModel};

use crate::source::stays_inside;
use crate::{Error, Result};

const MAX_LISTED_FILES: usize = 10_000;

type Repository = HFRepositorySync<RepoTypeModel>;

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
        let snapshot = Self::unchecked(model, progress);
        // A 404 does not say whether the file or the whole model is missing, but only the former leaves a folder.
        if snapshot.fetch("config.json")?.is_none() && !snapshot.folder.exists() {
            return Err(Error::UnknownModel(snapshot.model));
        }
        Ok(snapshot)
    }

    /// The same, without finding out whether there is such a model.
    pub fn unchecked(model: &str, progress: Option<Arc<dyn DownloadProgress>>) -> Self {
        Self {
            model: model.to_owned(),
            folder: hf_hub::resolve_cache_dir().join(format!("models--{}", model.replace('/', "--"))),
            progress: progress.map(|listener| Progress::new(Relay(listener))),
            client: OnceCell::new(),
            commit: OnceCell::new(),
        }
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
        self.request(file, |repository, revision| {
            match repository
                .download_file()
                .filename(file)
                .revision(revision)
                .maybe_progress(self.progress.clone())
                .send()
            {
                Err(HFError::EntryNotFound { .. }) => Ok(None),
                downloaded => downloaded.map(Some),
            }
        })
    }

    /// The files that the cache holds, in the model's folder or one below it.
    pub fn cached_files(&self) -> Vec<String> {
        let Some(root) = self.commit().map(|commit| self.folder.join("snapshots").join(commit)) else {
            return Vec::new();
        };
        let within = |folder: &Path| fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
        let paths = within(&root).flat_map(|path| within(&path).chain([path])).filter(|path| path.is_file());
        paths.filter_map(|path| Some(path.strip_prefix(&root).ok()?.to_str()?.to_owned())).collect()
    }

    /// Asks the Hub for the model's files, in order to find the `wanted` one.
    pub fn list(&self, wanted: &str) -> Result<Vec<String>> {
        let entries = self.request(wanted, |repository, revision| {
            repository.list_tree().revision(revision).recursive(true).limit(MAX_LISTED_FILES).send()
        })?;
        let files = entries.into_iter().filter_map(|entry| match entry {
            RepoTreeEntry::File { path, .. } if stays_inside(&path) => Some(path),
            _ => None,
        });
        Ok(files.collect())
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

    /// Makes a request about `file`, which is given the repository and the revision.
    fn request<T>(&self, file: &str, send: impl FnOnce(&Repository, &str) -> Result<T, HFError>) -> Result<T> {
        let model = self.model.clone();
        if is_offline() {
            return Err(Error::Offline { model, file: file.to_owned() });
        }
        let (owner, name) = hf_hub::split_id(&self.model);
        let client = self.client.get().cloned().map_or_else(|| HFClientBuilder::new().build_sync(), Ok);
        let repository = client.map(|client| self.client.get_or_init(|| client).model(owner, name));
        repository.and_then(|repository| send(&repository, self.commit().unwrap_or("main"))).map_err(
            |error| match error {
                HFError::RepoNotFound { .. } => Error::UnknownModel(model),
                // The Hub answers alike for a private model and for one that does not exist.
                HFError::AuthRequired { context } | HFError::Forbidden { context } | HFError::Http { context }
                    if matches!(context.status.as_u16(), 401 | 403 | 404) =>
                {
                    match context.error_code.as_deref() {
                        Some("GatedRepo") => Error::Gated(model),
                        _ => Error::UnknownModel(model),
                    }
                }
                cause => download_error(&model, file, &cause),
            },
        )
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
