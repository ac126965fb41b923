//! Anthropic's messages and their content blocks, read as the conversation layer's messages.

use rekindle_chat::{Call, Message, Role};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::value::RawValue;

use super::signature;
use crate::error::{ApiError, Result};
use crate::media::{TEXT_ONLY, is_media_key};
use crate::wire::TextOr;

pub type Content = TextOr<Vec<Block>>;

#[derive(Deserialize)]
#[serde(expecting = "a message object")]
pub struct WireMessage {
    role: String,
    content: Content,
    /// When a system message stops being shown to the model.
    clear_at: Option<String>,
    tool_calls: Option<IgnoredAny>,
}

/// The fields of every type of block. A tagged enum would buffer `input`, and so lose the digits of its numbers.
#[derive(Default, Deserialize)]
#[serde(expecting = "a content block object")]
pub struct Block {
    r#type: String,
    text: Option<String>,
    thinking: Option<String>,
    signature: Option<String>,
    id: Option<String>,
    name: Option<String>,
    input: Option<Box<RawValue>>,
    tool_use_id: Option<String>,
    content: Option<Content>,
    is_error: Option<bool>,
    tool_name: Option<String>,
    source: Option<TextOr<DocumentSource>>,
    title: Option<String>,
    context: Option<String>,
    citations: Option<serde_json::Value>,
}

#[derive(Deserialize)]
#[serde(expecting = "an object")]
struct DocumentSource {
    r#type: String,
    data: Option<String>,
    content: Option<Content>,
}

pub fn read_conversation(system: Option<Content>, wire_messages: Vec<WireMessage>) -> Result<Vec<Message>> {
    if wire_messages.is_empty() {
        return Err(ApiError::invalid("messages", "must have at least one entry"));
    }
    let system = system.map(|system| text_of(system, "system")).transpose()?.filter(|text| !text.is_empty());
    let mut messages = Vec::from_iter(system.map(|text| Message::new(Role::System, text)));
    let last_user_index = wire_messages.iter().rposition(|message| message.role == "user");
    for (index, WireMessage { role, content, clear_at, tool_calls }) in wire_messages.into_iter().enumerate() {
        let path = format!("messages[{index}].content");
        if tool_calls.is_some() {
            let reason = "belongs to chat completions; send tool_use blocks in content";
            return Err(ApiError::invalid(format!("messages[{index}].tool_calls"), reason));
        }
        match role.as_str() {
            "system" if clear_at.as_deref() == Some("next_user_message") && last_user_index > Some(index) => {}
            "system" => messages.push(Message::new(Role::System, text_of(content, &path)?)),
            "user" => add_user_content(&mut messages, content, &path)?,
            "assistant" => add_assistant_content(open_turn(&mut messages, Role::Assistant), content, &path)?,
            _ => return Err(ApiError::invalid(format!("messages[{index}].role"), "must be user, assistant or system")),
        }
    }
    Ok(messages)
}

/// The message to which more content of `role` is added. Consecutive messages of one role are one turn.
fn open_turn(messages: &mut Vec<Message>, role: Role) -> &mut Message {
    if messages.last().is_none_or(|last| last.role != role) {
        messages.push(Message::new(role, ""));
    }
    messages.last_mut().expect("it was there, or has been pushed")
}

fn add_user_content(messages: &mut Vec<Message>, content: Content, path: &str) -> Result<()> {
    if matches!(&content, TextOr::Other(blocks) if blocks.is_empty()) {
        return Err(ApiError::invalid(path, "is empty"));
    }
    for (block, path) in blocks(content, path) {
        if block.r#type == "tool_result" {
            messages.push(block.into_tool_result(&path)?);
        } else {
            add_line(&mut open_turn(messages, Role::User).content, &block.into_text(&path)?);
        }
    }
    Ok(())
}

