//! A read document as a file.

use std::fmt;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use crate::{Error, ErrorKind, Method, Result};

/// A whole context file in memory, whose checksum is right. Clones share it.
///
/// [`Model::pack`](crate::Model::pack) makes one, and [`Model::unpack`](crate::Model::unpack) answers from it.
#[derive(Clone)]
pub struct ContextFile(pub(crate) rekindle_handoff::ContextFile);

impl fmt::Debug for ContextFile {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let (method, bytes) = (self.method(), self.as_bytes().len());
        formatter.debug_struct("ContextFile").field("method", &method).field("bytes", &bytes).finish_non_exhaustive()
    }
}

impl ContextFile {
    /// Reads and checks the file at `path`.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let unreadable = |error| Error::new(ErrorKind::Io, format!("cannot read {}: {error}", path.display()));
        Self::read(File::open(path).map_err(unreadable)?)
    }

    /// Reads a file to its end, such as from a socket or from memory, and checks it.
    pub fn read(reader: impl Read) -> Result<Self> {
        Ok(Self(rekindle_handoff::ContextFile::read(reader)?))
    }

    /// Replaces `path` in one step, so that nobody finds half a file there.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        self.0
            .save(path)
            .map_err(|error| Error::new(ErrorKind::Io, format!("cannot write {}: {error}", path.display())))
    }

    /// The file's bytes.
    pub fn as_bytes(&self) -> &[u8] {
        self.0.as_bytes()
    }

    /// How it was packed.
    pub fn method(&self) -> Method {
        self.0.describe().recipe.method
    }

    /// Whether it gives exactly the answers that its document gives. One packed under [`Kv::Q8`](crate::Kv::Q8) does not
    /// count as such.
    pub fn is_lossless(&self) -> bool {
        self.0.describe().lossless
    }
}
