//! Where an answer comes from.

use std::fmt;

use serde::Serialize;

use crate::printable;

/// A section that an answer rests on. It displays as its place, such as `lease.pdf, page 3 (Notice)`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Citation {
    /// The file.
    pub path: String,
    /// From 1, in a PDF.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub page: Option<usize>,
    /// The first and the last, from 1, in any other file. In a converted file they are lines of its text.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lines: Option<[usize; 2]>,
    /// The nearest heading above it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub heading: Option<String>,
    /// The section.
    pub text: String,
}

impl fmt::Display for Citation {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&printable(&self.path))?;
        match (self.page, self.lines) {
            (Some(page), _) => write!(formatter, ", page {page}")?,
            (None, Some([first, last])) if first == last => write!(formatter, ", line {first}")?,
            (None, Some([first, last])) => write!(formatter, ", lines {first}-{last}")?,
            (None, None) => {}
        }
        self.heading.iter().try_for_each(|heading| write!(formatter, " ({})", printable(heading)))
    }
}
