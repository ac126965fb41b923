//! Saves the calls of a model that ends its turn without having closed its reasoning.

use std::mem::take;

use super::calls::CallParser;
use super::piece::{End, Piece, emit};

/// Holds back what may be calls at the end of the reasoning. They are only thoughts if anything follows them.
#[derive(Clone)]
pub(super) struct TrailingCalls {
    parser: CallParser,
    /// The reasoning that has not been given out, and the calls in it.
    held: String,
    calls: Vec<Piece>,
}

impl TrailingCalls {
    pub fn new(parser: CallParser) -> Self {
        Self { parser, held: String::new(), calls: Vec::new() }
    }

    pub fn push(&mut self, reasoning: &str, pieces: &mut Vec<Piece>) {
        // Each character alone, so that the place where a call starts is known.
        let mut settled = String::new();
        for character in reasoning.split_inclusive(|_| true) {
            self.held.push_str(character);
            let mut found = Vec::new();
            self.parser.push(character, None, &mut found);
            if found.iter().any(|piece| matches!(piece, Piece::Content(_))) {
                self.calls.clear();
                settled.extend(self.held.drain(..self.held.len() - self.parser.held_bytes()));
                self.parser.forget_calls();
            } else {
                self.calls.extend(found);
            }
        }
        emit(pieces, Piece::Reasoning, &settled);
    }

    /// The reasoning is over, and all of it was thought.
    pub fn release(&mut self, pieces: &mut Vec<Piece>) {
        if !self.held.is_empty() {
            emit(pieces, Piece::Reasoning, &take(&mut self.held));
            *self = Self::new(CallParser::new(self.parser.callable.clone()));
        }
    }

    /// The model has ended its turn inside the reasoning. Returns whether it called a tool there.
    pub fn finish(&mut self, pieces: &mut Vec<Piece>) -> bool {
        self.parser.push("", Some(End::OfTurn), &mut self.calls);
        let has_calls = matches!(self.calls.first(), Some(Piece::Call { .. })) && !self.parser.is_in_arguments();
        if has_calls {
            pieces.append(&mut self.calls)
        } else {
            self.release(pieces)
        }
        has_calls
    }
}
