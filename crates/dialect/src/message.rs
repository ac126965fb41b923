//! One turn of a conversation. Its JSON is OpenAI's, and is also what a stored conversation holds.

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use serde_json::{Value, json};

use crate::json::compact;

/// A model sees a custom tool as a function with one string parameter of this name.
pub const CUSTOM_INPUT: &str = "input";
pub const MAX_NAME_BYTES: usize = 128;

/// Whether a tool's name may have it. Templates put a name into their markup without escaping it.
pub fn is_name_character(character: char) -> bool {
    character.is_alphanumeric() || "_-.:/".contains(character)
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    #[serde(alias = "developer")]
    System,
    #[default]
    User,
    Assistant,
    Tool,
}

/// Templates test whether a key is there, so what is absent is left out.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Message {
    pub role: Role,
    pub content: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    #[serde(rename = "reasoning_content", skip_serializing_if = "Option::is_none")]
    pub reasoning: Option<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tool_calls: Vec<Call>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tool_call_id: Option<String>,
}

/// An earlier call to a tool.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(from = "StoredCall", into = "StoredCall")]
pub struct Call {
    /// Empty if the client gave none.
    pub id: String,
    pub name: String,
    /// The text of a JSON object, unless the model broke it or was cut short.
    pub arguments: String,
}

#[derive(Serialize, Deserialize)]
struct StoredCall {
    #[serde(default, skip_serializing_if = "String::is_empty")]
    id: String,
    function: StoredFunction,
}

#[derive(Serialize, Deserialize)]
struct StoredFunction {
    name: String,
    /// Text, or an object in a context file of release 0.1.0.
    #[serde(default)]
    arguments: Value,
}

impl Message {
    pub fn new(role: Role, content: impl Into<String>) -> Self {
        Self { role, content: content.into(), ..Self::default() }
    }

    /// What the call with this id returned.
    pub fn tool_result(call_id: impl Into<String>, content: impl Into<String>) -> Self {
        Self { tool_call_id: Some(call_id.into()), ..Self::new(Role::Tool, content) }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.content.is_empty() && self.tool_calls.is_empty()
    }

    /// Adds to its content, after `separator` if it has some.
    pub(crate) fn append(&mut self, separator: &str, more: &str) {
        self.content.extend([if self.content.is_empty() { "" } else { separator }, more]);
    }
}

impl Call {
    /// A call whose `arguments` came as JSON in a string, as OpenAI sends them.
    pub fn new(id: impl Into<String>, name: impl Into<String>, arguments: impl Into<String>) -> Self {
        let arguments = Some(arguments.into()).filter(|text| !text.trim().is_empty());
        Self { id: id.into(), name: name.into(), arguments: arguments.unwrap_or_else(|| "{}".to_owned()) }
    }

    /// A call whose `arguments` came as part of the request's JSON, and so in the client's spacing.
    pub fn from_object(id: impl Into<String>, name: impl Into<String>, arguments: &RawValue) -> Self {
        Self::new(id, name, compact(arguments.get()))
    }

    /// A call to a custom tool.
    pub fn custom(id: impl Into<String>, name: impl Into<String>, input: &str) -> Self {
        Self::new(id, name, json!({CUSTOM_INPUT: input}).to_string())
    }
}

impl From<StoredCall> for Call {
    fn from(StoredCall { id, function: StoredFunction { name, arguments } }: StoredCall) -> Self {
        match arguments {
            Value::Null => Self::new(id, name, ""),
            Value::String(text) => Self::new(id, name, text),
            object => Self::new(id, name, object.to_string()),
        }
    }
}

impl From<Call> for StoredCall {
    fn from(Call { id, name, arguments }: Call) -> Self {
        Self { id, function: StoredFunction { name, arguments: arguments.into() } }
    }
}
