//! A context's *key file*, which lists the hashes that find what ordinary prompts have cached of its text.
//!
//! It is written when the context is stored if its own file cannot give those hashes, and otherwise when it is
//! deleted. A key file without a context is a *tombstone*: it has every process that opens the folder erase the pages.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use rekindle_engine::TextKeys;

use super::listing::file_names;
use super::{ContextId, ContextStore, INCOMING_PREFIX, Removed, if_present};

/// A folder of its own, so that tombstones come and go without changing the listing of contexts.
const FOLDER: &str = ".keys";

impl ContextStore {
    /// Makes the next process that opens the folder erase this context's pages.
    pub fn write_tombstone(&self, Removed { id, keys, .. }: &Removed) {
        // A full disk must not keep anyone from deleting.
        let _ = match File::open(self.key_file(*id)) {
            Ok(file) => file.set_modified(SystemTime::now()),
            Err(_) => self.write_keys(*id, keys).map(drop),
        };
    }

    /// `None` if there is none, or the clock has been set back.
    pub fn tombstone_age(&self, id: ContextId) -> Option<Duration> {
        fs::metadata(self.key_file(id)).ok()?.modified().ok()?.elapsed().ok()
    }

    pub fn remove_tombstone(&self, id: ContextId) {
        // One that stays only has the pages erased again.
        let _ = fs::remove_file(self.key_file(id));
        // A context that was never kept, or whose deletion was cut short, may have left it.
        self.remove_name(id);
    }

    /// The ids that have a key file, but no context, not even one that is unreadable or still arriving.
    pub(super) fn tombstones(&self) -> io::Result<Vec<ContextId>> {
        let mut ids = file_names(&self.folder.join(FOLDER))?;
        if !ids.is_empty() {
            let _folder_lock = self.lock_folder()?;
            for name in file_names(&self.folder)? {
                ids.remove(name.trim_start_matches(INCOMING_PREFIX).split('.').next().unwrap_or_default());
            }
        }
        Ok(ids.iter().filter_map(|id| id.parse().ok()).collect())
    }

    pub(super) fn write_keys(&self, id: ContextId, keys: &[TextKeys]) -> io::Result<File> {
        DirBuilder::new().recursive(true).mode(0o700).create(self.folder.join(FOLDER))?;
        let mut file = File::create(self.key_file(id))?;
        file.write_all(&TextKeys::encode(keys))?;
        Ok(file)
    }

    pub(super) fn read_keys(&self, id: ContextId) -> io::Result<Option<Vec<TextKeys>>> {
        Ok(if_present(fs::read(self.key_file(id)))?.map(|bytes| TextKeys::decode(&bytes)))
    }

    fn key_file(&self, id: ContextId) -> PathBuf {
        self.folder.join(FOLDER).join(id.to_string())
    }
}
