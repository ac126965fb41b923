//! A file's bytes become text: plain text as it is, and every other format as Markdown, through a library.

mod cache;
mod convert;
mod format;
mod html;
mod pdf;
mod worker;

use std::borrow::Cow;
use std::io::Read;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use bytesize::ByteSize;
use encoding_rs::{Encoding, UTF_8};
use format::Format;
pub(crate) use format::is_prose;
use rekindle_cache::DiskStore;
use serde::Serialize;
pub use worker::{WORKER_COMMAND, run_worker};

use crate::{TextFile, Unreadable};

pub(crate) const MAX_FILE: ByteSize = ByteSize::mib(256);
/// Of one file.
pub const MAX_TEXT: ByteSize = ByteSize::mib(64);
pub(crate) const MAX_TIME: Duration = Duration::from_secs(60);
pub(crate) const MAX_MEMORY: ByteSize = ByteSize::gib(2);
/// So much of a file tells its format, so a video is skipped without being read.
const START_BYTES: u64 = 8 << 10;

#[derive(Clone)]
pub struct Extractor {
    /// Of text without a byte-order mark.
    pub encoding: &'static Encoding,
    /// The `rekindle` command, in which files are then converted under limits of time and memory. Without it they are
    /// converted in this process, where only the limits of size hold.
    pub worker: Option<PathBuf>,
    /// Keeps converted files, by their bytes.
    pub cache: Option<Arc<DiskStore>>,
}

#[derive(Debug, Clone, Serialize)]
pub struct Extracted {
    #[serde(flatten)]
    pub file: TextFile,
    /// What the text lacks, as the rest of a sentence that starts with the file's name.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub warning: Option<String>,
}

impl Default for Extractor {
    fn default() -> Self {
        Self { encoding: UTF_8, worker: None, cache: None }
    }
}

impl Extractor {
    /// `name` is never opened. Its extension tells the formats that have no signature.
    pub fn extract(&self, name: &str, mut reader: impl Read) -> Result<Extracted, Unreadable> {
        let mut bytes = Vec::new();
        reader.by_ref().take(START_BYTES).read_to_end(&mut bytes)?;
        let format = Format::of(name, &bytes, self.encoding)?;
        let (limit, too_large) = match format {
            Format::Text | Format::Html => (MAX_TEXT, Unreadable::TooMuchText),
            Format::Container => (MAX_FILE, Unreadable::TooLarge),
        };
        reader.take(limit.as_u64() + 1 - bytes.len() as u64).read_to_end(&mut bytes)?;
        if bytes.len() as u64 > limit.as_u64() {
            return Err(too_large);
        }
        let extracted = match format {
            Format::Text => {
                let file = TextFile::new(name, &decode(&bytes, self.encoding)?);
                Extracted { file, warning: None }
            }
            Format::Html => {
                let encoding = html::declared_encoding(&bytes).filter(|_| self.encoding == UTF_8);
                self.convert(name, convert::HTML, decode(&bytes, encoding.unwrap_or(self.encoding))?.as_bytes())?
            }
            Format::Container => self.convert(name, format::container_extension(name), &bytes)?,
        };
        if extracted.file.is_blank() { Err(Unreadable::Empty) } else { Ok(extracted) }
    }

    fn convert(&self, name: &str, extension: &str, bytes: &[u8]) -> Result<Extracted, Unreadable> {
        let convert = || match &self.worker {
            Some(program) => worker::convert_in(program, extension, bytes),
            None => convert::convert(extension, bytes),
        };
        let converted = match &self.cache {
            Some(store) => cache::get_or_convert(store, extension, bytes, convert),
            None => convert(),
        };
        converted.map(|converted| converted.named(name))
    }
}

/// A byte-order mark overrides `encoding`.
pub fn decode<'a>(bytes: &'a [u8], encoding: &'static Encoding) -> Result<Cow<'a, str>, Unreadable> {
    let (text, used, is_malformed) = encoding.decode(bytes);
    if text.contains('\0') {
        return Err(Unreadable::Binary);
    }
    if is_malformed {
        let line = text.lines().position(|line| line.contains(char::REPLACEMENT_CHARACTER)).unwrap_or_default() + 1;
        return Err(Unreadable::Encoding { encoding: used.name().to_owned(), line });
    }
    Ok(text)
}
