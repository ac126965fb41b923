//! One model on the Hugging Face Hub, read through the cache that Python's tools share.

mod cache;
mod client;
mod download;
mod environment;
mod etag;
mod format;
mod progress;
mod retry;

use std::path::{Component, Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::{panic, thread};

use self::cache::Cache;
use self::client::{Client, RemoteFile};
use self::download::Download;
pub use self::progress::DownloadProgress;
use self::retry::Failure;
pub(crate) use self::retry::Patience;
use crate::{Error, Result};

/// The first request for a file's header. Each further one takes four times as much.
const FIRST_HEADER_BYTES: u64 = 64 << 10;

/// Whether a file's name, which comes from outside, leads nowhere but into the model's own folder.
pub(crate) fn stays_inside(file: &str) -> bool {
    Path::new(file).components().all(|part| matches!(part, Component::Normal(_)))
}

/// One revision of a model, so that a push in the middle of a download cannot mix two.
pub(crate) struct Snapshot {
    model: String,
    cache: Cache,
    progress: Option<Arc<dyn DownloadProgress>>,
    /// Made for the first request, since it needs the system's certificates and takes time to read them.
    client: OnceLock<Client>,
    /// The cached revision, or else the latest at the time of the first request.
    commit: OnceLock<String>,
    /// A cached file could not be compared with the server's, so the start does not wait for the others.
    has_check_failed: AtomicBool,
}

impl Snapshot {
    /// Makes no request, so the model may not exist.
    pub fn new(model: &str, progress: Option<Arc<dyn DownloadProgress>>) -> Self {
        let cache = Cache::new(model);
        let commit = cache.main_commit().map_or_else(OnceLock::new, OnceLock::from);
        Self {
            model: model.to_owned(),
            cache,
            progress,
            client: OnceLock::new(),
            commit,
            has_check_failed: false.into(),
        }
    }

    pub fn model(&self) -> &str {
        &self.model
    }

    /// Whether the cache or the Hub has named a commit, which proves that the model exists.
    pub fn has_commit(&self) -> bool {
        self.commit.get().is_some()
    }

    /// The file, if the cache holds it. Only [`fetch`](Self::fetch) checks its content.
    pub fn cached(&self, file: &str) -> Option<PathBuf> {
        Some(self.cache.path(self.commit.get()?, file)).filter(|path| path.is_file())
    }

    pub fn cached_files(&self) -> Vec<String> {
        self.commit.get().map_or_else(Vec::new, |commit| self.cache.files(commit))
    }

    /// Whether the model has the file. Nothing is downloaded.
    pub fn has(&self, file: &str, patience: Patience) -> Result<bool> {
        let is_listed = || self.recorded_listing().is_some_and(|files| files.iter().any(|listed| listed == file));
        if self.cached(file).is_some() || is_listed() {
            return Ok(true);
        }
        Ok(!self.is_known_missing(file) && self.request(file, |client| self.look_up(client, file, patience))?.is_some())
    }

    /// The file, or `None` if the model has none. The network is used only if the cache knows neither, or if its
    /// copy does not match its ETag.
    pub fn fetch(&self, file: &str, patience: Patience) -> Result<Option<PathBuf>> {
        match self.cached(file) {
            Some(path) if !self.cache.is_suspect(&path) => Ok(Some(path)),
            Some(path) if format::is_as_named(&path) => {
                self.check_with_server(file, &path);
                Ok(Some(path))
            }
            Some(path) if environment::is_offline() => Err(Error::CorruptOffline(path)),
            None if self.is_known_missing(file) => Ok(None),
            _ => self.download(file, patience),
        }
    }

    /// Only the server can say whether a well-formed file was changed, or has an ETag of an unknown kind. Without its
    /// answer the file stays in use.
    fn check_with_server(&self, file: &str, path: &Path) {
        if self.has_check_failed.load(Ordering::Relaxed) || self.download(file, Patience::Brief).is_err() {
            self.has_check_failed.store(true, Ordering::Relaxed);
            tracing::warn!("using {}, which does not match its ETag and could not be downloaded again", path.display());
        }
    }

    fn download(&self, file: &str, patience: Patience) -> Result<Option<PathBuf>> {
        self.request(file, |client| {
            let Some(remote) = &self.look_up(client, file, patience)? else { return Ok(None) };
            let commit = self.commit.get().expect("a file's metadata names its commit");
            let progress = self.progress.as_deref();
            Download { client, cache: &self.cache, name: file, remote, patience, progress }.run(commit)?;
            Ok(Some(self.cache.path(commit, file)))
        })
    }

    /// Reads a file's header without downloading the rest. `parse` is given ever more of the file's start, and the
    /// file's size if that is known, until it returns a value.
    pub fn read_header<T>(&self, file: &str, parse: impl Fn(&[u8], Option<u64>) -> Result<Option<T>>) -> Result<T> {
        let remote = self.request(file, |client| self.look_up(client, file, Patience::Full))?;
        let remote = remote.ok_or_else(|| Error::MissingFile { model: self.model.clone(), file: file.to_owned() })?;
        let (mut start, mut wanted) = (Vec::new(), FIRST_HEADER_BYTES);
        loop {
            self.request(file, |client| {
                client.download(&remote, start.len() as u64..wanted, Patience::Full, &mut |bytes| {
                    start.extend_from_slice(bytes);
                    Ok(())
                })
            })?;
            let received = start.len() as u64;
            let size = if received < wanted { Some(received) } else { remote.size };
            if let Some(header) = parse(&start, size)? {
                return Ok(header);
            }
            wanted *= 4;
        }
    }

    /// All the model's files, listed in order to find the `wanted` one.
    pub fn list(&self, wanted: &str, patience: Patience) -> Result<Vec<String>> {
        // Offline, a list would only offer files that cannot be had.
        let mut files = match self.recorded_listing().filter(|_| !environment::is_offline()) {
            Some(files) => files,
            None => self.request(wanted, |client| client.list(self.revision(), patience))?,
        };
        files.retain(|file| stays_inside(file));
        Ok(files)
    }

    /// Keeps the result of [`list`](Self::list) for later starts. A cache that is read-only costs only that request.
    pub fn record_listing(&self, files: &[String]) {
        if let Some(commit) = self.commit.get()
            && self.cache.listing(commit).is_none()
            && let Err(error) = self.cache.record_listing(commit, files)
        {
            tracing::debug!("could not record the files of {}: {error}", self.model);
        }
    }

    fn recorded_listing(&self) -> Option<Vec<String>> {
        self.cache.listing(self.commit.get()?)
    }

    fn revision(&self) -> &str {
        self.commit.get().map_or("main", String::as_str)
    }

    fn is_known_missing(&self, file: &str) -> bool {
        self.commit.get().is_some_and(|commit| self.cache.is_known_missing(commit, file))
    }

    /// Asks the Hub about a file. The first answer fixes the commit, and a file that is missing is recorded.
    fn look_up(&self, client: &Client, file: &str, patience: Patience) -> Result<Option<RemoteFile>, Failure> {
        let metadata = client.metadata(self.revision(), file, patience)?;
        let mut names = metadata.commit.iter().chain(metadata.file.as_ref().map(|remote| &remote.etag));
        if let Some(name) = names.find(|name| !cache::is_plain_name(name)) {
            return Err(Failure::Permanent(format!("the server gave {name:.80?} as a commit or an ETag")));
        }
        if let Some(commit) = metadata.commit
            && *self.commit.get_or_init(|| commit.clone()) != commit
        {
            return Err(Failure::revision_gone());
        }
        if let (None, Some(commit)) = (&metadata.file, self.commit.get())
            && let Err(error) = self.cache.record_missing(commit, file)
        {
            tracing::debug!("could not record that {} has no {file}: {error}", self.model);
        }
        Ok(metadata.file)
    }

    /// Uses the network on behalf of `file`, which errors name.
    fn request<T: Send>(&self, file: &str, send: impl FnOnce(&Client) -> Result<T, Failure> + Send) -> Result<T> {
        let (model, file) = (self.model.clone(), file.to_owned());
        if environment::is_offline() {
            return Err(Error::Offline { model, file });
        }
        let connect_and_send = || match self.client.get() {
            Some(client) => send(client),
            None => Client::new(&self.model).and_then(|client| send(self.client.get_or_init(|| client))),
        };
        // The blocking client panics on a thread of an async runtime, and the caller's may be one.
        let outcome = thread::scope(|scope| scope.spawn(connect_and_send).join());
        outcome.unwrap_or_else(|cause| panic::resume_unwind(cause)).map_err(|failure| match failure {
            Failure::UnknownModel => Error::UnknownModel(model),
            Failure::Gated => Error::Gated(model),
            Failure::Transient { cause, .. } | Failure::Permanent(cause) => Error::Download { model, file, cause },
        })
    }
}
