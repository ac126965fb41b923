//! Uses of the disk tier's entries that are not yet in their files' modification times.
//!
//! A hit on the device should cost no work on the disk, so uses are collected here and written in batches. One list
//! serves the whole process, since a model's store and its drafter's share a folder and evict each other's entries.

use std::collections::BTreeMap;
use std::fs::{File, Metadata};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::SystemTime;

use crate::lock;

/// Bounds the list at about 10 MB. It is the pages and index entries of two million tokens.
const MAX_UNWRITTEN: usize = 1 << 16;

static UNWRITTEN: Mutex<BTreeMap<PathBuf, SystemTime>> = Mutex::new(BTreeMap::new());
/// Held during a batch, so that an eviction does not go by times that another thread is still writing.
static WRITING: Mutex<()> = Mutex::new(());

pub(super) fn record(entry: PathBuf, used: SystemTime) {
    let mut unwritten = lock(&UNWRITTEN);
    unwritten.entry(entry).and_modify(|latest| *latest = used.max(*latest)).or_insert(used);
    let is_full = unwritten.len() >= MAX_UNWRITTEN;
    drop(unwritten);
    if is_full {
        write_under(Path::new(""));
    }
}

/// Writes the uses of the entries under `folder`.
pub(super) fn write_under(folder: &Path) {
    let _writing = lock(&WRITING);
    let uses: Vec<_> = lock(&UNWRITTEN).extract_if(.., |entry, _| entry.starts_with(folder)).collect();
    for (entry, used) in uses {
        // An entry that cannot be renewed is only evicted sooner.
        let _ = File::open(entry).and_then(|file| file.set_modified(later_use(&file.metadata()?, used)));
    }
}

/// A request that started earlier must not age an entry that a later one uses.
pub(super) fn later_use(entry: &Metadata, last_used: SystemTime) -> SystemTime {
    entry.modified().map_or(last_used, |recorded| recorded.max(last_used))
}
