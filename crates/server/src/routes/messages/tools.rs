//! Anthropic's fields about tools.

use rekindle_chat::{ChatRequest, Tool, ToolChoice};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;

use crate::error::{ApiError, Result};

/// How the types start of the tools that a client runs, but whose schemas only Anthropic's models know.
const SCHEMALESS_CLIENT_TOOLS: [&str; 5] = ["bash_", "browser_", "computer_", "memory_", "text_editor_"];

#[derive(Deserialize)]
pub struct ToolFields {
    tools: Option<Vec<WireTool>>,
    tool_choice: Option<WireToolChoice>,
    /// OpenAI's, which gateways pass on.
    parallel_tool_calls: Option<bool>,
}

#[derive(Deserialize)]
#[serde(expecting = "a tool object")]
struct WireTool {
    r#type: Option<String>,
    name: Option<String>,
    description: Option<String>,
    input_schema: Option<Value>,
    input_examples: Option<Vec<Value>>,
    strict: Option<bool>,
    function: Option<IgnoredAny>,
}

#[derive(Deserialize)]
#[serde(expecting = "an object")]
struct WireToolChoice {
    r#type: String,
    name: Option<String>,
    disable_parallel_tool_use: Option<bool>,
}

impl ToolFields {
    /// Returns the index in `tools` of each tool that `request` got, since server tools are left out.
    pub fn read_into(self, request: &mut ChatRequest) -> Result<Vec<usize>> {
        let disables_parallel = self.tool_choice.as_ref().and_then(|choice| choice.disable_parallel_tool_use);
        request.parallel_tool_calls = disables_parallel.map(|disables| !disables).or(self.parallel_tool_calls);
        request.tool_choice = self.tool_choice.map_or(Ok(ToolChoice::Auto), WireToolChoice::read)?;

        let mut indexes = Vec::new();
        for (index, tool) in self.tools.into_iter().flatten().enumerate() {
            if let Some(tool) = tool.read(index, &request.tool_choice)? {
                request.tools.push(tool);
                indexes.push(index);
            }
        }
        Ok(indexes)
    }
}

impl WireTool {
    /// `None` for a tool that Anthropic's servers would run, such as web search. Agents offer those unasked.
    fn read(self, index: usize, choice: &ToolChoice) -> Result<Option<Tool>> {
        let invalid = |field: &str, reason: &str| ApiError::invalid(format!("tools[{index}].{field}"), reason);
        if self.function.is_some() {
            return Err(invalid("function", "belongs to chat completions; give the tool a name and an input_schema"));
        }
        let is_forced = matches!(choice, ToolChoice::Named(name) if self.name.as_ref() == Some(name));
        match self.r#type.as_deref() {
            None | Some("custom") => {}
            Some(_) if self.input_schema.is_some() => {}
            Some(kind) if SCHEMALESS_CLIENT_TOOLS.iter().any(|start| kind.starts_with(start)) => {
                let reason = format!("is {kind:?}, which this model does not know; give the tool an input_schema");
                return Err(invalid("type", &reason));
            }
            Some(kind) if is_forced => {
                return Err(invalid("type", &format!("is {kind:?}, a server tool, which this server cannot run")));
            }
            Some(_) => return Ok(None),
        }
        let name = self.name.ok_or_else(|| invalid("name", "is required"))?;
        let schema = self.input_schema.ok_or_else(|| invalid("input_schema", "is required"))?;
        let examples = self.input_examples.into_iter().flatten().map(|example| format!("Example input: {example}"));
        let description = self.description.into_iter().chain(examples).reduce(|text, line| text + "\n" + &line);
        Ok(Some(Tool::function(name, description, Some(schema), self.strict == Some(true))))
    }
}

impl WireToolChoice {
    fn read(self) -> Result<ToolChoice> {
        match (self.r#type.as_str(), self.name) {
            ("auto", _) => Ok(ToolChoice::Auto),
            ("none", _) => Ok(ToolChoice::None),
            ("any", _) => Ok(ToolChoice::Required),
            ("tool", Some(name)) => Ok(ToolChoice::Named(name)),
            ("tool", None) => Err(ApiError::invalid("tool_choice.name", "is required")),
            _ => Err(ApiError::invalid("tool_choice.type", "must be auto, any, tool or none")),
        }
    }
}
