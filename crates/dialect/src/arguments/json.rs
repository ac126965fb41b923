//! Passes JSON on as the model spelled it.

use crate::json::Nesting;
use crate::markers::is_stand_in;
use crate::string::{decode, next_unit, push_escaped};

#[derive(Clone, Default)]
pub(crate) struct JsonReader(Nesting);

impl JsonReader {
    /// For the rest of an object that has begun.
    pub fn inside_object() -> Self {
        let mut nesting = Nesting::default();
        nesting.take(b'{');
        Self(nesting)
    }

    pub fn read(&mut self, text: &mut &str, json: &mut String) -> bool {
        if self.0.depth == 0 {
            *text = text.trim_ascii_start();
        }
        while let Some(character) = text.chars().next() {
            let is_outside_strings = self.0.take(if character.is_ascii() { character as u8 } else { b'a' });
            // The call's closing marker has come before its closing brace.
            if is_outside_strings && (character == '<' || is_stand_in(character)) {
                return true;
            }
            let (taken, rest) = text.split_at(character.len_utf8());
            *text = rest;
            // Models often write a line end in a string as it is, which can mean only one thing.
            if character < ' ' && !is_outside_strings {
                push_escaped(json, taken)
            } else {
                json.push_str(taken)
            }
            if self.0.depth == 0 {
                return true;
            }
        }
        false
    }
}

/// Reads JSON that stands in a string, from after the opening quote.
pub(super) fn read_quoted(text: &mut &str, json: &mut String) -> bool {
    while let Some(unit) = next_unit(text) {
        if unit == "\"" {
            return true;
        }
        // What is not ASCII can stand only in the inner strings, where its escape means the same.
        let decoded = decode(unit);
        json.push_str(if decoded.is_ascii() { &decoded } else { unit });
    }
    false
}
