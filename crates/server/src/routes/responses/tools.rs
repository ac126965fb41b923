//! Gives the conversation layer one flat list of tools, and remembers what the client calls each of them.

use std::collections::HashMap;

use rekindle_chat::{ConstraintKind, MAX_TOOLS, Tool, ToolChoice};
use serde::{Deserialize, Serialize};

use crate::error::{ApiError, Result};
use crate::responses::{InputFormat, ItemKind, Syntax, ToolDefinition, ToolKind, ToolName};
use crate::wire::TextOr;

/// `tool_choice` as an object, or one of the tools that such an object allows.
#[derive(Deserialize, Serialize)]
#[serde(expecting = "a string or an object")]
pub struct Selection {
    r#type: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    namespace: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    name: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    mode: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    tools: Option<Vec<Selection>>,
}

/// What is known of each tool of the flat list, in its order.
#[derive(Default)]
pub struct Catalog(Vec<Entry>);

struct Entry {
    flat_name: String,
    name: ToolName,
    is_custom: bool,
    path: String,
}

/// Flattens the request's `tools`, and then the lists of its `additional_tools` items. A tool in a later list replaces
/// an earlier list's tool of the same name. A name that is repeated within a list is left for the layer to refuse.
pub fn flatten<'a>(lists: impl Iterator<Item = &'a [ToolDefinition]>) -> Result<(Vec<Tool>, Catalog)> {
    let mut flat: Vec<(Tool, Entry)> = Vec::new();
    let mut earlier_positions = HashMap::new();
    for list in lists {
        let list_start = flat.len();
        for definition in list {
            for (tool, entry) in flatten_definition(definition)? {
                match earlier_positions.get(&entry.flat_name) {
                    Some(&position) => flat[position] = (tool, entry),
                    None => flat.push((tool, entry)),
                }
            }
        }
        if flat.len() > MAX_TOOLS {
            return Err(ApiError::invalid(
                "tools",
                format!("may have at most {MAX_TOOLS} entries, with those in namespaces"),
            ));
        }
        earlier_positions
            .extend((list_start..flat.len()).map(|position| (flat[position].1.flat_name.clone(), position)));
    }
    let (tools, entries) = flat.into_iter().unzip();
    Ok((tools, Catalog(entries)))
}

fn flatten_definition(definition: &ToolDefinition) -> Result<Vec<(Tool, Entry)>> {
    let ToolKind::Namespace { tools } = &definition.kind else { return Ok(vec![flat_tool(definition, None, None)?]) };
    // The model reads a namespace's description once, before that of its first tool.
    let mut preamble = definition.description.as_deref().filter(|text| !text.is_empty());
    tools.iter().map(|tool| flat_tool(tool, Some(&definition.name), preamble.take())).collect()
}

fn flat_tool(definition: &ToolDefinition, namespace: Option<&str>, preamble: Option<&str>) -> Result<(Tool, Entry)> {
    let name = ToolName { namespace: namespace.map(str::to_owned), name: definition.name.clone() };
    let (flat_name, path) = (name.flattened(), definition.path.clone());
    let description = match (preamble, &definition.description) {
        (Some(preamble), Some(own)) => Some(format!("{preamble}\n{own}")),
        (preamble, own) => own.as_deref().or(preamble).map(str::to_owned),
    };
    let tool = match &definition.kind {
        ToolKind::Function { parameters, strict } => {
            let schema = parameters.as_ref().map(|text| serde_json::from_str(text.get())).transpose();
            let unreadable = |error| ApiError::invalid(format!("{path}.parameters"), format!("is wrong: {error}"));
            Tool::function(flat_name.clone(), description, schema.map_err(unreadable)?, *strict)
        }
        ToolKind::Custom { format } => {
            let grammar = match format {
                InputFormat::Text => None,
                InputFormat::Grammar { syntax: Syntax::Lark, definition } => {
                    Some(ConstraintKind::Grammar(definition.clone()))
                }
                InputFormat::Grammar { syntax: Syntax::Regex, definition } => {
                    Some(ConstraintKind::Regex(definition.clone()))
                }
            };
            Tool::custom(flat_name.clone(), description, grammar)
        }
        ToolKind::Namespace { .. } => unreachable!("a namespace inside another was refused when it was read"),
    };
    let is_custom = matches!(definition.kind, ToolKind::Custom { .. });
    Ok((tool, Entry { flat_name, name, is_custom, path }))
}

