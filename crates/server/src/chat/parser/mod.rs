//! Splits a reply, as it arrives, into reasoning, content and tool calls.
//!
//! Text is held back only while its meaning is open, and the result does not depend on where the stream was cut.

mod calls;
mod reasoning;
#[cfg(test)]
mod tests;

pub use calls::{CallParser, Callable};
use reasoning::ReasoningParser;

use super::dialect::Thinking;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Piece {
    Reasoning(String),
    Content(String),
    /// The start of a call to the tool of this name.
    Call(String),
    /// More of the latest call's arguments.
    Arguments(String),
}

#[derive(Clone)]
pub struct ReplyParser {
    reasoning: ReasoningParser,
    calls: Option<CallParser>,
}

impl ReplyParser {
    pub fn new(thinking: Thinking, calls: Option<CallParser>) -> Self {
        Self { reasoning: ReasoningParser::new(thinking), calls }
    }

    /// Takes more of the reply, and appends what is now certain. With `last`, nothing stays held.
    pub fn push(&mut self, text: &str, last: bool, pieces: &mut Vec<Piece>) {
        let (reasoning, answer) = self.reasoning.push(text, last);
        emit(pieces, Piece::Reasoning, &reasoning);
        match &mut self.calls {
            Some(calls) => calls.push(&answer, last, pieces),
            None => emit(pieces, Piece::Content, &answer),
        }
    }

    /// Whether the reply has called a tool, and did not end in the middle of a call.
    pub fn called_tools(&self) -> bool {
        self.calls.as_ref().is_some_and(CallParser::called_tools)
    }
}

fn emit(pieces: &mut Vec<Piece>, piece: fn(String) -> Piece, text: &str) {
    if !text.is_empty() {
        pieces.push(piece(text.to_owned()));
    }
}

/// The length of `text` without an end that may yet become `marker`, and without the whitespace before that.
fn settled_before(marker: &str, text: &str) -> usize {
    let begun = (1..marker.len()).rev().find(|&length| text.ends_with(&marker[..length])).unwrap_or(0);
    text[..text.len() - begun].trim_end().len()
}
