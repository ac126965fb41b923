//! The ids of calls, which carry what a later prompt needs to spell a call as the model did.
//!
//! Many clients parse a call's arguments and send them back in a spelling of their own, but all keep its id. And unlike
//! anything that the server might remember, the id is part of the request, on which alone a prompt's tokens depend.

use std::iter::repeat_with;

use crate::format::MODEL_ID_LENGTH;
use crate::json::Nesting;

/// Two hexadecimal digits for the [`Spelling`] follow it.
const PREFIX: &str = "call_r";
/// Within the 40 characters that OpenAI's clients allow, and unlike the 29 of OpenAI's own ids.
const LENGTH: usize = 32;
/// The blank space between a text and a call that an id can tell, besides the format's usual one.
const GAPS: [Option<&str>; 4] = [None, Some("\n"), Some("\n\n"), Some(" ")];
const LAYOUTS: [Layout; 4] = [Layout::Spaced, Layout::Compact, Layout::Indented(2), Layout::Indented(4)];

/// How a model wrote a call. The default is how templates write it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Spelling {
    pub layout: Layout,
    /// It escapes what is not ASCII.
    pub is_ascii: bool,
    /// The arguments stand in a string, as Granite 4 often writes them.
    pub is_quoted: bool,
    /// The arguments precede the name.
    pub has_name_last: bool,
    /// Its block starts with the format's `other_open`, or in harmony with the channel before the recipient.
    pub has_other_open: bool,
    /// What parts its block from the text before it. The content that clients get ends before that.
    pub gap: Option<&'static str>,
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
    pub fn known_gap(blank: &str) -> Option<&'static str> {
        GAPS.into_iter().flatten().find(|&gap| gap == blank)
    }

    /// `None` for an id that was made elsewhere.
    pub fn of_id(id: &str) -> Option<Self> {
        let bits = usize::from_str_radix(id.strip_prefix(PREFIX).filter(|_| id.len() == LENGTH)?.get(..2)?, 16).ok()?;
        let [is_ascii, is_quoted, has_name_last, has_other_open] = [4, 8, 16, 32].map(|flag| bits & flag != 0);
        Some(Self {
            layout: LAYOUTS[bits % 4],
            is_ascii,
            is_quoted,
            has_name_last,
            has_other_open,
            gap: GAPS[bits / 64],
        })
    }

    /// A new id. It ends with the model's own, which alone would not do: clients need ids that never repeat.
    pub fn new_id(self, model_id: &str) -> String {
        let layout = LAYOUTS.iter().position(|&layout| layout == self.layout).unwrap_or_default();
        let flags = [self.has_other_open, self.has_name_last, self.is_quoted, self.is_ascii];
        let gap = GAPS.iter().position(|&gap| gap == self.gap).unwrap_or_default();
        let bits = 64 * gap + 4 * flags.into_iter().fold(0, |bits, flag| 2 * bits + usize::from(flag)) + layout;
        let start = format!("{PREFIX}{bits:02x}");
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
