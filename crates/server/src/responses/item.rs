//! The items that make up a request's `input` and a response's `output`.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::id::unguessable_id;
use super::tool::{ToolDefinition, ToolName, tool_bytes};

/// Starts the `encrypted_content` of this server's reasoning items. The rest is plain text: `content` shows the same
/// text, and the field is filled only because some clients drop reasoning that lacks it.
const OWN_REASONING: &str = "rekindle:";

pub struct Item {
    pub id: String,
    pub status: Status,
    pub kind: ItemKind,
    /// A message, reasoning, a call's arguments or input, or a call's output.
    pub text: String,
    /// Set on the first item of a response that went on from a prefill.
    pub follows: Option<Prefill>,
}

/// The part of a reply in which a prefill ends.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Prefill {
    Reasoning,
    Answer,
}

pub enum ItemKind {
    Message(ItemRole),
    Reasoning,
    Call { call_id: String, tool: ToolName, is_custom: bool },
    CallOutput { call_id: String, is_custom: bool },
    AdditionalTools(Box<[ToolDefinition]>),
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum ItemRole {
    System,
    Developer,
    User,
    Assistant,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    InProgress,
    Completed,
    Incomplete,
}

impl Item {
    /// A completed item with a new id.
    pub fn new(kind: ItemKind, text: String) -> Self {
        let prefix = match kind {
            ItemKind::Message(_) => "msg",
            ItemKind::Reasoning => "rs",
            ItemKind::Call { is_custom: false, .. } => "fc",
            ItemKind::Call { is_custom: true, .. } => "ctc",
            ItemKind::CallOutput { is_custom: false, .. } => "fco",
            ItemKind::CallOutput { is_custom: true, .. } => "ctco",
            ItemKind::AdditionalTools(_) => "at",
        };
        Self { id: unguessable_id(prefix), status: Status::Completed, kind, text, follows: None }
    }

    /// About the memory that it takes.
    pub fn bytes(&self) -> usize {
        let of_kind = match &self.kind {
            ItemKind::Message(_) | ItemKind::Reasoning => 0,
            ItemKind::Call { call_id, tool, .. } => call_id.len() + tool.flattened().len(),
            ItemKind::CallOutput { call_id, .. } => call_id.len(),
            ItemKind::AdditionalTools(tools) => tool_bytes(tools),
        };
        size_of::<Self>() + self.id.len() + self.text.capacity() + of_kind
    }

    /// The one content part of a message or of reasoning.
    pub fn part(&self) -> Option<Value> {
        match self.kind {
            ItemKind::Message(ItemRole::Assistant) => {
                Some(json!({"type": "output_text", "text": self.text, "annotations": [], "logprobs": []}))
            }
            ItemKind::Message(_) => Some(json!({"type": "input_text", "text": self.text})),
            ItemKind::Reasoning => Some(json!({"type": "reasoning_text", "text": self.text})),
            _ => None,
        }
    }

    pub fn to_json(&self) -> Value {
        // A stream announces an item without its part, which the next event adds.
        let is_announced = self.status == Status::InProgress && self.text.is_empty();
        let content = Vec::from_iter(self.part().filter(|_| !is_announced));
        let mut item = match &self.kind {
            ItemKind::Message(role) => json!({"type": "message", "role": role, "content": content}),
            ItemKind::Reasoning => json!({"type": "reasoning", "summary": [], "content": content}),
            ItemKind::Call { call_id, tool, is_custom: false } => {
                json!({"type": "function_call", "call_id": call_id, "name": tool.name, "arguments": self.text})
            }
            ItemKind::Call { call_id, tool, is_custom: true } => {
                json!({"type": "custom_tool_call", "call_id": call_id, "name": tool.name, "input": self.text})
            }
            ItemKind::CallOutput { call_id, is_custom } => {
                let kind = if *is_custom { "custom_tool_call_output" } else { "function_call_output" };
                json!({"type": kind, "call_id": call_id, "output": self.text})
            }
            ItemKind::AdditionalTools(tools) => {
                json!({"type": "additional_tools", "role": ItemRole::Developer, "tools": tools})
            }
        };
        match &self.kind {
            ItemKind::Reasoning if self.status != Status::InProgress => {
                item["encrypted_content"] = format!("{OWN_REASONING}{}", self.text).into();
            }
            ItemKind::Call { tool: ToolName { namespace: Some(namespace), .. }, .. } => {
                item["namespace"] = namespace.as_str().into();
            }
            _ => {}
        }
        item["id"] = self.id.as_str().into();
        item["status"] = json!(self.status);
        item
    }
}

/// The text in an `encrypted_content`, unless another server wrote it.
pub fn readable_reasoning(encrypted_content: &str) -> Option<&str> {
    encrypted_content.strip_prefix(OWN_REASONING)
}