impl Catalog {
    /// The item for the model's call to `flat_name`. A name that is not here is a function of the request's context.
    pub fn call(&self, call_id: String, flat_name: String) -> ItemKind {
        match self.0.iter().find(|entry| entry.flat_name == flat_name) {
            Some(entry) => ItemKind::Call { call_id, tool: entry.name.clone(), is_custom: entry.is_custom },
            None => ItemKind::Call { call_id, tool: ToolName { namespace: None, name: flat_name }, is_custom: false },
        }
    }

    /// This API's name for a field that the conversation layer names as chat completions do.
    pub fn own_field(&self, field: &str) -> Option<String> {
        if field.starts_with("messages") {
            return Some("input".to_owned());
        }
        let (index, rest) = field.strip_prefix("tools[")?.split_once(']')?;
        let entry = self.0.get(index.parse::<usize>().ok()?)?;
        Some(format!("{}{}", entry.path, rest.strip_prefix(".function").unwrap_or(rest)))
    }

    /// Also fills in the default `mode`, which a response must show.
    pub fn tool_choice(&self, choice: &mut TextOr<Selection>) -> Result<ToolChoice> {
        let mode = |mode: &str, field: &str| {
            ToolChoice::from_mode(mode).ok_or_else(|| ApiError::invalid(field, "must be none, auto or required"))
        };
        let selection = match choice {
            TextOr::Text(text) => return mode(text, "tool_choice"),
            TextOr::Other(selection) => selection,
        };
        match selection.r#type.as_str() {
            "function" | "custom" => Ok(ToolChoice::Named(self.selected(selection, "tool_choice")?)),
            "allowed_tools" => {
                let allowed =
                    selection.tools.as_ref().ok_or_else(|| ApiError::invalid("tool_choice.tools", "is required"))?;
                let names = self.allowed(allowed)?;
                Ok(mode(selection.mode.get_or_insert_with(|| "auto".to_owned()), "tool_choice.mode")?.among(names))
            }
            other => {
                let reason =
                    format!("is {other:?}, but this server runs no built-in tools; name a function or a custom tool");
                Err(ApiError::invalid("tool_choice.type", reason))
            }
        }
    }

    /// The flat names of the `allowed` tools. Built-in ones are left out, as they are of `tools`.
    fn allowed(&self, allowed: &[Selection]) -> Result<Vec<String>> {
        if allowed.len() > MAX_TOOLS {
            return Err(ApiError::invalid("tool_choice.tools", format!("may have at most {MAX_TOOLS} entries")));
        }
        let mut names = Vec::new();
        for (index, selection) in allowed.iter().enumerate() {
            match selection.r#type.as_str() {
                "function" | "custom" => names.push(self.selected(selection, &format!("tool_choice.tools[{index}]"))?),
                "namespace" => {
                    let is_member = |entry: &&Entry| selection.name.is_some() && entry.name.namespace == selection.name;
                    names.extend(self.0.iter().filter(is_member).map(|entry| entry.flat_name.clone()));
                }
                _ => {}
            }
        }
        Ok(names)
    }

    /// The flat name of a selected tool. Its namespace may be left out if no other tool has its name.
    fn selected(&self, selection: &Selection, path: &str) -> Result<String> {
        let name = selection.name.clone().ok_or_else(|| ApiError::invalid(format!("{path}.name"), "is required"))?;
        let selected = ToolName { namespace: selection.namespace.clone(), name };
        let namesakes = Vec::from_iter(self.0.iter().filter(|entry| entry.name.name == selected.name));
        Ok(match namesakes[..] {
            [only] if selected.namespace.is_none() => only.flat_name.clone(),
            _ => selected.flattened(),
        })
    }
}
