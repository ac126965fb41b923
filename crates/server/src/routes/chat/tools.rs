//! OpenAI's fields about tools.

use rekindle_chat::{ChatRequest, Tool, ToolChoice};
use serde::Deserialize;

use crate::error::{ApiError, Result};
use crate::wire::{Object, TextOr};

#[derive(Deserialize)]
pub struct ToolFields {
    /// Kept as they came, because templates print them.
    tools: Option<Vec<Object>>,
    tool_choice: Option<TextOr<Selection>>,
    parallel_tool_calls: Option<bool>,
    functions: Option<Vec<serde::de::IgnoredAny>>,
}

#[derive(Deserialize)]
#[serde(expecting = "a string or an object")]
struct Selection {
    function: Option<Named>,
    allowed_tools: Option<AllowedTools>,
}

#[derive(Deserialize)]
#[serde(expecting = "an object")]
struct AllowedTools {
    mode: String,
    tools: Vec<Allowed>,
}

#[derive(Deserialize)]
#[serde(expecting = "an object")]
struct Allowed {
    function: Named,
}

#[derive(Deserialize)]
#[serde(expecting = "an object")]
struct Named {
    name: String,
}

impl ToolFields {
    /// Puts them into `request`.
    pub fn read(self, request: ChatRequest) -> Result<ChatRequest> {
        if self.functions.is_some_and(|functions| !functions.is_empty()) {
            return Err(ApiError::invalid("functions", "is not supported; send them as tools"));
        }
        let unknown_mode = || ApiError::invalid("tool_choice", "must be none, auto, required or a function");
        let tool_choice = match self.tool_choice {
            None => ToolChoice::Auto,
            Some(TextOr::Text(mode)) => ToolChoice::from_mode(&mode).ok_or_else(unknown_mode)?,
            Some(TextOr::Other(Selection { function: Some(function), .. })) => ToolChoice::Named(function.name),
            Some(TextOr::Other(Selection { allowed_tools: Some(AllowedTools { mode, tools }), .. })) => {
                let names = tools.into_iter().map(|tool| tool.function.name).collect();
                ToolChoice::from_mode(&mode).ok_or_else(unknown_mode)?.among(names)
            }
            Some(TextOr::Other(_)) => return Err(ApiError::invalid("tool_choice.function", "is required")),
        };
        let tools = self.tools.into_iter().flatten().map(|tool| Tool::from_definition(tool.into())).collect();
        Ok(ChatRequest { tools, tool_choice, parallel_tool_calls: self.parallel_tool_calls, ..request })
    }
}