fn add_assistant_content(turn: &mut Message, content: Content, path: &str) -> Result<()> {
    for (block, path) in blocks(content, path) {
        match block.r#type.as_str() {
            "tool_use" => turn.tool_calls.push(block.into_call(&path)?),
            "thinking" => {
                let shown = Some(required(block.thinking, &path, "thinking")?).filter(|text| !text.is_empty());
                if let Some(text) = shown.or_else(|| signature::omitted_thinking(&block.signature?)) {
                    add_line(turn.reasoning.get_or_insert_default(), &text);
                }
            }
            // Only Anthropic's servers can read it.
            "redacted_thinking" => {}
            _ => add_line(&mut turn.content, &block.into_text(&path)?),
        }
    }
    Ok(())
}

/// Each block with its path. A string is one text block.
fn blocks(content: Content, path: &str) -> impl Iterator<Item = (Block, String)> {
    let blocks = match content {
        TextOr::Text(text) => vec![Block { r#type: "text".to_owned(), text: Some(text), ..Block::default() }],
        TextOr::Other(blocks) => blocks,
    };
    blocks.into_iter().enumerate().map(move |(index, block)| (block, format!("{path}[{index}]")))
}

fn text_of(content: Content, path: &str) -> Result<String> {
    let texts: Result<Vec<_>> = blocks(content, path).map(|(block, path)| block.into_text(&path)).collect();
    Ok(texts?.join("\n"))
}

fn add_line(text: &mut String, line: &str) {
    if !text.is_empty() {
        text.push('\n');
    }
    text.push_str(line);
}

fn required<T>(value: Option<T>, path: &str, field: &str) -> Result<T> {
    value.ok_or_else(|| ApiError::invalid(format!("{path}.{field}"), "is required"))
}

impl Block {
    fn into_text(self, path: &str) -> Result<String> {
        let reason = match self.r#type.as_str() {
            "text" => return required(self.text, path, "text"),
            "document" => return self.into_document(path),
            // A tool search found this tool. Its definition is in the prompt already.
            "tool_reference" => return required(self.tool_name, path, "tool_name"),
            "tool_result" => "belongs only in a user message",
            "tool_use" | "thinking" | "redacted_thinking" => "belongs only in an assistant message",
            kind if is_media_key(kind) => TEXT_ONLY,
            _ => "is not supported; send its content as a text block",
        };
        Err(ApiError::invalid(format!("{path}.type"), format!("is {:?}, which {reason}", self.r#type)))
    }

    fn into_document(self, path: &str) -> Result<String> {
        if self.citations.is_some_and(|citations| citations["enabled"] == true) {
            return Err(ApiError::invalid(format!("{path}.citations"), "is not supported; leave it out"));
        }
        let (source, path) = (required(self.source, path, "source")?, format!("{path}.source"));
        let TextOr::Other(source) = source else { return Err(ApiError::invalid(path, "must be an object")) };
        let text = match source.r#type.as_str() {
            "text" => required(source.data, &path, "data")?,
            "content" => text_of(required(source.content, &path, "content")?, &format!("{path}.content"))?,
            kind => {
                let reason =
                    format!("is {kind:?}, but the server fetches no document; send a source of type text or base64");
                return Err(ApiError::invalid(format!("{path}.type"), reason));
            }
        };
        Ok(Vec::from_iter([self.title, self.context, Some(text)].into_iter().flatten()).join("\n"))
    }

    fn into_call(self, path: &str) -> Result<Call> {
        let input = required(self.input, path, "input")?;
        if !input.get().starts_with('{') {
            return Err(ApiError::invalid(format!("{path}.input"), "must be an object"));
        }
        Ok(Call::from_object(required(self.id, path, "id")?, required(self.name, path, "name")?, &input))
    }

    fn into_tool_result(self, path: &str) -> Result<Message> {
        let text = self.content.map(|content| text_of(content, &format!("{path}.content"))).transpose()?;
        // Chat templates have no mark for a call that failed, so the text has to say it.
        let mark = if self.is_error == Some(true) { "Error: " } else { "" };
        let call_id = required(self.tool_use_id, path, "tool_use_id")?;
        Ok(Message::tool_result(call_id, [mark, &text.unwrap_or_default()].concat()))
    }
}
