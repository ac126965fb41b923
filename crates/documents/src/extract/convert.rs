//! Calls the library for a format. It parses whatever it is given, so commands and the server run it in a worker.

use std::panic::catch_unwind;
use std::sync::LazyLock;

use anydoc::{ConvertError, Format};
use regex::Regex;
use serde::{Deserialize, Serialize};

use super::{Extracted, MAX_TEXT, html, pdf};
use crate::{TextFile, Unreadable, printable};

/// The extension that stands for HTML in UTF-8.
pub(super) const HTML: &str = "html";
/// A library's message may quote the file.
const MAX_DETAIL_BYTES: usize = 200;

#[derive(Serialize, Deserialize)]
pub(super) enum Converted {
    Text(String),
    Pages { pages: Vec<String>, warning: Option<String> },
}

impl Converted {
    pub fn named(self, name: &str) -> Extracted {
        let (file, warning) = match self {
            Self::Text(text) => (TextFile::new(name, &text), None),
            Self::Pages { pages, warning } => (TextFile::with_pages(name, &pages), warning),
        };
        Extracted { file, warning }
    }

    fn bytes(&self) -> usize {
        match self {
            Self::Text(text) => text.len(),
            Self::Pages { pages, .. } => pages.iter().map(String::len).sum(),
        }
    }
}

/// The content decides the format. `extension` only names that of a file which is damaged or encrypted.
pub(super) fn convert(extension: &str, bytes: &[u8]) -> Result<Converted, Unreadable> {
    let convert = || {
        if extension == HTML {
            return html::to_markdown(&String::from_utf8_lossy(bytes)).map(unescaped);
        }
        match Format::from_bytes(bytes).or_else(|| Format::from_extension(extension)) {
            Some(Format::Pdf) => pdf::to_pages(bytes),
            Some(format) => anydoc::to_markdown_bytes(bytes, format).map(unescaped).map_err(cause),
            None => Err(Unreadable::Binary),
        }
    };
    let converted = catch_unwind(convert).unwrap_or_else(|_| Err(damaged("its converter failed")))?;
    if converted.bytes() as u64 > MAX_TEXT.as_u64() { Err(Unreadable::TooMuchText) } else { Ok(converted) }
}

/// A model would repeat the backslashes of `AT\&T` and `\$5`. Those in code and formulas are the text's own, and those
/// before a backtick, `#` or `|` keep the outline right.
fn unescaped(markdown: String) -> Converted {
    static ESCAPE: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"(?s)(```.*?```|`[^`\n]*`|\$\$.*?\$\$|\\[`#|])|\\([[:punct:]])").expect("the pattern is valid")
    });
    Converted::Text(ESCAPE.replace_all(&markdown, "$1$2").into_owned())
}

fn cause(error: ConvertError) -> Unreadable {
    match error {
        ConvertError::Encrypted => Unreadable::Encrypted,
        ConvertError::ResourceLimit { detail, .. } => Unreadable::TooComplex(shortened(&detail)),
        ConvertError::Malformed { detail, .. } => damaged(detail),
        other => damaged(other),
    }
}

pub(super) fn damaged(detail: impl ToString) -> Unreadable {
    Unreadable::Damaged(shortened(&detail.to_string()))
}

fn shortened(detail: &str) -> String {
    printable(&detail[..detail.floor_char_boundary(MAX_DETAIL_BYTES)])
}
