//! From the engine's events to those of a chat.

use std::sync::Arc;

use rekindle_dialect::{CustomInput, End, Piece};
use rekindle_engine::{Event, Finish, FinishReason, Request, StopReason};
use rekindle_handoff::ServedFrom;

use crate::retrieval::Sources;
use crate::{ChatEvent, Outcome, SearchCost, StopCause, Usage};

/// A request that is ready for the engine.
pub struct Prepared {
    pub request: Request,
    /// Each reply to the request needs a clone of its own.
    pub parser: ReplyParser,
    /// The request field to name if the grammar fails during the reply.
    pub grammar_field: &'static str,
    /// `None` for a request without a context.
    pub served_from: Option<ServedFrom>,
    pub search: SearchCost,
}

impl Prepared {
    pub(crate) fn citing(mut self, sources: Sources, search: SearchCost) -> Self {
        (self.parser.sources, self.parser.search, self.search) = (Some(sources), search, search);
        self
    }
}

#[derive(Clone)]
pub struct ReplyParser {
    pieces: rekindle_dialect::ReplyParser,
    stop_strings: Arc<[String]>,
    custom_tools: Arc<[String]>,
    /// While the latest call is to one of those.
    custom_input: Option<CustomInput>,
    reasoning_tokens: usize,
    sources: Option<Sources>,
    search: SearchCost,
}

impl ReplyParser {
    pub(crate) fn new(pieces: rekindle_dialect::ReplyParser, custom_tools: Arc<[String]>, request: &Request) -> Self {
        let stop_strings = request.stop.as_slice().into();
        Self {
            pieces,
            stop_strings,
            custom_tools,
            custom_input: None,
            reasoning_tokens: 0,
            sources: None,
            search: SearchCost::default(),
        }
    }

    pub fn is_reasoning(&self) -> bool {
        self.pieces.is_reasoning()
    }

    /// Takes the engine's next event, and returns what is now certain.
    pub fn push(&mut self, event: &Event) -> Vec<ChatEvent> {
        let pieces = match event {
            Event::Prefill(tokens) => return vec![ChatEvent::Prefill(*tokens)],
            Event::PromptLogprobs(_) => Vec::new(),
            Event::Token(token) => {
                let was_reasoning = self.pieces.is_reasoning();
                let pieces = self.pieces.push(token.id, &token.text);
                self.reasoning_tokens += usize::from(was_reasoning || self.pieces.is_reasoning());
                pieces
            }
            Event::Finished(finish) => {
                let is_cut = finish.reason == FinishReason::Length || finish.stop_reason.is_some();
                self.pieces.finish(if is_cut { End::CutShort } else { End::OfTurn })
            }
        };
        let mut events = Vec::from_iter(pieces.into_iter().filter_map(|piece| self.event(piece)));
        if let Event::Finished(finish) = event {
            events.push(ChatEvent::Finished(self.outcome(finish)));
        }
        events
    }

    fn event(&mut self, piece: Piece) -> Option<ChatEvent> {
        Some(match (piece, &mut self.custom_input) {
            (Piece::Reasoning(text), _) => ChatEvent::Reasoning(text),
            (Piece::Content(text), _) => {
                if let Some(sources) = &mut self.sources {
                    sources.answer.push_str(&text);
                }
                ChatEvent::Text(text)
            }
            (Piece::Call { id, name }, custom_input) => {
                *custom_input = self.custom_tools.contains(&name).then(CustomInput::default);
                ChatEvent::Call { id, name }
            }
            (Piece::Arguments(json), None) => ChatEvent::Arguments(json),
            (Piece::Arguments(json), Some(input)) => {
                ChatEvent::Arguments(Some(input.push(&json)).filter(|text| !text.is_empty())?)
            }
        })
    }

    fn outcome(&self, finish: &Finish) -> Outcome {
        let stop = match (finish.reason, finish.stop_reason) {
            (FinishReason::Length, _) => StopCause::Length,
            _ if self.pieces.called_tools() => StopCause::ToolCalls,
            (_, Some(StopReason::String(index))) => StopCause::StopString(self.stop_strings[index].clone()),
            (_, Some(StopReason::Token(token))) => StopCause::StopToken(token),
            (_, None) => StopCause::EndOfTurn,
        };
        let Finish { prompt_tokens, cached_tokens, hits, completion_tokens, .. } = self.search.added_to(*finish);
        let reasoning_tokens = self.reasoning_tokens;
        let usage = Usage { prompt_tokens, cached_tokens, hits, completion_tokens, reasoning_tokens };
        Outcome { stop, usage, sources: self.sources.as_ref().map(Sources::citations) }
    }
}
