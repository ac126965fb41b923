//! The text of one file.

use std::path::Path;

use serde::{Deserialize, Serialize, Serializer};

const MAX_NAME_BYTES: usize = 4096;
const UNNAMED: &str = "document";
const BETWEEN_PAGES: &str = "\n\n";

/// As JSON it is `{"name", "text"}`, or `{"name", "pages"}` for a file with pages.
#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
#[serde(try_from = "WireFile<String>")]
pub struct TextFile {
    /// What the model and the search know it by. It is relative to the folder that was read, so moving that changes
    /// no prompt.
    pub name: String,
    /// What citations call it. It is not stored, since it tells of the sender's machine.
    pub path: String,
    text: String,
    /// Where each page starts in `text`. It is empty for a file without pages.
    page_starts: Vec<usize>,
}

#[derive(Serialize, Deserialize)]
#[serde(expecting = "a file object")]
struct WireFile<T> {
    name: T,
    #[serde(skip_serializing_if = "Option::is_none")]
    text: Option<T>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pages: Option<Vec<T>>,
}

impl TextFile {
    /// A byte-order mark and the kind of line ending make no difference. A blank `name` becomes "document".
    pub fn new(name: &str, text: &str) -> Self {
        let name = if name.trim().is_empty() { UNNAMED } else { &name[..name.floor_char_boundary(MAX_NAME_BYTES)] };
        Self { name: name.to_owned(), path: name.to_owned(), text: with_plain_line_ends(text), page_starts: Vec::new() }
    }

    pub fn with_pages(name: &str, pages: &[String]) -> Self {
        let mut file = Self::new(name, "");
        for page in pages {
            file.page_starts.push(file.text.len());
            if !page.trim().is_empty() {
                file.text += with_plain_line_ends(page).trim();
                file.text += BETWEEN_PAGES;
            }
        }
        file
    }

    pub fn text(&self) -> &str {
        &self.text
    }

    pub fn is_blank(&self) -> bool {
        self.text.trim().is_empty()
    }

    pub fn has_pages(&self) -> bool {
        !self.page_starts.is_empty()
    }

    /// A file without pages counts as one.
    pub fn page_count(&self) -> usize {
        self.page_starts.len().max(1)
    }

    pub(crate) fn page_starts(&self) -> &[usize] {
        &self.page_starts
    }

    /// The number, from 1, of the page that has the byte at `offset`.
    pub(crate) fn page_at(&self, offset: usize) -> Option<usize> {
        self.has_pages().then(|| self.page_starts.partition_point(|&start| start <= offset))
    }

    fn pages(&self) -> Vec<&str> {
        let ends = self.page_starts.iter().skip(1).copied().chain([self.text.len()]);
        self.page_starts.iter().zip(ends).map(|(&start, end)| self.text[start..end].trim_end()).collect()
    }
}

impl Serialize for TextFile {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let (text, pages) = if self.has_pages() { (None, Some(self.pages())) } else { (Some(self.text()), None) };
        WireFile { name: self.name.as_str(), text, pages }.serialize(serializer)
    }
}

impl TryFrom<WireFile<String>> for TextFile {
    type Error = String;

    fn try_from(WireFile { name, text, pages }: WireFile<String>) -> Result<Self, String> {
        if name.trim().is_empty() || name.len() > MAX_NAME_BYTES {
            return Err(format!("a file's name must have 1 to {MAX_NAME_BYTES} bytes"));
        }
        let file = match (text, pages) {
            (Some(text), None) => Self::new(&name, &text),
            (None, Some(pages)) => Self::with_pages(&name, &pages),
            _ => return Err(format!("{} needs one of text, pages and data", printable(&name))),
        };
        if file.is_blank() { Err(format!("{} is empty", printable(&name))) } else { Ok(file) }
    }
}

fn with_plain_line_ends(text: &str) -> String {
    text.trim_start_matches('\u{FEFF}').replace("\r\n", "\n").replace('\r', "\n")
}

/// In lower case, and empty if `name` has none.
pub(crate) fn extension(name: &str) -> String {
    Path::new(name).extension().unwrap_or_default().to_string_lossy().to_lowercase()
}

/// `text` for one line of a message or a prompt. A file's name may hold line breaks, or a terminal's escapes.
pub fn printable(text: &str) -> String {
    text.replace(char::is_control, "\u{FFFD}")
}
