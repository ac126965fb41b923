//! Reads the files and folders that a user names.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{self, Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::{fmt, io};

use bytesize::ByteSize;
use ignore::WalkBuilder;
use rayon::prelude::*;

use crate::{Extracted, Extractor, Unreadable, printable};

const MAX_ENTRIES: usize = 100_000;
const MAX_TOTAL_TEXT: ByteSize = ByteSize::gib(1);
/// Each may have a worker with all of its memory.
const MAX_THREADS: usize = 8;

#[derive(Debug, Default)]
pub struct Contents {
    /// In the order of the paths, and within a folder by name.
    pub files: Vec<Extracted>,
    pub skipped: Vec<Skipped>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Skipped {
    pub path: PathBuf,
    pub cause: Unreadable,
}

#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    /// A path that was named itself.
    #[error("{0}")]
    Unreadable(Skipped),
    #[error("{} has more than {MAX_ENTRIES} files and folders; name a part of it", .0.display())]
    TooManyEntries(PathBuf),
    #[error("the files have more than {MAX_TOTAL_TEXT} of text; name fewer")]
    TooMuchText,
}

impl fmt::Display for Skipped {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let path = printable(&self.path.to_string_lossy());
        match &self.cause {
            Unreadable::Io(error) => write!(formatter, "cannot read {path}: {error}"),
            cause => write!(formatter, "{path} {cause}"),
        }
    }
}

struct Found {
    path: PathBuf,
    name: String,
    is_named_itself: bool,
}

/// A file in a folder that gives no text is skipped, and one that is named itself is an error. `progress` hears of the
/// files that are done, and of all.
pub fn read_paths(
    paths: &[PathBuf],
    extractor: &Extractor,
    progress: &(dyn Fn(usize, usize) + Sync),
) -> Result<Contents, ReadError> {
    let mut contents = Contents::default();
    let found = find(paths, &mut contents.skipped)?;
    let (done, text_bytes) = (AtomicUsize::new(0), AtomicU64::new(0));
    let read = |found_file: &Found| {
        let extracted = File::open(&found_file.path).map_err(Unreadable::from);
        let extracted = extracted.and_then(|file| extractor.extract(&found_file.name, file));
        let bytes = extracted.as_ref().map_or(0, |extracted| extracted.file.text().len() as u64);
        if text_bytes.fetch_add(bytes, Relaxed) + bytes > MAX_TOTAL_TEXT.as_u64() {
            return Err(ReadError::TooMuchText);
        }
        progress(done.fetch_add(1, Relaxed) + 1, found.len());
        match extracted.map_err(|cause| Skipped { path: found_file.path.clone(), cause }) {
            Err(skipped) if found_file.is_named_itself => Err(ReadError::Unreadable(skipped)),
            outcome => Ok(outcome),
        }
    };
    let threads = std::thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS).min(found.len().max(1));
    let outcomes: Result<Vec<_>, _> = match rayon::ThreadPoolBuilder::new().num_threads(threads).build() {
        Ok(pool) => pool.install(|| found.par_iter().with_max_len(1).map(read).collect()),
        Err(_) => found.iter().map(read).collect(),
    };
    for (outcome, found) in outcomes?.into_iter().zip(&found) {
        match outcome {
            Ok(mut extracted) => {
                extracted.file.path = found.path.to_string_lossy().into_owned();
                contents.files.push(extracted);
            }
            Err(skipped) => contents.skipped.push(skipped),
        }
    }
    contents.skipped.sort_by(|a, b| a.path.cmp(&b.path));
    Ok(contents)
}

/// Each file once, under a name that no other has.
fn find(paths: &[PathBuf], skipped: &mut Vec<Skipped>) -> Result<Vec<Found>, ReadError> {
    let mut found = Vec::new();
    for path in paths {
        let unreadable = |error: io::Error| ReadError::Unreadable(Skipped { path: path.clone(), cause: error.into() });
        if fs::metadata(path).map_err(unreadable)?.is_dir() {
            fs::read_dir(path).map_err(unreadable)?;
            walk(path, &mut found, skipped)?;
        } else {
            let name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
            found.push(Found { path: path.clone(), name, is_named_itself: true });
        }
    }
    let named: HashSet<_> = paths.iter().collect();
    skipped.retain(|skipped| !named.contains(&skipped.path));
    let mut found = without_repeats(found);
    while lengthen_shared_names(&mut found) {}
    Ok(found)
}

