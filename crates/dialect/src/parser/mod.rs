//! Splits a reply, as it arrives, into reasoning, content and tool calls.
//!
//! Text is held back only while its meaning is open, and the result does not depend on where the stream was cut.

mod calls;
mod piece;
#[cfg(test)]
mod tests;

pub use calls::{CallParser, Callable};
pub use piece::Piece;
use piece::emit;
use rekindle_engine::{ReasoningParser, Separated};

use super::call_format::{CALL_CLOSE, CALL_OPEN, CallFormat};

#[derive(Clone)]
pub struct ReplyParser {
    reasoning: ReasoningParser,
    calls: Option<CallParser>,
    /// The answer so far ends in a harmony message to a tool.
    is_addressing_tool: bool,
}

impl ReplyParser {
    pub fn new(reasoning: ReasoningParser, calls: Option<CallParser>) -> Self {
        Self { reasoning, calls, is_addressing_tool: false }
    }

    /// Takes the reply's next token and the text that came with it, and appends what is now certain.
    pub fn push(&mut self, token: u32, text: &str, pieces: &mut Vec<Piece>) {
        let separated = self.reasoning.push(token, text);
        self.pass_on(separated, false, pieces);
    }

    /// Appends what was still held when the reply ended.
    pub fn finish(&mut self, pieces: &mut Vec<Piece>) {
        let separated = self.reasoning.finish();
        self.pass_on(separated, true, pieces);
    }

    /// Whether the reply has called a tool, and did not end in the middle of a call.
    pub fn called_tools(&self) -> bool {
        self.calls.as_ref().is_some_and(CallParser::called_tools)
    }

    fn pass_on(&mut self, Separated { reasoning, answer, recipient }: Separated, last: bool, pieces: &mut Vec<Piece>) {
        emit(pieces, Piece::Reasoning, &reasoning);
        let Some(calls) = &mut self.calls else { return emit(pieces, Piece::Content, &answer) };
        // gpt-oss may call a tool as it was trained to, whatever the tool prompt asks. That is read as a tagged call.
        let closing = || format!("}}{CALL_CLOSE}");
        if let Some(name) = recipient {
            if std::mem::replace(&mut self.is_addressing_tool, true) {
                calls.push(&closing(), false, pieces);
            }
            calls.push(&[CALL_OPEN, &CallFormat::Hermes.head(&name)].concat(), false, pieces);
        }
        calls.push(&if last && self.is_addressing_tool { answer + &closing() } else { answer }, last, pieces);
    }
}
