//! Takes the reasoning block from the start of a reply.

use super::settled_before;
use crate::chat::dialect::{THINK_CLOSE, THINK_OPEN, Thinking};

#[derive(Clone)]
pub struct ReasoningParser {
    state: State,
    held: String,
}

#[derive(Clone, Copy)]
enum State {
    /// The reply may yet open a block.
    Undecided,
    /// In the whitespace at the start of the block.
    Opened,
    Reasoning,
    /// In the whitespace after the block.
    Closed,
    Answering,
}

impl ReasoningParser {
    pub fn new(thinking: Thinking) -> Self {
        let state = match thinking {
            Thinking::Never => State::Answering,
            Thinking::Possible => State::Undecided,
            Thinking::Begun => State::Opened,
            Thinking::Continued => State::Reasoning,
        };
        Self { state, held: String::new() }
    }

    /// Returns the reasoning and the answer that are now certain.
    pub fn push(&mut self, text: &str, last: bool) -> (String, String) {
        self.held.push_str(text);
        let mut reasoning = String::new();
        loop {
            let trimmed = self.held.trim_start();
            let (state, rest) = match self.state {
                State::Undecided => match trimmed.strip_prefix(THINK_OPEN) {
                    Some(rest) => (State::Opened, rest),
                    None if THINK_OPEN.starts_with(trimmed) && !last => break,
                    None => (State::Answering, self.held.as_str()),
                },
                State::Opened | State::Closed if trimmed.is_empty() => break,
                State::Opened => (State::Reasoning, trimmed),
                State::Closed => (State::Answering, trimmed),
                State::Reasoning => {
                    let Some((thought, rest)) = self.held.split_once(THINK_CLOSE) else {
                        let end =
                            if last { self.held.trim_end().len() } else { settled_before(THINK_CLOSE, &self.held) };
                        reasoning.extend(self.held.drain(..end));
                        break;
                    };
                    reasoning.push_str(thought.trim_end());
                    (State::Closed, rest)
                }
                State::Answering => return (reasoning, std::mem::take(&mut self.held)),
            };
            (self.state, self.held) = (state, rest.to_owned());
        }
        (reasoning, String::new())
    }
}
