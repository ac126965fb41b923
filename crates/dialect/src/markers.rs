//! The markers of a call format that count only as tokens.
//!
//! While a reply is parsed, each such token is one of Unicode's noncharacters, which are set aside for uses like this.
//! So the parser reads only text, and yet the marker's spelling in ordinary tokens is no marker.

use std::ops::Range;

use rekindle_models::Marker;
use serde_json::json;

use crate::format::{MODEL_ID, MODEL_ID_LENGTH};

const STAND_INS: Range<char> = '\u{FDD0}'..'\u{FDE0}';

#[derive(Debug, Clone, Default)]
pub struct Markers(Vec<(char, u32, &'static str)>);

impl Markers {
    pub fn new(markers: impl IntoIterator<Item = Marker>) -> Self {
        let tokens = markers.into_iter().filter_map(|marker| Some((marker.token?, marker.spelling)));
        Self(STAND_INS.zip(tokens).map(|(stand_in, (token, spelling))| (stand_in, token, spelling)).collect())
    }

    pub fn tokens(&self) -> impl Iterator<Item = u32> {
        self.0.iter().map(|&(_, token, _)| token)
    }

    pub fn token(&self, spelling: &str) -> Option<u32> {
        self.0.iter().find(|marker| marker.2 == spelling).map(|&(_, token, _)| token)
    }

    /// The Lark expression for a part of a format.
    pub fn expression(&self, literal: &str) -> String {
        let encoded = self.encode(literal);
        let is_text = |character: char| character != MODEL_ID && !is_stand_in(character);
        let mut parts = Vec::new();
        for run in encoded.split_inclusive(|character| !is_text(character)) {
            let (text, last) = run.split_at(run.trim_end_matches(|character| !is_text(character)).len());
            parts.extend((!text.is_empty()).then(|| json!(text).to_string()));
            parts.extend(last.chars().map(|last| match self.0.iter().find(|marker| marker.0 == last) {
                Some((_, token, _)) => format!("<[{token}]>"),
                None => format!("/[a-zA-Z0-9]{{{MODEL_ID_LENGTH}}}/"),
            }));
        }
        parts.join(" ")
    }

    /// A part of a format, as the parser meets it.
    pub(crate) fn encode(&self, literal: &str) -> String {
        let replace = |text: String, &(stand_in, _, spelling): &_| text.replace(spelling, &char::to_string(&stand_in));
        self.0.iter().fold(literal.to_owned(), replace)
    }

    /// What the parser is to read of the `text` that came with `token`.
    pub(crate) fn read(&self, token: u32, text: &str) -> String {
        if self.0.is_empty() {
            return text.to_owned();
        }
        let text = text.replace(is_stand_in, "\u{FFFD}");
        match self.0.iter().find(|marker| marker.1 == token) {
            // The text spells the marker, unless that is a special token which the request skips.
            Some(&(stand_in, _, spelling)) => format!("{}{stand_in}", text.strip_suffix(spelling).unwrap_or(&text)),
            None => text,
        }
    }

    /// Spells out the markers that turned out to be part of a text.
    pub(crate) fn restore(&self, text: &str) -> String {
        self.0.iter().fold(text.to_owned(), |text, &(stand_in, _, spelling)| text.replace(stand_in, spelling))
    }
}

pub(crate) fn is_stand_in(character: char) -> bool {
    STAND_INS.contains(&character)
}
