//! Splits a reply, as it arrives, into reasoning, content and tool calls.
//!
//! Text is held back only while its meaning is open, and the result does not depend on where the stream was cut.

mod after_call;
mod callable;
mod calls;
mod head;
mod ids;
mod piece;
#[cfg(test)]
mod tests;
mod thoughts;
mod whole_json;

use std::sync::Arc;

use after_call::AfterCall;
pub use callable::Callable;
use calls::CallParser;
use ids::CallIds;
use piece::emit;
pub use piece::{End, Piece};
use rekindle_models::{ReasoningParser, Separated};
use thoughts::TrailingCalls;

#[derive(Clone)]
pub struct ReplyParser {
    reasoning: ReasoningParser,
    calls: Option<CallParser>,
    trailing_calls: Option<TrailingCalls>,
    ids: CallIds,
    called_tools: bool,
    after_call: AfterCall,
}

impl ReplyParser {
    pub fn new(reasoning: ReasoningParser, callable: Option<Callable>) -> Self {
        let calls = callable.map(Arc::new).map(CallParser::new);
        // Without a marker, nothing sets a call apart from the reasoning before it.
        let may_trail = |calls: &CallParser| !calls.callable.format.markers.is_empty();
        let trailing_calls = calls.clone().filter(may_trail).map(TrailingCalls::new);
        let after_call = AfterCall::Punctuation;
        Self { reasoning, calls, trailing_calls, ids: CallIds::default(), called_tools: false, after_call }
    }

    /// For a reply that goes on from `begun_call`, the start of a call that the client wrote. The call is reported whole.
    pub fn within(mut self, begun_call: &str) -> Self {
        if let Some(calls) = &mut self.calls {
            calls.hold(&calls.callable.markers.encode(begun_call));
        }
        self
    }

    /// Takes the reply's next token and the text that came with it, and returns what is now certain.
    pub fn push(&mut self, token: u32, text: &str) -> Vec<Piece> {
        let separated = match &self.calls {
            Some(calls) => self.reasoning.push(token, &calls.callable.markers.read(token, text)),
            None => self.reasoning.push(token, text),
        };
        self.pass_on(separated, None)
    }

    /// Returns what was still held when the reply ended.
    pub fn finish(&mut self, end: End) -> Vec<Piece> {
        let separated = self.reasoning.finish();
        self.pass_on(separated, Some(end))
    }

    pub fn is_reasoning(&self) -> bool {
        self.reasoning.is_reasoning()
    }

    /// Whether the reply, which has ended, called a tool and was not cut short in the middle of a call.
    pub fn called_tools(&self) -> bool {
        self.called_tools
    }

    /// Whether the model has gone on after its calls, with words or with a call too many. Its turn ends there: it has
    /// seen no result yet and would make one up, and no template has a place for text after a call.
    pub fn is_past_calls(&self) -> bool {
        self.after_call == AfterCall::Words || self.calls.as_ref().is_some_and(CallParser::is_dropped)
    }

    pub fn is_in_arguments(&self) -> bool {
        self.calls.as_ref().is_some_and(CallParser::is_in_arguments)
    }

    fn pass_on(&mut self, separated: Separated, end: Option<End>) -> Vec<Piece> {
        let Separated { reasoning, answer, recipient, is_recipient_late } = separated;
        let mut pieces = Vec::new();
        match &mut self.trailing_calls {
            None => emit(&mut pieces, Piece::Reasoning, &reasoning),
            Some(trailing) => {
                trailing.push(&reasoning, &mut pieces);
                match (self.reasoning.is_reasoning(), end) {
                    (true, None) => {}
                    (true, Some(End::OfTurn)) => self.called_tools = trailing.finish(&mut pieces),
                    _ => trailing.release(&mut pieces),
                }
            }
        }
        let Some(calls) = &mut self.calls else {
            emit(&mut pieces, Piece::Content, &answer);
            return pieces;
        };
        let mut follows_call = calls.has_calls();
        if let Some(recipient) = recipient {
            calls.address(&recipient, is_recipient_late, &mut pieces);
        }
        calls.push(&answer, end, &mut pieces);
        pieces.retain(|piece| match piece {
            _ if self.after_call == AfterCall::Words => false,
            Piece::Reasoning(text) | Piece::Content(text) if follows_call => {
                self.after_call = self.after_call.after(text);
                false
            }
            Piece::Reasoning(_) | Piece::Content(_) => true,
            Piece::Call { .. } | Piece::Arguments(_) => {
                follows_call = true;
                true
            }
        });
        self.called_tools |=
            calls.has_calls() && (end == Some(End::OfTurn) || end.is_some() && !calls.is_in_arguments());
        for piece in &mut pieces {
            if let Piece::Reasoning(text) | Piece::Content(text) | Piece::Arguments(text) = piece {
                *text = calls.callable.markers.restore(text);
            }
        }
        self.ids.complete(pieces, end.is_some())
    }
}
