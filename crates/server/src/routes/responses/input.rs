//! Reads a request's `input` into items.

use std::sync::Arc;

use axum::http::StatusCode;
use rekindle_chat::ShapeLimit;
use serde::Deserialize;

use crate::error::{ApiError, Result};
use crate::media::{TEXT_ONLY, is_media_key};
use crate::responses::{Item, ItemKind, ItemRole, ResponseStore, ToolName, WireTool, read_tools, readable_reasoning};
use crate::wire::TextOr;

/// A message may be split into reasoning, text and calls, so there may be more items than a conversation has messages.
const MAX_ITEMS: usize = 65_536;
const ITEM_TYPES: &str = "message, reasoning, function_call, function_call_output, custom_tool_call, \
                          custom_tool_call_output, additional_tools or item_reference";

pub type WireInput = TextOr<Vec<WireItem>>;
type Content = TextOr<Vec<Part>>;

/// The fields of every type of item. Unlike a tagged enum, this keeps the path of an error, and `type` may be absent.
#[derive(Deserialize)]
#[serde(expecting = "an item object")]
pub struct WireItem {
    r#type: Option<String>,
    id: Option<String>,
    role: Option<ItemRole>,
    content: Option<Content>,
    summary: Option<Content>,
    encrypted_content: Option<String>,
    call_id: Option<String>,
    namespace: Option<String>,
    name: Option<String>,
    arguments: Option<String>,
    input: Option<String>,
    output: Option<Content>,
    tools: Option<Vec<WireTool>>,
}

#[derive(Deserialize)]
#[serde(expecting = "a content part object")]
struct Part {
    r#type: String,
    text: Option<String>,
    refusal: Option<String>,
}

/// Looks up the items that a request refers to by id.
pub struct References<'a> {
    pub store: &'a ResponseStore,
    pub cache_salt: Option<&'a str>,
    /// A reference is short and its item may be long, so the items count as if the body held them.
    pub bytes_left: usize,
}

pub fn read_input(input: WireInput, mut references: References) -> Result<Vec<Arc<Item>>> {
    let items = match input {
        TextOr::Text(text) => return Ok(vec![Arc::new(Item::new(ItemKind::Message(ItemRole::User), text))]),
        TextOr::Other(items) => items,
    };
    if items.len() > MAX_ITEMS {
        return Err(ApiError::invalid("input", format!("may have at most {MAX_ITEMS} items")));
    }
    let read = |(index, item): (usize, WireItem)| item.read(&format!("input[{index}]"), &mut references);
    items.into_iter().enumerate().map(read).collect()
}

impl WireItem {
    fn read(self, path: &str, references: &mut References) -> Result<Arc<Item>> {
        let missing = |field: &str| ApiError::invalid(format!("{path}.{field}"), "is required");
        let text_of = |content: Option<Content>, field: &str| {
            content.map(|content| joined(content, &format!("{path}.{field}"))).transpose()
        };
        let is_bare_id = self.id.is_some() && self.role.is_none() && self.content.is_none();
        let item_type = self.r#type.as_deref().unwrap_or(if is_bare_id { "item_reference" } else { "message" });
        let is_custom = item_type.starts_with("custom_");
        let (kind, text) = match item_type {
            "item_reference" => return references.resolve(&self.id.ok_or_else(|| missing("id"))?, path),
            "message" => (
                ItemKind::Message(self.role.ok_or_else(|| missing("role"))?),
                text_of(self.content, "content")?.ok_or_else(|| missing("content"))?,
            ),
            "reasoning" => {
                let encrypted = self.encrypted_content.as_deref().and_then(readable_reasoning).map(str::to_owned);
                let texts = [text_of(self.content, "content")?, encrypted, text_of(self.summary, "summary")?];
                (ItemKind::Reasoning, texts.into_iter().flatten().find(|text| !text.is_empty()).unwrap_or_default())
            }
            "function_call" | "custom_tool_call" => {
                let call_id = self.call_id.ok_or_else(|| missing("call_id"))?;
                let tool = ToolName { namespace: self.namespace, name: self.name.ok_or_else(|| missing("name"))? };
                let (field, text) = if is_custom { ("input", self.input) } else { ("arguments", self.arguments) };
                let text = text.ok_or_else(|| missing(field))?;
                if !is_custom {
                    let too_complex = |reason| ApiError::invalid(format!("{path}.arguments"), reason);
                    ShapeLimit::default().check(text.as_bytes()).map_err(too_complex)?;
                }
                (ItemKind::Call { call_id, tool, is_custom }, text)
            }
            "function_call_output" | "custom_tool_call_output" => (
                ItemKind::CallOutput { call_id: self.call_id.ok_or_else(|| missing("call_id"))?, is_custom },
                text_of(self.output, "output")?.ok_or_else(|| missing("output"))?,
            ),
            "additional_tools" => {
                let tools = read_tools(self.tools.ok_or_else(|| missing("tools"))?, &format!("{path}.tools"))?;
                (ItemKind::AdditionalTools(tools), String::new())
            }
            other => {
                return Err(ApiError::invalid(format!("{path}.type"), format!("must be {ITEM_TYPES}, not {other:?}")));
            }
        };
        let item = Item::new(kind, text);
        Ok(Arc::new(Item { id: self.id.unwrap_or(item.id), ..item }))
    }
}

/// The text of the content at `path`. Its parts are joined as those of a chat message are.
fn joined(content: Content, path: &str) -> Result<String> {
    let parts = match content {
        TextOr::Text(text) => return Ok(text),
        TextOr::Other(parts) => parts,
    };
    let text = |(index, part): (usize, Part)| {
        let invalid = |field: &str, reason: &str| ApiError::invalid(format!("{path}[{index}].{field}"), reason);
        match part.r#type.as_str() {
            "input_text" | "output_text" | "reasoning_text" | "summary_text" | "text" => {
                part.text.ok_or_else(|| invalid("text", "is required"))
            }
            "refusal" => part.refusal.ok_or_else(|| invalid("refusal", "is required")),
            media if is_media_key(media) || media == "input_file" => {
                Err(invalid("type", &format!("is {media:?}, which {TEXT_ONLY}")))
            }
            other => Err(invalid("type", &format!("must be input_text or output_text, not {other:?}"))),
        }
    };
    Ok(parts.into_iter().enumerate().map(text).collect::<Result<Vec<_>>>()?.join("\n"))
}

impl References<'_> {
    fn resolve(&mut self, id: &str, path: &str) -> Result<Arc<Item>> {
        let Some(item) = self.store.item(id, self.cache_salt)? else {
            let message = format!("no stored response has an item {id:?} in its output; send the item itself");
            return Err(
                ApiError::new(StatusCode::NOT_FOUND, "item_not_found", message).with_param(format!("{path}.id"))
            );
        };
        let too_large = || ApiError::invalid("input", "refers to more text than --max-body allows");
        self.bytes_left = self.bytes_left.checked_sub(item.text.len()).ok_or_else(too_large)?;
        Ok(item)
    }
}
