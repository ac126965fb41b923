//! The ids of calls, which carry what a later prompt needs to spell a call as the model did.
//!
//! Many clients parse a call's arguments and send them back in a spelling of their own, but all keep its id. And unlike
//! anything that the server might remember, the id is part of the request, on which alone a prompt's tokens depend.

use std::iter::repeat_with;

use crate::format::MODEL_ID_LENGTH;
use crate::json::Nesting;

/// One hexadecimal digit for the [`Spelling`] follows it.
const PREFIX: &str = "call_r";
/// Within the 40 characters that OpenAI's clients allow, and unlike the 29 of OpenAI's own ids.
const LENGTH: usize = 32;
const LAYOUTS: [Layout; 4] = [Layout::Spaced, Layout::Compact, Layout::Indented(2), Layout::Indented(4)];

/// How a model wrote the JSON of a call's arguments. The default is how templates write it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Spelling {
    pub layout: Layout,
    /// It escapes what is not ASCII.
    pub is_ascii: bool,
    /// All of it stands in a string, as Granite 4 often writes it.
    pub is_quoted: bool,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Layout {
    #[default]
    Spaced,
    Compact,
    /// Each value is on a line of its own, with so many spaces for each level.
    Indented(usize),
}

impl Layout {
    /// By the blank space around the first key of `json`.
    pub fn of(json: &str) -> Self {
        let first_line = json.strip_prefix("{\n").unwrap_or_default();
        let indented = Self::Indented(first_line.len() - first_line.trim_start_matches(' ').len());
        let mut nesting = Nesting::default();
        let colon = json.bytes().position(|byte| nesting.take(byte) && byte == b':');
        match colon.and_then(|colon| json.as_bytes().get(colon + 1)) {
            _ if LAYOUTS.contains(&indented) => indented,
            Some(next) if !next.is_ascii_whitespace() => Self::Compact,
            _ => Self::Spaced,
        }
    }
}

impl Spelling {
    /// `None` for an id that was made elsewhere.
    pub fn of_id(id: &str) -> Option<Self> {
        let bits = id.strip_prefix(PREFIX).filter(|_| id.len() == LENGTH)?.chars().next()?.to_digit(16)? as usize;
        Some(Self { layout: LAYOUTS[bits % 4], is_ascii: bits & 4 != 0, is_quoted: bits & 8 != 0 })
    }

    /// A new id. It ends with the model's own, which alone would not do: clients need ids that never repeat.
    pub fn new_id(self, model_id: &str) -> String {
        let layout = LAYOUTS.iter().position(|&layout| layout == self.layout).unwrap_or_default();
        let start = format!("{PREFIX}{:x}", layout + 4 * usize::from(self.is_ascii) + 8 * usize::from(self.is_quoted));
        let own = &model_id[..model_id.len().min(MODEL_ID_LENGTH)];
        let random = repeat_with(fastrand::alphanumeric).take(LENGTH - start.len() - own.len());
        start.chars().chain(random).chain(own.chars()).collect()
    }
}

/// `id` as Mistral's templates take it, which is the model's own if it wrote one.
pub(crate) fn short_id(id: &str) -> String {
    let padded = format!("{:0>MODEL_ID_LENGTH$}", id.replace(|c: char| !c.is_ascii_alphanumeric(), ""));
    padded[padded.len() - MODEL_ID_LENGTH..].to_owned()
}
