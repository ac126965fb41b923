//! One choice of a chat completion.

use std::mem::take;

use rekindle_chat::{ChatEvent, Outcome, ReplyParser, StopCause};
use rekindle_documents::Citation;
use rekindle_engine::{Event, Logprobs};
use serde::Serialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use crate::generation::{ChatLogprobs, Choice, Speller};

pub struct ChatChoice {
    parser: ReplyParser,
    /// These two hold what has not been given out yet.
    events: Vec<ChatEvent>,
    logprobs: Vec<(u32, Logprobs)>,
    include_reasoning: bool,
    /// Under a grammar, it is at least the start of a valid one.
    shows_cut_call: bool,
    role_sent: bool,
    calls_sent: usize,
}

#[derive(Serialize)]
pub struct Whole {
    index: usize,
    message: Value,
    logprobs: Option<ChatLogprobs>,
    finish_reason: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    sources: Option<Vec<Citation>>,
}

#[derive(Serialize)]
pub struct Chunk {
    index: usize,
    delta: Value,
    logprobs: Option<ChatLogprobs>,
    finish_reason: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    sources: Option<Vec<Citation>>,
}

impl Chunk {
    fn new(index: usize, delta: Value) -> Self {
        Self { index, delta, logprobs: None, finish_reason: None, sources: None }
    }
}

impl ChatChoice {
    pub fn new(parser: ReplyParser, include_reasoning: bool, shows_cut_call: bool) -> Self {
        Self {
            parser,
            events: Vec::new(),
            logprobs: Vec::new(),
            include_reasoning,
            shows_cut_call,
            role_sent: false,
            calls_sent: 0,
        }
    }

    fn chunk(&mut self, index: usize, event: ChatEvent) -> Option<Chunk> {
        let delta = match event {
            ChatEvent::Prefill(_) => return None,
            ChatEvent::Reasoning(text) => json!({"reasoning": text, "reasoning_content": text}),
            ChatEvent::Text(text) => json!({"content": text}),
            ChatEvent::Call { id, name } => {
                let mut call = tool_call(id, name, String::new());
                call["index"] = self.calls_sent.into();
                self.calls_sent += 1;
                json!({"tool_calls": [call]})
            }
            ChatEvent::Arguments(text) => {
                json!({"tool_calls": [{"index": self.calls_sent - 1, "function": {"arguments": text}}]})
            }
            ChatEvent::Finished(Outcome { stop, sources, .. }) => {
                return Some(Chunk {
                    finish_reason: Some(finish_reason(&stop)),
                    sources,
                    ..Chunk::new(index, json!({}))
                });
            }
        };
        Some(Chunk::new(index, delta))
    }
}

impl Choice for ChatChoice {
    const ID_PREFIX: &'static str = "chatcmpl-";
    const WHOLE_OBJECT: &'static str = "chat.completion";
    const CHUNK_OBJECT: &'static str = "chat.completion.chunk";
    const TELLS_PROMPT: bool = false;
    type Whole = Whole;
    type Chunk = Chunk;

    fn push(&mut self, event: Event, _: &Speller) {
        let events = self.parser.push(&event).into_iter();
        self.events.extend(events.filter(|event| self.include_reasoning || !matches!(event, ChatEvent::Reasoning(_))));
        if let Event::Token(token) = event {
            self.logprobs.extend(token.logprobs.map(|logprobs| (token.id, logprobs)));
        }
    }

    fn take_chunks(&mut self, index: usize, speller: &Speller) -> Vec<Chunk> {
        let chunk = |delta| Chunk::new(index, delta);
        let mut chunks =
            Vec::from_iter(take(&mut self.events).into_iter().filter_map(|event| self.chunk(index, event)));
        if let Some(logprobs) = ChatLogprobs::of(&take(&mut self.logprobs), speller) {
            match chunks.last_mut() {
                Some(last) => last.logprobs = Some(logprobs),
                None => chunks.push(Chunk { logprobs: Some(logprobs), ..chunk(json!({})) }),
            }
        }
        // The role waits for the first token, because load generators time the first chunk.
        if !self.role_sent && !chunks.is_empty() {
            self.role_sent = true;
            chunks.insert(0, chunk(json!({"role": "assistant", "content": ""})));
        }
        chunks
    }

    fn into_whole(self, index: usize, speller: &Speller) -> Whole {
        let (mut reasoning, mut content, mut calls, mut finished) = (String::new(), String::new(), Vec::new(), None);
        let mut sources = None;
        for event in self.events {
            match event {
                ChatEvent::Prefill(_) => {}
                ChatEvent::Reasoning(text) => reasoning += &text,
                ChatEvent::Text(text) => content += &text,
                ChatEvent::Call { id, name } => calls.push((id, name, String::new())),
                ChatEvent::Arguments(text) => calls.last_mut().expect("arguments follow their call").2 += &text,
                ChatEvent::Finished(outcome) => {
                    (finished, sources) = (Some(finish_reason(&outcome.stop)), outcome.sources)
                }
            }
        }
        let is_cut = |call: &mut (_, _, String)| serde_json::from_str::<IgnoredAny>(&call.2).is_err();
        calls.pop_if(|call| finished != Some("tool_calls") && !self.shows_cut_call && is_cut(call));
        let content = (calls.is_empty() || !content.is_empty()).then_some(content);
        let mut message = json!({"role": "assistant", "content": content, "refusal": null});
        if !reasoning.is_empty() {
            message["reasoning"] = reasoning.as_str().into();
            message["reasoning_content"] = reasoning.into();
        }
        if !calls.is_empty() {
            message["tool_calls"] =
                calls.into_iter().map(|(id, name, arguments)| tool_call(id, name, arguments)).collect();
        }
        Whole { index, message, logprobs: ChatLogprobs::of(&self.logprobs, speller), finish_reason: finished, sources }
    }
}

fn tool_call(id: String, name: String, arguments: String) -> Value {
    json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}})
}

fn finish_reason(stop: &StopCause) -> &'static str {
    match stop {
        StopCause::EndOfTurn | StopCause::StopString(_) | StopCause::StopToken(_) => "stop",
        StopCause::ToolCalls => "tool_calls",
        StopCause::Length => "length",
    }
}
