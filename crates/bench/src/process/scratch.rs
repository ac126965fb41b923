//! A temporary folder that does not outlive the run.

use std::path::{Path, PathBuf};
use std::{fs, io};

use anyhow::{Context, Result};
use tempfile::TempDir;

use super::interrupt::leftovers;

/// Is removed when dropped.
pub(crate) struct ScratchFolder(PathBuf);

impl ScratchFolder {
    pub fn new(prefix: &str, parent: &Path) -> io::Result<Self> {
        let mut leftovers = leftovers();
        let path = TempDir::with_prefix_in(prefix, parent)?.keep();
        leftovers.folders.push(path.clone());
        Ok(Self(path))
    }

    /// A folder inside the user's own cache folder, and so on the disk that their cache would use.
    pub fn beside_cache(cache: &Path) -> Result<Self> {
        let made = fs::create_dir_all(cache).and_then(|()| Self::new("bench-", cache));
        made.with_context(|| format!("cannot make a folder in {}; give another --cache-dir", cache.display()))
    }

    pub fn path(&self) -> &Path {
        &self.0
    }
}

impl Drop for ScratchFolder {
    fn drop(&mut self) {
        let mut leftovers = leftovers();
        // A folder that stays is not worth the run's results.
        let _ = fs::remove_dir_all(&self.0);
        leftovers.folders.retain(|folder| *folder != self.0);
    }
}
