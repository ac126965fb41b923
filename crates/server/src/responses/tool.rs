//! The tools that a request defines, checked and in the form in which a response repeats them.

use rekindle_chat::MAX_TOOL_NAME_BYTES;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::error::{ApiError, Result};

/// OpenAI's name for the namespace of tools that are in no other.
const DEFAULT_NAMESPACE: &str = "functions";

#[derive(Deserialize)]
#[serde(expecting = "a tool object")]
pub struct WireTool {
    r#type: String,
    name: Option<String>,
    description: Option<String>,
    parameters: Option<Box<RawValue>>,
    strict: Option<bool>,
    format: Option<WireFormat>,
    tools: Option<Vec<WireTool>>,
}

#[derive(Deserialize)]
#[serde(expecting = "an object")]
struct WireFormat {
    r#type: String,
    syntax: Option<Syntax>,
    definition: Option<String>,
}

#[derive(Serialize)]
pub struct ToolDefinition {
    /// Where the request has it, such as `tools[1].tools[0]`, to name in an error.
    #[serde(skip)]
    pub path: String,
    pub name: String,
    pub description: Option<String>,
    #[serde(flatten)]
    pub kind: ToolKind,
}

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum ToolKind {
    /// The schema stays text, since it may be stored, and a parsed one takes many times the memory.
    Function {
        parameters: Option<Box<RawValue>>,
        strict: bool,
    },
    Custom {
        format: InputFormat,
    },
    /// Its tools are never namespaces.
    Namespace {
        tools: Box<[ToolDefinition]>,
    },
}

/// What a custom tool takes.
#[derive(Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum InputFormat {
    Text,
    Grammar { syntax: Syntax, definition: String },
}

#[derive(Clone, Copy, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Syntax {
    Lark,
    Regex,
}

/// A tool as a call names it.
#[derive(Clone)]
pub struct ToolName {
    pub namespace: Option<String>,
    pub name: String,
}

impl ToolName {
    /// The name that the model sees, since chat templates know no namespaces.
    pub fn flattened(&self) -> String {
        match self.namespace.as_deref() {
            None | Some("" | DEFAULT_NAMESPACE) => self.name.clone(),
            Some(namespace) => format!("{namespace}__{}", self.name),
        }
    }
}

/// The memory that `tools` take. A schema counts as the client wrote it, with all of its blank space.
pub fn tool_bytes(tools: &[ToolDefinition]) -> usize {
    let bytes = |ToolDefinition { path, name, description, kind }: &ToolDefinition| {
        let of_kind = match kind {
            ToolKind::Function { parameters, .. } => parameters.as_ref().map_or(0, |schema| schema.get().len()),
            ToolKind::Custom { format: InputFormat::Text } => 0,
            ToolKind::Custom { format: InputFormat::Grammar { definition, .. } } => definition.len(),
            ToolKind::Namespace { tools } => tool_bytes(tools),
        };
        size_of::<ToolDefinition>() + path.len() + name.len() + description.as_ref().map_or(0, String::len) + of_kind
    };
    tools.iter().map(bytes).sum()
}

/// Reads the list at `path`. Built-in tools such as `web_search` are left out: agents offer them to every server, and
/// a refusal would end the agent's first request.
pub fn read_tools(tools: Vec<WireTool>, path: &str) -> Result<Box<[ToolDefinition]>> {
    let read = |(index, tool): (usize, WireTool)| tool.read(format!("{path}[{index}]")).transpose();
    tools.into_iter().enumerate().filter_map(read).collect()
}

impl WireTool {
    fn read(self, path: String) -> Result<Option<ToolDefinition>> {
        let invalid = |field: &str, reason: &str| ApiError::invalid(format!("{path}.{field}"), reason);
        let mut description = self.description;
        let kind = match self.r#type.as_str() {
            "function" => ToolKind::Function { parameters: self.parameters, strict: self.strict == Some(true) },
            "custom" => {
                let format = self.format.map_or(Ok(InputFormat::Text), WireFormat::read);
                ToolKind::Custom { format: format.map_err(|(field, reason)| invalid(field, reason))? }
            }
            "namespace" => {
                let tools = self.tools.ok_or_else(|| invalid("tools", "is required"))?;
                if let Some(index) = tools.iter().position(|tool| tool.r#type == "namespace") {
                    return Err(invalid(&format!("tools[{index}].type"), "must be function or custom"));
                }
                // OpenAI's clients expect a namespace to have one.
                description.get_or_insert_default();
                ToolKind::Namespace { tools: read_tools(tools, &format!("{path}.tools"))? }
            }
            // No built-in tool has a name, so this is the client's own tool with a wrong type.
            _ if self.name.is_some() => return Err(invalid("type", "must be function, custom or namespace")),
            _ => return Ok(None),
        };
        let name = self.name.ok_or_else(|| invalid("name", "is required, beside the tool's type"))?;
        // A namespace's name is copied for each of its tools, so it is bounded before the full name is checked.
        if name.len() > MAX_TOOL_NAME_BYTES {
            return Err(invalid("name", &format!("may have at most {MAX_TOOL_NAME_BYTES} bytes")));
        }
        Ok(Some(ToolDefinition { path, name, description, kind }))
    }
}

impl WireFormat {
    /// Fails with the field at fault and the reason.
    fn read(self) -> Result<InputFormat, (&'static str, &'static str)> {
        match self.r#type.as_str() {
            "text" => Ok(InputFormat::Text),
            "grammar" => Ok(InputFormat::Grammar {
                syntax: self.syntax.ok_or(("format.syntax", "is required"))?,
                definition: self.definition.ok_or(("format.definition", "is required"))?,
            }),
            _ => Err(("format.type", "must be text or grammar")),
        }
    }
}
