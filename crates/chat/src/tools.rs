//! The tools that a request offers, and which of them its reply may or must call.

use rekindle_dialect::{CUSTOM_INPUT, CallFormat, MAX_NAME_BYTES, is_name_character};
use serde_json::{Map, Value, json};

use crate::{ConstraintKind, Error, Result};

pub const MAX_TOOLS: usize = 512;

/// A tool that the model may call. It is checked with its request.
#[derive(Debug, Clone)]
pub struct Tool {
    /// As chat completions have it, which is what templates print.
    definition: Value,
    custom: Option<InputFormat>,
}

/// What a custom tool takes in place of JSON arguments.
#[derive(Debug, Clone)]
pub(crate) enum InputFormat {
    Text,
    Matching(ConstraintKind),
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub enum ToolChoice {
    #[default]
    Auto,
    /// The tools are left out of the prompt.
    None,
    Required,
    /// One call to this tool.
    Named(String),
    /// The prompt has all the tools, but only these may be called.
    Allowed {
        names: Vec<String>,
        required: bool,
    },
}

pub(crate) struct Function {
    pub name: String,
    pub parameters: Option<Map<String, Value>>,
    pub strict: bool,
    pub custom: Option<InputFormat>,
}

#[derive(Default)]
pub(crate) struct Tools {
    /// What the prompt describes.
    pub offered: Vec<Value>,
    pub callable: Vec<Function>,
    /// The reply must be a call.
    pub required: bool,
    pub parallel: bool,
}

impl Tool {
    /// `definition` is `{"type": "function", "function": {…}}`.
    pub fn from_definition(definition: Value) -> Self {
        Self { definition, custom: None }
    }

    /// `parameters` is a JSON schema. The arguments of a `strict` tool always match it.
    pub fn function(name: String, description: Option<String>, parameters: Option<Value>, strict: bool) -> Self {
        let fields = [
            ("name", Some(name.into())),
            ("description", description.map(Value::String)),
            ("parameters", parameters),
            ("strict", strict.then_some(true.into())),
        ];
        let function: Value = fields.into_iter().filter_map(|(key, value)| Some((key, value?))).collect();
        Self::from_definition(json!({"type": "function", "function": function}))
    }

    /// A tool whose input is free text, or text that always matches a regex or a grammar.
    pub fn custom(name: String, description: Option<String>, format: Option<ConstraintKind>) -> Self {
        let explanation = match &format {
            Some(ConstraintKind::Regex(pattern)) => format!("Text that matches this regular expression: {pattern}"),
            Some(ConstraintKind::Grammar(source)) => format!("Text that matches this grammar:\n{source}"),
            _ => "The tool's input, as text.".to_owned(),
        };
        let properties = json!({CUSTOM_INPUT: {"type": "string", "description": explanation}});
        let parameters = json!({"type": "object", "properties": properties, "required": [CUSTOM_INPUT]});
        let custom = Some(format.map_or(InputFormat::Text, InputFormat::Matching));
        Self { custom, ..Self::function(name, description, Some(parameters), false) }
    }
}

impl ToolChoice {
    /// From OpenAI's `none`, `auto` or `required`.
    pub fn from_mode(mode: &str) -> Option<Self> {
        match mode {
            "none" => Some(Self::None),
            "auto" => Some(Self::Auto),
            "required" => Some(Self::Required),
            _ => None,
        }
    }

    /// The same mode over some of the tools.
    pub fn among(self, names: Vec<String>) -> Self {
        if self == Self::None { self } else { Self::Allowed { names, required: self == Self::Required } }
    }
}

impl Tools {
    pub fn has_strict(&self) -> bool {
        self.callable.iter().any(|function| function.strict)
    }

    /// Whether `text` has the words of a call in `format` that needs no token, however they are spaced or escaped.
    pub fn may_be_called_in(&self, text: &str, format: &CallFormat) -> bool {
        let has_arguments = || {
            let unspaced: String = text.split_ascii_whitespace().collect();
            unspaced.contains("arguments") || format.other_open.is_some() && unspaced.contains("parameters")
        };
        let has_tag = format.other_open.is_some_and(|open| text.contains(open));
        text.contains('{') && (has_tag || self.callable.iter().any(|tool| text.contains(&tool.name)) && has_arguments())
    }

    pub fn resolve(tools: Vec<Tool>, choice: &ToolChoice, parallel: bool) -> Result<Self> {
        let mut callable = functions(&tools)?;
        let (names, required, parallel) = match choice {
            ToolChoice::None => return Ok(Self::default()),
            ToolChoice::Auto => (None, false, parallel),
            ToolChoice::Required => (None, true, parallel),
            ToolChoice::Named(name) => (Some(std::slice::from_ref(name)), true, false),
            ToolChoice::Allowed { names, required } => (Some(&names[..]), *required, parallel),
        };
        if let Some(names) = names {
            if let Some(name) = names.iter().find(|&name| callable.iter().all(|function| function.name != *name)) {
                return Err(Error::invalid("tool_choice", format!("names {name:?}, which is not among the tools")));
            }
            callable.retain(|function| names.contains(&function.name));
        }
        if required && callable.is_empty() {
            return Err(Error::invalid("tool_choice", "requires a call, but there are no tools"));
        }
        Ok(Self { offered: tools.into_iter().map(|tool| tool.definition).collect(), callable, required, parallel })
    }
}

fn functions(tools: &[Tool]) -> Result<Vec<Function>> {
    if tools.len() > MAX_TOOLS {
        return Err(Error::invalid("tools", format!("may have at most {MAX_TOOLS} entries")));
    }
    let mut functions: Vec<Function> = Vec::new();
    for (index, tool) in tools.iter().enumerate() {
        let invalid = |field: &str, reason: &str| Error::invalid(format!("tools[{index}].{field}"), reason);
        let function = &tool.definition["function"];
        if tool.definition["type"] != "function" {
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
            Value::Null => tool.custom.is_some(),
            Value::Bool(strict) => strict,
            _ => return Err(invalid("function.strict", "must be a boolean")),
        };
        functions.push(Function { name: name.to_owned(), parameters, strict, custom: tool.custom.clone() });
    }
    Ok(functions)
}

fn is_tool_name(name: &str) -> bool {
    (1..=MAX_NAME_BYTES).contains(&name.len()) && name.chars().all(is_name_character)
}
