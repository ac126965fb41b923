//! Gathers a reply's events into Anthropic's message, which is the same whether it is sent whole or streamed.

use rekindle_chat::{ChatEvent, Outcome, StopCause, Usage};
use rekindle_documents::Citation;
use serde::Serialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::signature;
use crate::wire::{cached_tokens_by_source, new_id};

pub struct MessageBuilder {
    id: String,
    model: String,
    pub omits_thinking: bool,
    pub blocks: Vec<Block>,
    /// `None` until the reply ends.
    stop: Option<StopCause>,
    /// Until the reply ends, no prompt token is known to be cached.
    usage: Usage,
    sources: Option<Vec<Citation>>,
}

pub enum Block {
    Thinking(String),
    Text(String),
    ToolUse { id: String, name: String, arguments: String },
}

/// `input` never passes through a [`Value`], which would round its numbers.
#[derive(Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum WireBlock<'a> {
    Thinking { thinking: &'a str, signature: String },
    Text { text: &'a str },
    ToolUse { id: &'a str, name: &'a str, input: &'a RawValue },
}

#[derive(Serialize)]
#[serde(tag = "type", rename = "message")]
pub struct WireMessage<'a> {
    id: &'a str,
    role: &'static str,
    model: &'a str,
    content: Vec<WireBlock<'a>>,
    #[serde(flatten)]
    stop: WireStop<'a>,
    #[serde(flatten)]
    totals: Value,
}

#[derive(Serialize)]
pub struct WireStop<'a> {
    stop_reason: Option<&'static str>,
    stop_sequence: Option<&'a str>,
}

impl MessageBuilder {
    pub fn new(model: &str, prompt_tokens: usize, omits_thinking: bool) -> Self {
        let usage = Usage { prompt_tokens, ..Usage::default() };
        Self {
            id: new_id("msg_"),
            model: model.to_owned(),
            omits_thinking,
            blocks: Vec::new(),
            stop: None,
            usage,
            sources: None,
        }
    }

    pub fn push(&mut self, event: ChatEvent) {
        match (event, self.blocks.last_mut()) {
            (ChatEvent::Reasoning(more), Some(Block::Thinking(text)))
            | (ChatEvent::Text(more), Some(Block::Text(text)))
            | (ChatEvent::Arguments(more), Some(Block::ToolUse { arguments: text, .. })) => text.push_str(&more),
            (ChatEvent::Reasoning(text), _) => self.blocks.push(Block::Thinking(text)),
            (ChatEvent::Text(text), _) => self.blocks.push(Block::Text(text)),
            (ChatEvent::Call { id, name }, _) => {
                self.blocks.push(Block::ToolUse { id, name, arguments: String::new() })
            }
            (ChatEvent::Finished(Outcome { stop, usage, sources }), _) => {
                (self.stop, self.usage, self.sources) = (Some(stop), usage, sources);
            }
            (ChatEvent::Prefill(_) | ChatEvent::Arguments(_), _) => {}
        }
    }

    /// A call whose arguments are not a whole JSON object is left out, since any `input` would be a guess.
    pub fn to_wire(&self) -> WireMessage<'_> {
        let content = self.blocks.iter().filter_map(|block| match block {
            Block::Thinking(text) => {
                let thinking = if self.omits_thinking { "" } else { text };
                Some(WireBlock::Thinking { thinking, signature: self.signature(text) })
            }
            Block::Text(text) => Some(WireBlock::Text { text }),
            Block::ToolUse { id, name, arguments } => {
                Some(WireBlock::ToolUse { id, name, input: as_object(arguments)? })
            }
        });
        let (id, model, content) = (&self.id, &self.model, content.collect());
        WireMessage { id, role: "assistant", model, content, stop: self.stop(), totals: self.totals() }
    }

    pub fn signature(&self, thinking: &str) -> String {
        signature::encode(if self.omits_thinking { thinking } else { "" })
    }

    pub fn stop(&self) -> WireStop<'_> {
        let is_broken_call =
            |block: &Block| matches!(block, Block::ToolUse { arguments, .. } if as_object(arguments).is_none());
        let (stop_reason, stop_sequence) = match &self.stop {
            None => (None, None),
            // Also at the end of the context, since pi fails on Anthropic's `model_context_window_exceeded`.
            Some(StopCause::Length) => (Some("max_tokens"), None),
            // After any other reason, agents repair the streamed arguments as best they can and run the call.
            Some(_) if self.blocks.iter().any(is_broken_call) => (Some("max_tokens"), None),
            Some(StopCause::StopString(text)) => (Some("stop_sequence"), Some(text.as_str())),
            Some(StopCause::ToolCalls) => (Some("tool_use"), None),
            Some(StopCause::EndOfTurn | StopCause::StopToken(_)) => (Some("end_turn"), None),
        };
        WireStop { stop_reason, stop_sequence }
    }

    /// `usage`, and what stands beside it.
    pub fn totals(&self) -> Value {
        let Usage { prompt_tokens, cached_tokens, hits, completion_tokens, reasoning_tokens } = self.usage;
        let mut totals = json!({
            "usage": {
                "input_tokens": prompt_tokens - cached_tokens,
                "cache_creation_input_tokens": 0,
                "cache_read_input_tokens": cached_tokens,
                "output_tokens": completion_tokens,
                "output_tokens_details": {"thinking_tokens": reasoning_tokens},
            },
            "cached_tokens_by_source": Value::from_iter(cached_tokens_by_source(cached_tokens, hits)),
        });
        if let Some(sources) = &self.sources {
            totals["sources"] = json!(sources);
        }
        totals
    }
}

fn as_object(arguments: &str) -> Option<&RawValue> {
    serde_json::from_str::<&RawValue>(arguments).ok().filter(|json| json.get().starts_with('{'))
}
