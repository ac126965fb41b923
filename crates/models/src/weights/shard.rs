//! One weight file, held open and mapped a piece at a time.

use std::fs::{File, Metadata};
use std::ops::Range;
use std::path::{Path, PathBuf};

use memmap2::{Mmap, MmapOptions};

use crate::{Error, Result};

#[derive(Debug)]
pub(crate) struct Shard {
    pub path: PathBuf,
    pub file: File,
    when_opened: Metadata,
}

impl Shard {
    /// Also maps the whole file, for its header.
    pub fn open(path: PathBuf) -> Result<(Self, Mmap)> {
        let file = File::open(&path).map_err(|cause| Error::read(&path, cause))?;
        let when_opened = file.metadata().map_err(|cause| Error::read(&path, cause))?;
        let bytes = map(&MmapOptions::new(), &file, &path)?;
        if bytes.starts_with(b"version https://git-lfs") {
            return Err(Error::damaged(&path, "it is a Git LFS pointer, not the weights"));
        }
        Ok((Self { path, file, when_opened }, bytes))
    }

    pub fn map(&self, bytes: &Range<usize>) -> Result<Mmap> {
        self.unchanged()?;
        // Populating takes one call where reading would take a fault for every few pages.
        map(MmapOptions::new().offset(bytes.start as u64).len(bytes.len()).populate(), &self.file, &self.path)
    }

    /// The file's present state, unless it was written after its header was read.
    pub fn unchanged(&self) -> Result<Metadata> {
        let now = self.file.metadata().map_err(|cause| Error::read(&self.path, cause))?;
        let version = |metadata: &Metadata| (metadata.len(), metadata.modified().ok());
        if version(&now) != version(&self.when_opened) {
            return Err(Error::Changed(self.path.clone()));
        }
        Ok(now)
    }
}

fn map(options: &MmapOptions, file: &File, path: &Path) -> Result<Mmap> {
    // SAFETY: the file must not be written or cut while it is mapped. Downloads replace a file by renaming another
    // over it, which leaves this one whole, and each mapping lasts only while one tensor or header is read.
    unsafe { options.map(file) }.map_err(|cause| Error::read(path, cause))
}