fn without_repeats(found: Vec<Found>) -> Vec<Found> {
    let (mut kept, mut places) = (Vec::<Found>::new(), HashMap::new());
    for found in found {
        let inode = fs::metadata(&found.path).ok().map(|file| (file.dev(), file.ino()));
        let place = inode.map_or(kept.len(), |inode| *places.entry(inode).or_insert(kept.len()));
        match kept.get_mut(place) {
            Some(first) => first.is_named_itself |= found.is_named_itself,
            None => kept.push(found),
        }
    }
    kept
}

/// Puts one more folder before each name that several files have, and returns whether it changed any. Names go into
/// prompts and context files, so they tell no more of the machine than they must.
fn lengthen_shared_names(found: &mut [Found]) -> bool {
    let mut uses = HashMap::<String, usize>::new();
    found.iter().for_each(|found| *uses.entry(found.name.clone()).or_default() += 1);
    let mut has_changed = false;
    for Found { path, name, .. } in found.iter_mut().filter(|found| uses[&found.name] > 1) {
        let folder = path::absolute(&*path).ok().and_then(|path| path.parent()?.canonicalize().ok());
        let depth = Path::new(name).components().count() - 1;
        if let Some(above) = folder.as_deref().and_then(|folder| folder.ancestors().nth(depth)?.file_name()) {
            (*name, has_changed) = (format!("{}/{name}", above.to_string_lossy()), true);
        }
    }
    has_changed
}

/// Links are not followed: one could loop, or lead to a private file outside the folder.
fn walk(folder: &Path, found: &mut Vec<Found>, skipped: &mut Vec<Skipped>) -> Result<(), ReadError> {
    let mut skip = |path: PathBuf, cause| skipped.push(Skipped { path, cause });
    let mut walker = WalkBuilder::new(folder);
    let is_in_project = is_in_project(folder);
    walker.parents(is_in_project).require_git(is_in_project).git_global(false).sort_by_file_name(Ord::cmp);
    // The walker's own filter would let an ignore file bring hidden files back, as `!.env` does.
    walker.filter_entry(|entry| !is_hidden(entry.path()));
    let (mut visited, mut folders) = (HashSet::new(), Vec::new());
    // A folder that cannot be listed is reported below.
    for entry in walker.build().flatten() {
        let path = entry.path().to_owned();
        visited.insert(path.clone());
        if visited.len() > MAX_ENTRIES {
            return Err(ReadError::TooManyEntries(folder.to_owned()));
        }
        match entry.file_type() {
            _ if entry.depth() == 0 => folders.push(path),
            Some(kind) if kind.is_dir() => folders.push(path),
            Some(kind) if kind.is_file() => {
                let name = path.strip_prefix(folder).unwrap_or(&path).to_string_lossy().into_owned();
                found.push(Found { path, name, is_named_itself: false });
            }
            Some(kind) if kind.is_symlink() => skip(path, Unreadable::Link),
            _ => skip(path, Unreadable::Special),
        }
    }
    // The walker does not tell what it leaves out.
    for folder in folders {
        match fs::read_dir(&folder) {
            Ok(entries) => {
                for path in entries.flatten().map(|entry| entry.path()).filter(|path| !visited.contains(path)) {
                    let cause = if is_hidden(&path) { Unreadable::Hidden } else { Unreadable::Ignored };
                    skip(path, cause);
                }
            }
            Err(error) => skip(folder, error.into()),
        }
    }
    Ok(())
}

/// Only then do the ignore files above it apply. A home folder is often a repository that ignores everything.
fn is_in_project(folder: &Path) -> bool {
    let (folder, home) = (folder.canonicalize().unwrap_or_default(), std::env::home_dir());
    folder.ancestors().take_while(|&above| Some(above) != home.as_deref()).any(|above| above.join(".git").exists())
}

/// Office keeps a hidden lock file, whose name starts with `~$`, beside each open document.
fn is_hidden(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().as_encoded_bytes();
    name.starts_with(b".") || name.starts_with(b"~$")
}
