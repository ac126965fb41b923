//! Turns a call's arguments into JSON as they arrive, from any [`Syntax`].
//!
//! What was sent cannot be taken back, and a guess could do harm. So arguments that the model broke stay broken, and
//! the client tells the model so.

mod json;
mod literals;
mod tags;
mod types;

use std::sync::Arc;

use serde_json::Value;

use self::json::JsonReader;
use self::literals::LiteralReader;
use self::tags::TagReader;
use crate::format::Syntax;
use crate::markers::Markers;

#[derive(Clone)]
pub(crate) enum Reader {
    Json(JsonReader),
    /// JSON in a string, as OpenAI's API has it and some models learned it.
    Quoted,
    Literals(LiteralReader),
    Tags(TagReader),
}

impl Reader {
    /// `schema` is that of the tool's parameters.
    pub fn new(syntax: Syntax, schema: &Arc<Value>, markers: &Markers, is_enforced: bool) -> Self {
        match syntax {
            Syntax::Json => Self::json(),
            Syntax::Tags => Self::Tags(TagReader::new(schema.clone(), is_enforced)),
            Syntax::Python => Self::Literals(LiteralReader::python()),
            Syntax::Delimited(quote) => Self::Literals(LiteralReader::delimited(markers.encode(quote))),
        }
    }

    pub fn json() -> Self {
        Self::Json(JsonReader::default())
    }

    /// For the fields of a JSON object that has begun.
    pub fn rest_of_object() -> Self {
        Self::Json(JsonReader::inside_object())
    }

    /// Moves `text` past all whose meaning is certain, and appends that to `json`. Returns whether the arguments ended.
    pub fn read(&mut self, text: &mut &str, json: &mut String) -> bool {
        match self {
            Self::Json(reader) => reader.read(text, json),
            Self::Quoted => json::read_quoted(text, json),
            Self::Literals(reader) => reader.read(text, json),
            Self::Tags(reader) => reader.read(text, json),
        }
    }
}

/// Whether `text` starts as arguments do. `None` if it takes more text to know.
pub(crate) fn begin(syntax: Syntax, text: &str) -> Option<bool> {
    let mut characters = text.chars().filter(|character| !character.is_ascii_whitespace());
    match syntax {
        Syntax::Json => Some(characters.next()? == '{' && matches!(characters.next()?, '"' | '}')),
        Syntax::Delimited(_) => Some(characters.next()? == '{'),
        Syntax::Tags | Syntax::Python => Some(true),
    }
}

/// The JSON for a word that is a number, a boolean or null, in JSON or in Python.
fn scalar(word: &str) -> Option<&str> {
    match word {
        "true" | "True" => Some("true"),
        "false" | "False" => Some("false"),
        "null" | "None" => Some("null"),
        _ => serde_json::from_str::<serde::de::IgnoredAny>(word)
            .is_ok_and(|_| word.starts_with(|first: char| first == '-' || first.is_ascii_digit()))
            .then_some(word),
    }
}
