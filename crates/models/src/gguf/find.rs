//! Finds the GGUF file that a model's name stands for, and downloads it if it is on the Hub.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::file::{check_headers, is_gguf};
use super::header::Header;
use super::locate::{choose, parts};
use crate::hub::{Patience, Snapshot};
use crate::source::{CONFIG, SHARD_INDEX, SINGLE_WEIGHTS, hub_owner, suspect_mistyped_path};
use crate::{DownloadProgress, Error, Result};

/// The GGUF file that `model` names: by its path, as `owner/name:TAG`, or as a repository with GGUF files and no
/// safetensors checkpoint. `None` if it names something else.
pub(crate) fn find(model: &str, progress: Option<Arc<dyn DownloadProgress>>) -> Result<Option<PathBuf>> {
    let path = Path::new(model);
    if path.exists() {
        return Ok(is_gguf(path).then(|| path.to_owned()));
    }
    match model.split_once(':') {
        Some((name, tag)) if hub_owner(name).is_some() => find_tagged(&Snapshot::new(name, progress), tag).map(Some),
        _ if model.ends_with(".gguf") => Err(Error::NoFolder(model.to_owned())),
        _ if hub_owner(model).is_some() => {
            find_default(&Snapshot::new(model, progress)).map_err(|error| suspect_mistyped_path(model, error))
        }
        _ => Ok(None),
    }
}

/// Where a model already lies on this machine: its own path, or its folder or GGUF file in the Hugging Face cache.
/// Neither this nor opening the result makes a request.
pub fn local_path(model: &str) -> Option<PathBuf> {
    if Path::new(model).exists() {
        return Some(model.into());
    }
    let (name, tag) = model.split_once(':').unwrap_or((model, ""));
    hub_owner(name)?;
    let snapshot = Snapshot::new(name, None);
    let cached = snapshot.cached_files();
    if tag.is_empty() && cached.iter().any(|file| file.ends_with(".safetensors")) {
        return Some(snapshot.cached(CONFIG)?.parent()?.to_owned());
    }
    snapshot.cached(choose(&cached, tag).ok()?)
}

fn find_tagged(snapshot: &Snapshot, tag: &str) -> Result<PathBuf> {
    if let Ok(file) = choose(&snapshot.cached_files(), tag) {
        return fetch(snapshot, file);
    }
    let listed = snapshot.list(&format!("the {tag} file"), Patience::Full)?;
    let no_match = |way_out| Error::NoGguf { model: snapshot.model().to_owned(), tag: tag.to_owned(), way_out };
    fetch(snapshot, choose(&listed, tag).map_err(no_match)?)
}

/// Chooses among all the repository's files, so that the tags downloaded earlier do not change what the name means.
fn find_default(snapshot: &Snapshot) -> Result<Option<PathBuf>> {
    let cached = snapshot.cached_files();
    if cached.iter().any(|file| file.ends_with(".safetensors")) {
        return Ok(None);
    }
    let cached_choice = choose(&cached, "").ok();
    let patience = if cached_choice.is_some() { Patience::Brief } else { Patience::Full };
    let listed = match (list_unless_safetensors(snapshot, patience), cached_choice) {
        (Ok(Some(listed)), _) => listed,
        (Ok(None), _) => return Ok(None),
        (Err(error), Some(file)) => {
            tracing::info!("using the cached {file}: {error}");
            return fetch(snapshot, file).map(Some);
        }
        (Err(error), None) => return Err(error),
    };
    let Ok(file) = choose(&listed, "") else { return Ok(None) };
    let path = fetch(snapshot, file)?;
    snapshot.record_listing(&listed);
    Ok(Some(path))
}

/// A `config.json` alone decides nothing, since many GGUF repositories have one.
fn list_unless_safetensors(snapshot: &Snapshot, patience: Patience) -> Result<Option<Vec<String>>> {
    let has = |file| snapshot.has(file, patience);
    if has(CONFIG)? && (has(SINGLE_WEIGHTS)? || has(SHARD_INDEX)?) {
        return Ok(None);
    }
    snapshot.list("the list of files", patience).map(Some)
}

/// Fetches a file, or all its parts. A model that cannot run is refused from the headers, before the download.
fn fetch(snapshot: &Snapshot, file: &str) -> Result<PathBuf> {
    let files = parts(file).map_or(vec![file.to_owned()], Vec::from_iter);
    if files.iter().any(|file| snapshot.cached(file).is_none()) {
        let remote_header = |file: &String| {
            let name = Path::new(snapshot.model()).join(file);
            snapshot.read_header(file, |start, size| Header::read_start(&name, start, size))
        };
        check_headers(files.iter().map(remote_header))?;
    }
    let mut path = PathBuf::new();
    for file in files {
        let fetched = snapshot.fetch(&file, Patience::Full)?;
        path = fetched.ok_or_else(|| Error::MissingFile { model: snapshot.model().to_owned(), file })?;
    }
    Ok(path)
}
