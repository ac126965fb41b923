//! The tools that a request offers, and which of them its reply may or must call.

use serde::Deserialize;
use serde_json::Value;

use super::call_format::CallFormat;
use super::parser::Callable;
use crate::error::{ApiError, Result};
use crate::wire::{Object, TextOr};

const MAX_TOOLS: usize = 512;
const MAX_NAME_BYTES: usize = 128;

/// The request's fields about tools.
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

pub struct Function {
    pub name: String,
    pub parameters: Option<Object>,
    pub strict: bool,
}

#[derive(Default)]
pub struct Tools {
    /// What the prompt describes.
    pub offered: Vec<Value>,
    pub callable: Vec<Function>,
    /// The reply must be a call.
    pub required: bool,
    pub parallel: bool,
}

impl ToolFields {
    /// `fallback` stands in if the request lists no tools. Calls are `parallel` unless the request says otherwise.
    pub fn resolve(self, fallback: &[Value], parallel: bool) -> Result<Tools> {
        if self.functions.is_some_and(|functions| !functions.is_empty()) {
            return Err(ApiError::invalid("functions", "is not supported; send them as tools"));
        }
        let listed = self.tools.filter(|tools| !tools.is_empty());
        let offered = listed.map_or_else(|| fallback.to_vec(), |tools| tools.into_iter().map(Value::Object).collect());
        let mut callable = functions(&offered)?;
        let mut parallel = self.parallel_tool_calls.unwrap_or(parallel);

        let (mode, names) = match &self.tool_choice {
            None => ("auto", None),
            Some(TextOr::Text(mode)) => (mode.as_str(), None),
            Some(TextOr::Other(Selection { function: Some(function), .. })) => {
                parallel = false;
                ("required", Some(vec![&function.name]))
            }
            Some(TextOr::Other(Selection { allowed_tools: Some(allowed), .. })) => {
                (allowed.mode.as_str(), Some(allowed.tools.iter().map(|tool| &tool.function.name).collect()))
            }
            Some(TextOr::Other(_)) => return Err(ApiError::invalid("tool_choice.function", "is required")),
        };
        if let Some(names) = names {
            if let Some(name) = names.iter().find(|&&name| callable.iter().all(|function| function.name != *name)) {
                return Err(ApiError::invalid("tool_choice", format!("names {name:?}, which is not among the tools")));
            }
            callable.retain(|function| names.contains(&&function.name));
        }
        match mode {
            "none" => Ok(Tools::default()),
            "required" if callable.is_empty() => {
                Err(ApiError::invalid("tool_choice", "requires a call, but there are no tools"))
            }
            "auto" | "required" => Ok(Tools { offered, callable, required: mode == "required", parallel }),
            _ => Err(ApiError::invalid("tool_choice", "must be none, auto, required or a function")),
        }
    }
}

impl Tools {
    /// What the reply's parser looks for, if anything.
    pub fn callable(&self, format: CallFormat, enforced: bool) -> Option<Callable> {
        let names: Vec<String> = self.callable.iter().map(|function| function.name.clone()).collect();
        (!names.is_empty()).then_some(Callable { format, names, parallel: self.parallel, enforced })
    }
}

fn functions(tools: &[Value]) -> Result<Vec<Function>> {
    if tools.len() > MAX_TOOLS {
        return Err(ApiError::invalid("tools", format!("may have at most {MAX_TOOLS} entries")));
    }
    let mut functions: Vec<Function> = Vec::new();
    for (index, tool) in tools.iter().enumerate() {
        let invalid = |field: &str, reason: &str| ApiError::invalid(format!("tools[{index}].{field}"), reason);
        let function = &tool["function"];
        if tool["type"] != "function" {
            return Err(invalid("type", "must be function"));
        }
        let Some(name) = function["name"].as_str().filter(|name| is_tool_name(name)) else {
            let reason = format!("must be 1 to {MAX_NAME_BYTES} letters, digits or any of _-.:/");
            return Err(invalid("function.name", &reason));
        };
        if functions.iter().any(|earlier| earlier.name == name) {
            return Err(invalid("function.name", &format!("repeats {name}")));
        }
        if !matches!(function["description"], Value::Null | Value::String(_)) {
            return Err(invalid("function.description", "must be a string"));
        }
        let parameters = match &function["parameters"] {
            Value::Null => None,
            Value::Object(schema) if schema.get("type").is_none_or(|kind| kind == "object") => Some(schema.clone()),
            _ => return Err(invalid("function.parameters", "must be the JSON schema of an object")),
        };
        let strict = match function["strict"] {
            Value::Null => false,
            Value::Bool(strict) => strict,
            _ => return Err(invalid("function.strict", "must be a boolean")),
        };
        functions.push(Function { name: name.to_owned(), parameters, strict });
    }
    Ok(functions)
}

/// Templates put a name between quotes without escaping it.
fn is_tool_name(name: &str) -> bool {
    (1..=MAX_NAME_BYTES).contains(&name.len()) && name.chars().all(|c| c.is_alphanumeric() || "_-.:/".contains(c))
}
