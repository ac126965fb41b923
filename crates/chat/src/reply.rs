//! From the engine's events to those of a chat.

use std::sync::Arc;

use rekindle_dialect::Piece;
use rekindle_engine::{Event, Finish, FinishReason, Request, StopReason};
use rekindle_handoff::ServedFrom;

use crate::{ChatEvent, Outcome, StopCause, Usage};

/// A request that is ready for the engine.
pub struct Prepared {
    pub request: Request,
    /// Each reply to the request needs a clone of its own.
    pub parser: ReplyParser,
    /// The request field to name if the grammar fails during the reply.
    pub grammar_field: &'static str,
    /// `None` for a request without a context.
    pub served_from: Option<ServedFrom>,
}

#[derive(Clone)]
pub struct ReplyParser {
    pieces: rekindle_dialect::ReplyParser,
    stop_strings: Arc<[String]>,
    tokens: usize,
    reasoning_tokens: usize,
}

impl ReplyParser {
    pub(crate) fn new(pieces: rekindle_dialect::ReplyParser, request: &Request) -> Self {
        Self { pieces, stop_strings: request.stop.as_slice().into(), tokens: 0, reasoning_tokens: 0 }
    }

    /// Takes the engine's next event, and returns what is now certain.
    pub fn push(&mut self, event: &Event) -> Vec<ChatEvent> {
        let mut pieces = Vec::new();
        match event {
            Event::Prefill(tokens) => return vec![ChatEvent::Prefill(*tokens)],
            Event::PromptLogprobs(_) => {}
            Event::Token(token) => {
                self.tokens += 1;
                self.pieces.push(token.id, &token.text, &mut pieces);
            }
            Event::Finished(_) => self.pieces.finish(&mut pieces),
        }
        let mut events = Vec::new();
        for piece in pieces {
            events.push(match piece {
                Piece::Reasoning(text) => {
                    self.reasoning_tokens = self.tokens;
                    ChatEvent::Reasoning(text)
                }
                Piece::Content(text) => ChatEvent::Text(text),
                Piece::Call { id, name } => ChatEvent::Call { id, name },
                Piece::Arguments(text) => ChatEvent::Arguments(text),
            });
        }
        if let Event::Finished(finish) = event {
            events.push(ChatEvent::Finished(self.outcome(finish)));
        }
        events
    }

    fn outcome(&self, finish: &Finish) -> Outcome {
        let stop = match (finish.reason, finish.stop_reason) {
            (FinishReason::Length, _) => StopCause::Length,
            _ if self.pieces.called_tools() => StopCause::ToolCalls,
            (_, Some(StopReason::String(index))) => StopCause::StopString(self.stop_strings[index].clone()),
            (_, Some(StopReason::Token(token))) => StopCause::StopToken(token),
            (_, None) => StopCause::EndOfTurn,
        };
        let Finish { prompt_tokens, cached_tokens, hits, completion_tokens, .. } = *finish;
        let reasoning_tokens = self.reasoning_tokens;
        Outcome { stop, usage: Usage { prompt_tokens, cached_tokens, hits, completion_tokens, reasoning_tokens } }
    }
}
