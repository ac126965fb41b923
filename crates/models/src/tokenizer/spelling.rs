//! The bytes that a vocabulary's entries stand for.

use std::path::Path;

use serde_json::{Value, json};

use crate::{Error, Result};

pub(super) enum Spelling {
    /// GPT-2's: each byte is written as one printable character.
    ByteLevel,
    /// SentencePiece's: `▁` is a space, and `<0x0A>` a byte.
    Pieces { strips_leading_space: bool },
}

impl Spelling {
    /// Recognizes the spelling by the steps of the tokenizer's decoder.
    pub fn of(library: &tokenizers::Tokenizer, path: &Path) -> Result<Self> {
        let decoder = json!(library.get_decoder());
        let steps = decoder["decoders"].as_array().map_or(std::slice::from_ref(&decoder), Vec::as_slice);
        let is_pieces = |step: &Value| match step["type"].as_str() {
            Some("ByteFallback" | "Fuse") => true,
            Some("Metaspace") => step["replacement"] == "▁",
            Some("Replace") => step["pattern"]["String"] == "▁" && step["content"] == " ",
            Some("Strip") => step["content"] == " " && step["start"] == 1 && step["stop"] == 0,
            _ => false,
        };
        let strips = |step: &Value| step["type"] == "Strip" || step.get("prepend_scheme").is_some_and(|s| s != "never");
        match steps {
            [step] if step["type"] == "ByteLevel" => Ok(Self::ByteLevel),
            [_, ..] if steps.iter().all(is_pieces) => {
                Ok(Self::Pieces { strips_leading_space: steps.iter().any(strips) })
            }
            _ => Err(Error::Unsupported {
                what: format!("the decoder {decoder} in {}", path.display()),
                instead: "a model with a byte-level or SentencePiece tokenizer",
            }),
        }
    }

    pub fn strips_leading_space(&self) -> bool {
        matches!(self, Self::Pieces { strips_leading_space: true })
    }

    pub fn bytes(&self, token: &str) -> Vec<u8> {
        match self {
            Self::ByteLevel => token.chars().map(byte_of).collect::<Option<_>>().unwrap_or_else(|| token.into()),
            Self::Pieces { .. } => match fallback_byte(token) {
                Some(byte) => vec![byte],
                None => token.replace('▁', " ").into(),
            },
        }
    }
}

/// Printable Latin-1 characters stand for themselves. The other 68 bytes take the code points from 256 on, in order.
fn byte_of(character: char) -> Option<u8> {
    match u32::from(character) {
        code @ (0x21..=0x7e | 0xa1..=0xac | 0xae..=0xff) => Some(code as u8),
        code @ 0x100..=0x120 => Some((code - 0x100) as u8),
        code @ 0x121..=0x142 => Some((code - 0x121 + 0x7f) as u8),
        0x143 => Some(0xad),
        _ => None,
    }
}

fn fallback_byte(token: &str) -> Option<u8> {
    let digits = token.strip_prefix("<0x")?.strip_suffix('>').filter(|digits| digits.len() == 2)?;
    u8::from_str_radix(digits, 16).ok()
}
