//! The syntaxes in which model families write a tool's arguments, and what sets them apart from JSON.

use super::lark::{Lark, literal};
use super::regex::{Quote, Regex, Spelling};
use crate::Result;

/// What stands before and after the key of a parameter in [`ArgumentSyntax::Tags`].
pub const KEY_TAG: [&str; 2] = ["<parameter=", ">\n"];
/// What follows the value of a parameter in [`ArgumentSyntax::Tags`].
pub const END_TAG: &str = "\n</parameter>\n";

/// How a tool's arguments are written. Except in JSON, the spacing is exactly that of the family's chat template.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ArgumentSyntax {
    /// `{"city": "Paris", "days": 3}`
    Json,
    /// LFM2's keyword arguments, without their parentheses: `city="Paris", days=3`
    Python,
    /// Gemma 4's `{city:<|"|>Paris<|"|>,days:3}`, in which a string is raw text between two `quote` tokens.
    Delimited { quote: u32 },
    /// Qwen's `<parameter=city>\nParis\n</parameter>\n` for each argument. A string is raw text, and the rest is JSON.
    Tags,
}

impl ArgumentSyntax {
    /// The comma and the colon inside arrays and objects. `None` if whitespace is up to the model.
    pub(super) fn separators(self) -> Option<[&'static str; 2]> {
        match self {
            Self::Json => None,
            Self::Python | Self::Tags => Some([", ", ": "]),
            Self::Delimited { .. } => Some([",", ":"]),
        }
    }

    /// The kinds of quotes around a string with escapes.
    pub(super) fn quotes(self) -> &'static [Quote] {
        match self {
            Self::Json | Self::Tags => &[Quote::Double],
            Self::Python => &[Quote::Double, Quote::Single],
            Self::Delimited { .. } => &[],
        }
    }

    /// The ways to write a boolean, or null for `None`, inside an array or an object.
    pub(super) fn words(self, value: Option<bool>) -> &'static [&'static str] {
        let words: &[&str] = match value {
            Some(true) => &["true", "True"],
            Some(false) => &["false", "False"],
            None => &["null", "None"],
        };
        match (self, value) {
            // Gemma's template leaves it to Python to print a null.
            (Self::Python, _) | (Self::Delimited { .. }, None) => words,
            _ => &words[..1],
        }
    }

    /// The keys that read back as themselves where they have no quotes.
    pub(super) fn bare_keys(self) -> Regex {
        let punctuation = match self {
            Self::Json => return Regex::any_text(),
            Self::Python => r#",:=(){}"'"#,
            Self::Delimited { .. } => ",:=(){}",
            Self::Tags => "<>",
        };
        let reserved = format!(r"\x00-\x1F{punctuation}");
        let pattern = format!(r"[^{reserved}\s\[\]](?:[^{reserved}]*[^{reserved}\s])?");
        Regex::full_match(&pattern).expect("the pattern is valid")
    }
}

/// Why a key that is not among the [bare keys](ArgumentSyntax::bare_keys) is refused.
pub fn unwritable_key(key: &str) -> String {
    format!("the key {key:?} cannot be written in this model's tool calls, whose keys have no quotes; rename it")
}

/// The texts in which a parser would find the [`END_TAG`], counting the line end that precedes every value.
pub fn texts_with_end_tag() -> Regex {
    let earlier_lines = Regex::concat([Regex::any_text(), Regex::literal("\n")]).optional();
    Regex::concat([earlier_lines, Regex::literal(END_TAG.trim())]).as_excluded_prefix()
}

impl Lark {
    /// Defines a terminal for one of the `values` of a parameter and its end tag. It has to include the tag, since
    /// the lexer would take the tag's first characters for more of a raw string.
    pub fn with_end_tag(&mut self, values: &str) -> Result<String> {
        let excluded = self.regex(&texts_with_end_tag(), Spelling::Raw)?;
        self.terminal(format!("(({values}) & ~{excluded}) {}", literal(END_TAG)))
    }
}
