//! OpenAI's messages, checked and put in the form that chat templates expect.

use std::collections::BTreeMap;

use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::body::ShapeLimit;
use crate::error::{ApiError, Result};
use crate::media::{TEXT_ONLY, is_media_key};
use crate::wire::{Object, TextOr};

const MAX_MESSAGES: usize = 16_384;

#[derive(Deserialize)]
#[serde(expecting = "a message object")]
pub struct WireMessage {
    role: String,
    content: Option<TextOr<Vec<Part>>>,
    name: Option<String>,
    refusal: Option<String>,
    reasoning_content: Option<String>,
    tool_calls: Option<Vec<WireCall>>,
    tool_call_id: Option<String>,
    /// Ollama's.
    images: Option<Vec<IgnoredAny>>,
    /// OpenAI's reference to an earlier spoken reply.
    audio: Option<IgnoredAny>,
}

#[derive(Deserialize)]
#[serde(expecting = "a content part object")]
struct Part {
    r#type: Option<String>,
    text: Option<String>,
    refusal: Option<String>,
    /// vLLM takes media under their key alone, without a `type`.
    #[serde(flatten)]
    others: BTreeMap<String, Option<IgnoredAny>>,
}

#[derive(Deserialize)]
#[serde(expecting = "a tool call object")]
struct WireCall {
    id: Option<String>,
    function: WireFunction,
}

#[derive(Deserialize)]
#[serde(expecting = "an object")]
struct WireFunction {
    name: String,
    arguments: Option<TextOr<Object>>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    System,
    #[default]
    User,
    Assistant,
    Tool,
}

/// Templates test whether a key is there, so what is absent is left out.
#[derive(Default, Serialize)]
pub struct Message {
    pub role: Role,
    pub content: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reasoning_content: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub tool_calls: Vec<Call>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tool_call_id: Option<String>,
}

#[derive(Serialize)]
#[serde(tag = "type", rename = "function")]
pub struct Call {
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<String>,
    pub function: Invocation,
}

#[derive(Serialize)]
pub struct Invocation {
    pub name: String,
    pub arguments: Value,
}

pub fn read_messages(messages: Vec<WireMessage>) -> Result<Vec<Message>> {
    if !(1..=MAX_MESSAGES).contains(&messages.len()) {
        return Err(ApiError::invalid("messages", format!("must have 1 to {MAX_MESSAGES} entries")));
    }
    let mut limit = ShapeLimit::default();
    messages.into_iter().enumerate().map(|(index, message)| message.read(index, &mut limit)).collect()
}

pub fn as_json(messages: Vec<Message>) -> Vec<Value> {
    messages.into_iter().map(|message| json!(message)).collect()
}

impl WireMessage {
    fn read(self, index: usize, limit: &mut ShapeLimit) -> Result<Message> {
        let invalid = |field: &str, reason: &str| ApiError::invalid(format!("messages[{index}].{field}"), reason);
        let role = match self.role.as_str() {
            "system" | "developer" => Role::System,
            "user" => Role::User,
            "assistant" => Role::Assistant,
            "tool" => Role::Tool,
            _ => return Err(invalid("role", "must be system, developer, user, assistant or tool")),
        };
        let media = [("images", self.images.is_some_and(|images| !images.is_empty())), ("audio", self.audio.is_some())];
        if let Some((field, _)) = media.into_iter().find(|&(_, is_there)| is_there) {
            return Err(invalid(field, TEXT_ONLY));
        }
        let content = match self.content {
            Some(TextOr::Text(text)) => text,
            Some(TextOr::Other(parts)) => {
                let text = |(at, part): (usize, Part)| {
                    part.text().map_err(|(field, reason)| invalid(&format!("content[{at}].{field}"), &reason))
                };
                parts.into_iter().enumerate().map(text).collect::<Result<Vec<_>>>()?.join("\n")
            }
            None if role == Role::Assistant => self.refusal.unwrap_or_default(),
            None => return Err(invalid("content", "is required")),
        };

        let mut tool_calls = Vec::new();
        for (at, WireCall { id, function }) in self.tool_calls.into_iter().flatten().enumerate() {
            if role != Role::Assistant {
                return Err(invalid("tool_calls", "belongs only in an assistant message"));
            }
            let arguments = arguments(function.arguments, limit)
                .map_err(|reason| invalid(&format!("tool_calls[{at}].function.arguments"), &reason))?;
            tool_calls.push(Call { id, function: Invocation { name: function.name, arguments } });
        }
        let Self { name, reasoning_content, tool_call_id, .. } = self;
        Ok(Message { role, content, name, reasoning_content, tool_calls, tool_call_id })
    }
}

impl Part {
    /// Its text, or the field at fault and the reason.
    fn text(self) -> Result<String, (String, String)> {
        let media = self.others.into_iter().find(|(key, value)| value.is_some() && is_media_key(key));
        match (self.r#type.as_deref(), media) {
            (Some("text" | "refusal") | None, Some((key, _))) => Err((key, TEXT_ONLY.into())),
            (Some("text" | "refusal"), None) => self.text.or(self.refusal).ok_or(("text".into(), "is required".into())),
            (Some(kind), _) => Err(("type".into(), format!("is {kind:?}, but the model reads only text"))),
            (None, None) => Err(("type".into(), "is required".into())),
        }
    }
}

/// OpenAI sends arguments as JSON in a string, and templates want the object. Those of a call that was cut short stay
/// a string, so that an agent can go on from that mistake.
fn arguments(arguments: Option<TextOr<Object>>, limit: &mut ShapeLimit) -> Result<Value, String> {
    Ok(match arguments {
        Some(TextOr::Other(object)) => Value::Object(object),
        Some(TextOr::Text(text)) if !text.trim().is_empty() => {
            limit.check(text.as_bytes())?;
            serde_json::from_str(&text).map_or(Value::String(text), Value::Object)
        }
        _ => json!({}),
    })
}
