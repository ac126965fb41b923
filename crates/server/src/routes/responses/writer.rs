//! Writes a reply as one response object or as events, and stores it once it has finished.

use std::collections::BTreeMap;
use std::mem::take;
use std::sync::Arc;

use axum::body::Bytes;
use axum::response::sse;
use rekindle_chat::{ChatEvent, Outcome, StopCause};
use serde::Serialize;
use serde_json::value::RawValue;

use super::object::{Settings, State, raw, response_object};
use super::output::Output;
use super::request::Draft;
use crate::body::JsonBody;
use crate::chat_service::ChatService;
use crate::error::ApiError;
use crate::generation::EventWriter;
use crate::responses::Prefill;
use crate::wire::unix_time;

#[derive(Serialize)]
struct Event<'a, T> {
    r#type: &'a str,
    sequence_number: u64,
    #[serde(flatten)]
    fields: T,
}

pub struct ResponseWriter {
    chat: Arc<ChatService>,
    draft: Draft,
    prefill: Option<Prefill>,
    created_at: u64,
    output: Output,
    next_sequence_number: u64,
    /// Its share of the memory for bodies stands for the input and the settings, which are held until the end.
    _body: JsonBody,
}

impl ResponseWriter {
    pub fn new(chat: Arc<ChatService>, draft: Draft, prefill: Option<Prefill>, body: JsonBody) -> Self {
        let (created_at, output) = (unix_time(), Output::default());
        Self { chat, draft, prefill, created_at, output, next_sequence_number: 0, _body: body }
    }

    /// Takes an event of a reply that is not streamed, and gives the response object after the last.
    pub fn gather(&mut self, event: ChatEvent) -> Option<Box<RawValue>> {
        let outcome = self.record(event);
        self.output.take_events();
        outcome.map(|outcome| self.conclude(&outcome))
    }

    pub fn in_own_words(&self, error: ApiError) -> ApiError {
        error.renamed(|field| self.draft.catalog.own_field(field))
    }

    /// Gives the outcome if this event is the last.
    fn record(&mut self, event: ChatEvent) -> Option<Outcome> {
        match event {
            ChatEvent::Reasoning(text) if self.draft.includes_reasoning => self.output.push_reasoning(&text),
            ChatEvent::Reasoning(_) | ChatEvent::Prefill(_) => {}
            ChatEvent::Text(text) => self.output.push_text(&text),
            ChatEvent::Call { id, name } => self.output.open(self.draft.catalog.call(id, name)),
            ChatEvent::Arguments(text) => self.output.extend(&text),
            ChatEvent::Finished(outcome) => {
                // A stop string ends a text well, but leaves a call unfinished.
                let is_call_cut = self.output.ends_in_call() && outcome.stop != StopCause::ToolCalls;
                self.output.finish(outcome.stop == StopCause::Length || is_call_cut);
                return Some(outcome);
            }
        }
        None
    }

    /// The final response object. It is stored before it is sent, so that the client can go on from it at once.
    fn conclude(&mut self, outcome: &Outcome) -> Box<RawValue> {
        let Draft { id, settings, new_turn, .. } = &mut self.draft;
        if let Some(first) = self.output.items.first_mut() {
            first.follows = self.prefill;
        }
        let output = Vec::from_iter(take(&mut self.output.items).into_iter().map(Arc::new));
        let object = |settings: &Settings| {
            response_object(id, self.created_at, settings, output.iter().map(Arc::as_ref), State::Finished(outcome))
        };
        if settings.store {
            let stored = object(settings);
            let json = Bytes::copy_from_slice(stored.get().as_bytes());
            if self.chat.responses.insert(id, take(new_turn), output.clone(), json) {
                return stored;
            }
            settings.store = false;
        }
        object(settings)
    }

    fn object(&self, state: State) -> Box<RawValue> {
        response_object(&self.draft.id, self.created_at, &self.draft.settings, self.output.items.iter(), state)
    }

    fn event(&mut self, event_type: &str, fields: impl Serialize) -> sse::Event {
        let event = Event { r#type: event_type, sequence_number: self.next_sequence_number, fields };
        self.next_sequence_number += 1;
        sse::Event::default().event(event_type).data(raw(&event).get())
    }

    fn response_event(&mut self, name: &str, object: Box<RawValue>) -> sse::Event {
        self.event(&format!("response.{name}"), BTreeMap::from([("response", object)]))
    }
}

impl EventWriter for ResponseWriter {
    fn start(&mut self) -> Vec<sse::Event> {
        vec![self.response_event("created", self.object(State::InProgress)), self.keep_alive()]
    }

    fn push(&mut self, event: ChatEvent) -> Vec<sse::Event> {
        let outcome = self.record(event);
        let item_events = self.output.take_events().into_iter();
        let mut events =
            Vec::from_iter(item_events.map(|(name, fields)| self.event(&format!("response.{name}"), fields)));
        if let Some(outcome) = outcome {
            let object = self.conclude(&outcome);
            events.push(self.response_event(State::Finished(&outcome).status(), object));
        }
        events
    }

    /// Codex counts only events, and gives up on a stream that has nothing but comments.
    fn keep_alive(&mut self) -> sse::Event {
        self.response_event("in_progress", self.object(State::InProgress))
    }

    /// OpenAI's SDKs raise an exception only for an event with an `error` object, and Codex reads only `response.failed`.
    fn fail(&mut self, error: ApiError) -> Vec<sse::Event> {
        let error = self.in_own_words(error);
        let mut fields = error.body();
        // The SDKs' type for the event has these beside `error`, and Open Responses has them inside it.
        for name in ["code", "message", "param"] {
            fields[name] = fields["error"][name].clone();
        }
        vec![self.event("error", fields), self.response_event("failed", self.object(State::Failed(&error)))]
    }
}
