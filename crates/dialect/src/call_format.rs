//! The formats of tool calls that the server reads and enforces.

use serde_json::json;

pub const CALL_OPEN: &str = "<tool_call>";
pub const CALL_CLOSE: &str = "</tool_call>";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum CallFormat {
    /// `<tool_call>{"name": …, "arguments": {…}}</tool_call>`, anywhere in a reply.
    Hermes,
    /// A reply that is `{"name": …, "parameters": {…}}`.
    Llama,
}

impl CallFormat {
    /// A call's JSON up to its arguments.
    pub fn head(self, name: &str) -> String {
        let key = match self {
            Self::Hermes => "arguments",
            Self::Llama => "parameters",
        };
        format!(r#"{{"name": {}, "{key}": "#, json!(name))
    }
}
