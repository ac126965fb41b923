//! OpenAI's messages, checked and read.

use std::collections::BTreeMap;

use rekindle_chat::{Call, Message, Role};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::value::RawValue;

use crate::error::{ApiError, Result};
use crate::media::{TEXT_ONLY, is_media_key};
use crate::wire::TextOr;

#[derive(Deserialize)]
#[serde(expecting = "a message object")]
pub struct WireMessage {
    role: String,
    content: Option<TextOr<Vec<Part>>>,
    name: Option<String>,
    refusal: Option<String>,
    /// vLLM's name, and its older one that DeepSeek and llama-server use.
    reasoning: Option<String>,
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
    arguments: Option<Box<RawValue>>,
}

pub fn read_messages(messages: Vec<WireMessage>) -> Result<Vec<Message>> {
    messages.into_iter().enumerate().map(|(index, message)| message.read(index)).collect()
}

impl WireMessage {
    fn read(self, index: usize) -> Result<Message> {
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
        for (at, call) in self.tool_calls.into_iter().flatten().enumerate() {
            if role != Role::Assistant {
                return Err(invalid("tool_calls", "belongs only in an assistant message"));
            }
            let not_json = || invalid(&format!("tool_calls[{at}].function.arguments"), "must be a string or an object");
            tool_calls.push(call.read().ok_or_else(not_json)?);
        }
        let Self { name, reasoning, reasoning_content, tool_call_id, .. } = self;
        Ok(Message { role, content, name, reasoning: reasoning.or(reasoning_content), tool_calls, tool_call_id })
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

impl WireCall {
    /// OpenAI sends the arguments as JSON in a string, and Ollama as an object.
    fn read(self) -> Option<Call> {
        let (id, WireFunction { name, arguments }) = (self.id.unwrap_or_default(), self.function);
        match arguments {
            None => Some(Call::new(id, name, "")),
            Some(object) if object.get().starts_with('{') => Some(Call::from_object(id, name, &object)),
            Some(text) => serde_json::from_str::<String>(text.get()).ok().map(|text| Call::new(id, name, text)),
        }
    }
}
