//! Gathers a reply's items, and says in the protocol's events how each of them starts, grows and ends.

use serde::de::IgnoredAny;
use serde_json::{Value, json};

use crate::responses::{Item, ItemKind, ItemRole, Status};

/// An event's type after `response.`, and its own fields.
pub type ItemEvent = (String, Value);

/// Only the last item may be in progress.
#[derive(Default)]
pub struct Output {
    pub items: Vec<Item>,
    events: Vec<ItemEvent>,
}

impl Output {
    /// The events since the last call.
    pub fn take_events(&mut self) -> Vec<ItemEvent> {
        std::mem::take(&mut self.events)
    }

    pub fn push_text(&mut self, text: &str) {
        if !matches!(self.open_item(), Some(Item { kind: ItemKind::Message(_), .. })) {
            self.open(ItemKind::Message(ItemRole::Assistant));
        }
        self.extend(text);
    }

    pub fn push_reasoning(&mut self, text: &str) {
        if !matches!(self.open_item(), Some(Item { kind: ItemKind::Reasoning, .. })) {
            self.open(ItemKind::Reasoning);
        }
        self.extend(text);
    }

    /// Completes the open item, and starts another.
    pub fn open(&mut self, kind: ItemKind) {
        self.close(Status::Completed);
        let item = Item { status: Status::InProgress, ..Item::new(kind, String::new()) };
        let (announced, part) = (item.to_json(), item.part());
        self.items.push(item);
        self.item_event("output_item.added", announced);
        if let Some(part) = part {
            self.content_event("content_part.added".to_owned(), "part", part);
        }
    }

    /// Adds to the open item.
    pub fn extend(&mut self, text: &str) {
        let Some(item) = self.open_item() else { return };
        item.text.push_str(text);
        let (topic, _) = vocabulary(&item.kind);
        self.content_event(format!("{topic}.delta"), "delta", text.into());
    }

    pub fn ends_in_call(&self) -> bool {
        matches!(self.items.last(), Some(Item { kind: ItemKind::Call { .. }, .. }))
    }

    /// `was_cut` says that the reply ended before the model was done with its last item.
    pub fn finish(&mut self, was_cut: bool) {
        // Agents take a finished response with neither a message nor a call for a fault, and ask again.
        if !was_cut && self.items.iter().all(|item| matches!(item.kind, ItemKind::Reasoning)) {
            self.open(ItemKind::Message(ItemRole::Assistant));
        }
        let ends_in_whole_call = self.open_item().is_some_and(|item| {
            let is_function_call = matches!(item.kind, ItemKind::Call { is_custom: false, .. });
            is_function_call && serde_json::from_str::<IgnoredAny>(&item.text).is_ok()
        });
        self.close(if was_cut && !ends_in_whole_call { Status::Incomplete } else { Status::Completed });
    }

    fn close(&mut self, status: Status) {
        let Some(item) = self.open_item() else { return };
        item.status = status;
        item.text.shrink_to_fit();
        let ((topic, field), text, part, whole) =
            (vocabulary(&item.kind), json!(item.text), item.part(), item.to_json());
        self.content_event(format!("{topic}.done"), field, text);
        if let Some(part) = part {
            self.content_event("content_part.done".to_owned(), "part", part);
        }
        self.item_event("output_item.done", whole);
    }

    fn open_item(&mut self) -> Option<&mut Item> {
        self.items.last_mut().filter(|item| item.status == Status::InProgress)
    }

    fn item_event(&mut self, name: &str, item: Value) {
        self.events.push((name.to_owned(), json!({"output_index": self.items.len() - 1, "item": item})));
    }

    /// An event about what the last item holds.
    fn content_event(&mut self, name: String, field: &str, value: Value) {
        let index = self.items.len() - 1;
        let item = &self.items[index];
        let mut fields = json!({"item_id": item.id, "output_index": index, field: value});
        if !matches!(item.kind, ItemKind::Call { .. }) {
            fields["content_index"] = 0.into();
        }
        if name.starts_with("output_text") {
            fields["logprobs"] = json!([]);
        }
        self.events.push((name, fields));
    }
}

/// The name of an item's `delta` and `done` events, and the field in which the latter has the whole text.
fn vocabulary(kind: &ItemKind) -> (&'static str, &'static str) {
    match kind {
        ItemKind::Reasoning => ("reasoning_text", "text"),
        ItemKind::Call { is_custom: false, .. } => ("function_call_arguments", "arguments"),
        ItemKind::Call { is_custom: true, .. } => ("custom_tool_call_input", "input"),
        _ => ("output_text", "text"),
    }
}
