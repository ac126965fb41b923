//! Where a model's files come from: a folder, or the Hub.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::hub::{Patience, Snapshot};
use crate::json::Settings;
use crate::{DownloadProgress, Error, Result};

pub(crate) const CONFIG: &str = "config.json";
pub(crate) const SINGLE_WEIGHTS: &str = "model.safetensors";
pub(crate) const SHARD_INDEX: &str = "model.safetensors.index.json";

pub(crate) struct Source<'a> {
    model: &'a str,
    /// `None` if `model` is a folder.
    snapshot: Option<Snapshot>,
    /// Set when a request for an optional file has failed, so that a start waits for the Hub only once.
    is_hub_down: Cell<bool>,
}

impl<'a> Source<'a> {
    pub fn find(model: &'a str, progress: Option<Arc<dyn DownloadProgress>>) -> Result<Self> {
        let snapshot = if Path::new(model).is_dir() {
            None
        } else if hub_owner(model).is_some() && !Path::new(model).exists() {
            Some(open_snapshot(model, progress).map_err(|error| suspect_mistyped_path(model, error))?)
        } else {
            return Err(Error::NoFolder(model.to_owned()));
        };
        Ok(Self { model, snapshot, is_hub_down: Cell::new(false) })
    }

    /// The file, if it is on this machine already. A cached copy is not checked.
    pub fn local(&self, file: &str) -> Option<PathBuf> {
        match &self.snapshot {
            Some(snapshot) => snapshot.cached(file),
            None => Some(Path::new(self.model).join(file)).filter(|path| path.is_file()),
        }
    }

    pub fn required(&self, file: &str) -> Result<PathBuf> {
        self.fetch(file)?.ok_or_else(|| self.missing(file))
    }

    /// A file that a model may lack.
    ///
    /// Other tools fill the cache without recording what a model lacks, so the Hub is asked once. If it cannot be,
    /// a model whose weights are here still starts. Fetch such files before the weights, so that an interrupted
    /// download never looks like that.
    pub fn optional(&self, file: &str) -> Result<Option<PathBuf>> {
        let may_go_without = self.has_weights() && self.local(file).is_none();
        let Some(snapshot) = self.snapshot.as_ref().filter(|_| may_go_without) else { return self.fetch(file) };
        if self.is_hub_down.get() {
            return Ok(None);
        }
        snapshot.fetch(file, Patience::Brief).or_else(|error| {
            tracing::warn!("going on without {file}, which the model may not have: {error}");
            self.is_hub_down.set(true);
            Ok(None)
        })
    }

    /// An optional file that, unless it `is_likely` to exist, is worth no request once the weights are cached.
    pub fn optional_if(&self, is_likely: bool, file: &str) -> Result<Option<PathBuf>> {
        if !is_likely && self.has_weights() && self.local(file).is_none() { Ok(None) } else { self.optional(file) }
    }

    fn has_weights(&self) -> bool {
        self.local(SINGLE_WEIGHTS).or_else(|| self.local(SHARD_INDEX)).is_some()
    }

    /// The safetensors files.
    pub fn weights(&self) -> Result<Vec<PathBuf>> {
        if let Some(path) = self.optional_if(false, SINGLE_WEIGHTS)? {
            return Ok(vec![path]);
        }
        let index = Settings::read(&self.fetch(SHARD_INDEX)?.ok_or_else(|| self.missing(SINGLE_WEIGHTS))?)?;
        let shards: BTreeSet<&str> = index.require::<BTreeMap<&str, &str>>("weight_map")?.into_values().collect();
        if let Some(shard) = shards.iter().find(|&shard| Path::new(shard).file_name() != Some(shard.as_ref())) {
            return Err(index.damaged(format!("the shard {shard:?} is not a file in the model's own folder")));
        }
        shards.into_iter().map(|shard| self.required(shard)).collect()
    }

    fn fetch(&self, file: &str) -> Result<Option<PathBuf>> {
        self.snapshot.as_ref().map_or_else(|| Ok(self.local(file)), |snapshot| snapshot.fetch(file, Patience::Full))
    }

    fn missing(&self, file: &str) -> Error {
        Error::MissingFile { model: self.model.to_owned(), file: file.to_owned() }
    }
}

fn open_snapshot(model: &str, progress: Option<Arc<dyn DownloadProgress>>) -> Result<Snapshot> {
    let snapshot = Snapshot::new(model, progress);
    // A mirror's 404 may not say whether the file or the whole model is missing.
    if snapshot.fetch(CONFIG, Patience::Full)?.is_none() && !snapshot.has_commit() {
        snapshot.list(CONFIG, Patience::Full)?;
    }
    Ok(snapshot)
}

/// `models/lama` is more likely a mistyped path than a name on the Hub, if there is a folder `models`.
pub(crate) fn suspect_mistyped_path(model: &str, error: Error) -> Error {
    match error {
        Error::UnknownModel(_) | Error::Offline { .. } | Error::Download { .. }
            if hub_owner(model).is_some_and(|owner| Path::new(owner).is_dir()) =>
        {
            Error::NoFolder(model.to_owned())
        }
        error => error,
    }
}

/// The owner, if `model` has the form of a name on the Hub.
pub(crate) fn hub_owner(model: &str) -> Option<&str> {
    let is_name = |part: &str| {
        part.starts_with(|first| first != '.') && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    model.split_once('/').filter(|(owner, name)| is_name(owner) && is_name(name)).map(|(owner, _)| owner)
}
