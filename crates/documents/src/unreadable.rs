//! Why a file gives no text.

use serde::{Deserialize, Serialize};

use crate::extract::{MAX_FILE, MAX_MEMORY, MAX_TEXT, MAX_TIME};

/// It displays as the rest of a sentence that starts with the file's name.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
pub enum Unreadable {
    #[error("is hidden")]
    Hidden,
    #[error("is ignored by a .gitignore or .ignore file")]
    Ignored,
    #[error("is a symbolic link, which is followed only if it is named itself")]
    Link,
    #[error("is not a regular file")]
    Special,
    #[error("is binary, and neither text nor a PDF, Word, PowerPoint, Excel, OpenDocument, RTF or EPUB file")]
    Binary,
    #[error("is empty")]
    Empty,
    #[error("is not {encoding} text (line {line})")]
    Encoding { encoding: String, line: usize },
    #[error("is scanned, and has images but no text; add a text layer with an OCR program, such as ocrmypdf")]
    Scanned,
    #[error("has fonts that do not say which letters they draw; export it again, or run an OCR program on it")]
    Garbled,
    #[error("is encrypted; save a copy without its password")]
    Encrypted,
    #[error("is damaged ({0}); save or copy it again")]
    Damaged(String),
    #[error("is larger than {MAX_FILE}; split it")]
    TooLarge,
    #[error("has more than {MAX_TEXT} of text; split it")]
    TooMuchText,
    #[error("is too complex to convert ({0}); split it, or export it as text")]
    TooComplex(String),
    #[error("was not converted within {} s; split it, or export it as text", MAX_TIME.as_secs())]
    TooSlow,
    #[error("is damaged, or takes more than {MAX_MEMORY} of memory to convert")]
    Crashed,
    #[error("cannot be read: {0}")]
    Io(String),
}

impl Unreadable {
    /// Whether a folder is expected to have such files, so that nothing that its owner wanted read is missing.
    pub fn is_routine(&self) -> bool {
        matches!(self, Self::Hidden | Self::Ignored | Self::Special | Self::Binary | Self::Empty)
    }
}

impl From<std::io::Error> for Unreadable {
    fn from(error: std::io::Error) -> Self {
        Self::Io(error.to_string())
    }
}
