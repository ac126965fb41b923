//! A message as Anthropic's server-sent events.

use axum::response::sse::Event;
use rekindle_chat::ChatEvent;
use serde_json::{Value, json};

use super::reply::{Block, MessageBuilder};
use crate::error::ApiError;
use crate::generation::EventWriter;

pub struct MessageStream {
    message: MessageBuilder,
}

impl MessageStream {
    pub fn new(message: MessageBuilder) -> Self {
        Self { message }
    }

    fn start_block(&self, index: usize) -> Event {
        let empty_block = match &self.message.blocks[index] {
            Block::Thinking(_) => json!({"type": "thinking", "thinking": "", "signature": ""}),
            Block::Text(_) => json!({"type": "text", "text": ""}),
            Block::ToolUse { id, name, .. } => json!({"type": "tool_use", "id": id, "name": name, "input": {}}),
        };
        event(json!({"type": "content_block_start", "index": index, "content_block": empty_block}))
    }

    fn stop_block(&self, index: usize) -> Vec<Event> {
        let mut events = Vec::new();
        if let Block::Thinking(text) = &self.message.blocks[index] {
            let signature = self.message.signature(text);
            events.push(block_delta(index, json!({"type": "signature_delta", "signature": signature})));
        }
        events.push(event(json!({"type": "content_block_stop", "index": index})));
        events
    }

    fn stop_message(&self) -> [Event; 2] {
        let mut delta = self.message.totals();
        (delta["type"], delta["delta"]) = ("message_delta".into(), json!(self.message.stop()));
        [event(delta), event(json!({"type": "message_stop"}))]
    }
}

impl EventWriter for MessageStream {
    fn start(&mut self) -> Vec<Event> {
        vec![event(json!({"type": "message_start", "message": self.message.to_wire()}))]
    }

    fn push(&mut self, chat_event: ChatEvent) -> Vec<Event> {
        let delta = match &chat_event {
            ChatEvent::Reasoning(_) if self.message.omits_thinking => None,
            ChatEvent::Reasoning(text) => Some(json!({"type": "thinking_delta", "thinking": text})),
            ChatEvent::Text(text) => Some(json!({"type": "text_delta", "text": text})),
            ChatEvent::Arguments(text) => Some(json!({"type": "input_json_delta", "partial_json": text})),
            ChatEvent::Prefill(_) | ChatEvent::Call { .. } | ChatEvent::Finished(_) => None,
        };
        let is_finished = matches!(chat_event, ChatEvent::Finished(_));
        let was_open = self.message.blocks.len().checked_sub(1);
        self.message.push(chat_event);
        let open = self.message.blocks.len().checked_sub(1);

        let mut events = Vec::new();
        if let Some(index) = was_open.filter(|_| open != was_open || is_finished) {
            events.extend(self.stop_block(index));
        }
        events.extend(open.filter(|_| open != was_open).map(|index| self.start_block(index)));
        events.extend(open.zip(delta).map(|(index, delta)| block_delta(index, delta)));
        if is_finished {
            events.extend(self.stop_message());
        }
        events
    }

    fn keep_alive(&mut self) -> Event {
        event(json!({"type": "ping"}))
    }

    fn fail(&mut self, error: ApiError) -> Vec<Event> {
        vec![event(error.anthropic_body())]
    }
}

fn block_delta(index: usize, delta: Value) -> Event {
    event(json!({"type": "content_block_delta", "index": index, "delta": delta}))
}

/// An event is named after the `type` in its data.
fn event(data: Value) -> Event {
    Event::default().event(data["type"].as_str().unwrap_or_default()).data(data.to_string())
}
