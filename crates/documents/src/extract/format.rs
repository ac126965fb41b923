//! Which way a file takes to become text. Nothing is parsed here, since that is left to the worker.

use encoding_rs::Encoding;

use crate::Unreadable;
use crate::file::extension;

/// Of PDF, RTF, ZIP and OLE.
const SIGNATURES: [&[u8]; 4] = [b"%PDF-", b"{\\rtf", b"PK\x03\x04", b"\xD0\xCF\x11\xE0"];
/// A file with one of these extensions is never text, so without a signature it is damaged.
const CONTAINERS: [&str; 11] = ["pdf", "docx", "docm", "pptx", "pptm", "xlsx", "xlsm", "odt", "ods", "odp", "epub"];
/// Many programs export text or HTML under these.
const LEGACY_CONTAINERS: [&str; 4] = ["doc", "xls", "ppt", "rtf"];
const HTML: [&str; 3] = ["html", "htm", "xhtml"];
const PLAIN_PROSE: [&str; 7] = ["", "md", "markdown", "mdx", "txt", "text", "rst"];

#[derive(Clone, Copy)]
pub(super) enum Format {
    Text,
    Html,
    /// The converter tells these apart by their content.
    Container,
}

impl Format {
    pub fn of(name: &str, start: &[u8], encoding: &'static Encoding) -> Result<Self, Unreadable> {
        let extension = extension(name);
        if start.is_empty() {
            return Err(Unreadable::Empty);
        }
        if SIGNATURES.iter().any(|signature| start.starts_with(signature)) || CONTAINERS.contains(&&*extension) {
            return Ok(Self::Container);
        }
        let text = encoding.decode(start).0.trim_start().to_lowercase();
        if text.contains('\0') {
            return Err(Unreadable::Binary);
        }
        // A template or a component also starts like a page, but is asked about as code.
        let may_be_page = extension.is_empty() || LEGACY_CONTAINERS.contains(&&*extension);
        let starts_like_page = text.starts_with("<!doctype html") || text.starts_with("<html");
        Ok(if HTML.contains(&&*extension) || (may_be_page && starts_like_page) { Self::Html } else { Self::Text })
    }
}

/// The extension of `name` if it is a container's, and else an empty one.
pub(super) fn container_extension(name: &str) -> &'static str {
    let extension = extension(name);
    CONTAINERS.into_iter().chain(LEGACY_CONTAINERS).find(|known| *known == extension).unwrap_or_default()
}

/// Whether a line of this file that starts with `#` is a heading, and not a comment in code.
pub(crate) fn is_prose(name: &str) -> bool {
    let extension = extension(name);
    [&CONTAINERS[..], &LEGACY_CONTAINERS, &HTML, &PLAIN_PROSE].iter().any(|known| known.contains(&&*extension))
}
