//! Where a model's files come from: a folder, or the Hub.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use crate::hub::Snapshot;
use crate::json::Settings;
use crate::{DownloadProgress, Error, Result, gguf};

const SINGLE_WEIGHTS: &str = "model.safetensors";
const SHARD_INDEX: &str = "model.safetensors.index.json";

pub(crate) struct Source<'a> {
    model: &'a str,
    /// `None` if `model` is a folder.
    snapshot: Option<Snapshot>,
}

impl<'a> Source<'a> {
    pub fn find(model: &'a str, progress: Option<Arc<dyn DownloadProgress>>) -> Result<Self> {
        if Path::new(model).is_dir() {
            return Ok(Self { model, snapshot: None });
        }
        let Some(owner) = hub_owner(model).filter(|_| !Path::new(model).exists()) else {
            return Err(Error::NoFolder(model.to_owned()));
        };
        match Snapshot::open(model, progress) {
            Ok(snapshot) => Ok(Self { model, snapshot: Some(snapshot) }),
            // `models/lama` is more likely a mistyped path than a name, if there is a folder `models`.
            Err(Error::UnknownModel(_) | Error::Offline { .. } | Error::Download { .. })
                if Path::new(owner).is_dir() =>
            {
                Err(Error::NoFolder(model.to_owned()))
            }
            Err(error) => Err(error),
        }
    }

    /// The file, if it is on this machine already.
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
        match self.fetch(file) {
            Err(error) if self.has_weights() => {
                tracing::warn!("going on without {file}, which the model may not have: {error}");
                Ok(None)
            }
            found => found,
        }
    }

    pub fn has_weights(&self) -> bool {
        self.local(SINGLE_WEIGHTS).or_else(|| self.local(SHARD_INDEX)).is_some()
    }

    /// The safetensors files.
    pub fn weights(&self) -> Result<Vec<PathBuf>> {
        let single = if self.has_weights() { self.local(SINGLE_WEIGHTS) } else { self.fetch(SINGLE_WEIGHTS)? };
        if let Some(path) = single {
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
        self.snapshot.as_ref().map_or_else(|| Ok(self.local(file)), |snapshot| snapshot.fetch(file))
    }

    fn missing(&self, file: &str) -> Error {
        Error::MissingFile { model: self.model.to_owned(), file: file.to_owned() }
    }
}

/// The GGUF file that `model` names by its path or as `owner/name:TAG`, or `None` if it names something else.
pub(crate) fn find_gguf(model: &str, progress: Option<Arc<dyn DownloadProgress>>) -> Result<Option<PathBuf>> {
    let path = Path::new(model);
    if path.exists() {
        return Ok(gguf::is_gguf(path).then(|| path.to_owned()));
    }
    let Some((name, tag)) = model.split_once(':').filter(|(name, _)| hub_owner(name).is_some()) else {
        return if model.ends_with(".gguf") { Err(Error::NoFolder(model.to_owned())) } else { Ok(None) };
    };
    let snapshot = Snapshot::unchecked(name, progress);
    let cached = snapshot.cached_files();
    let listed;
    let file = match gguf::choose(&cached, tag) {
        Ok(file) => file,
        Err(_) => {
            listed = snapshot.list(&format!("the {tag} file"))?;
            let unfound = |way_out| Error::NoGguf { model: name.to_owned(), tag: tag.to_owned(), way_out };
            gguf::choose(&listed, tag).map_err(unfound)?
        }
    };
    let mut path = None;
    for file in gguf::parts(file).map_or(vec![file.to_owned()], Vec::from_iter) {
        path = Some(snapshot.fetch(&file)?.ok_or(Error::MissingFile { model: name.to_owned(), file })?);
    }
    Ok(path)
}

/// Whether a file's name, which comes from outside, leads nowhere but into the model's own folder.
pub(crate) fn stays_inside(file: &str) -> bool {
    Path::new(file).components().all(|part| matches!(part, Component::Normal(_)))
}

/// The owner, if `model` has the form of a name on the Hub.
fn hub_owner(model: &str) -> Option<&str> {
    let is_name = |part: &str| {
        part.starts_with(|first| first != '.') && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    model.split_once('/').filter(|(owner, name)| is_name(owner) && is_name(name)).map(|(owner, _)| owner)
}
