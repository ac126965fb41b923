//! From the body of a Messages request to a [`ChatRequest`].

use axum::http::StatusCode;
use rekindle_chat::{ChatRequest, Constraint, Ending, Role};
use rekindle_handoff::Context;
use rekindle_models::ENABLE_THINKING;
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::conversation::{Content, WireMessage, read_conversation};
use super::tools::ToolFields;
use crate::body::JsonBody;
use crate::chat_service::ChatService;
use crate::error::{ApiError, Result};
use crate::generation::{Options, chat_request, read_constraint};
use crate::unsupported::{Route, refuse_unsupported};
use crate::wire::Object;

#[derive(Deserialize)]
struct Fields {
    system: Option<Content>,
    messages: Vec<WireMessage>,
    stream: Option<bool>,
    stop_sequences: Option<Vec<String>>,
    thinking: Option<Thinking>,
    output_config: Option<OutputConfig>,
    /// The beta's name for `output_config.format`.
    output_format: Option<OutputFormat>,
    thread: Option<IgnoredAny>,
    // Chat's fields that ask for something by being false.
    include_reasoning: Option<bool>,
    add_generation_prompt: Option<bool>,
}

/// Its `budget_tokens` is not enforced. Agents always send one, and Anthropic too treats it as a target.
#[derive(Deserialize)]
#[serde(expecting = "an object")]
struct Thinking {
    r#type: String,
    display: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(expecting = "an object")]
struct OutputConfig {
    effort: Option<String>,
    format: Option<OutputFormat>,
}

#[derive(Deserialize)]
#[serde(expecting = "an object")]
struct OutputFormat {
    r#type: String,
    schema: Object,
}

pub struct MessagesRequest {
    pub request: ChatRequest,
    pub is_streamed: bool,
    /// Thinking blocks are to hold only a signature.
    pub omits_thinking: bool,
    pub field_names: FieldNames,
}

/// The conversation layer names a field at fault as chat completions do. This knows its name in Messages.
pub struct FieldNames {
    /// For each tool that the layer was given, its index in the request's `tools`.
    tool_indexes: Vec<usize>,
}

impl MessagesRequest {
    pub fn read(chat: &ChatService, body: &JsonBody, context: Option<&Context>) -> Result<Self> {
        refuse_unsupported(body, Route::Chat)?;
        refuse_unsupported(body, Route::Messages)?;
        let (fields, options): (Fields, Options) = (body.parse()?, body.parse()?);
        if fields.thread.is_some() {
            // The tool runner of Anthropic's SDK asks for a thread by default. On this code it goes on without one.
            let message = "thread is not supported; send the whole conversation in messages";
            return Err(ApiError::new(StatusCode::BAD_REQUEST, "thread_unsupported_request", message));
        }
        if fields.include_reasoning == Some(false) {
            return Err(ApiError::invalid("include_reasoning", "must be true here; set thinking.display to omitted"));
        }
        if fields.add_generation_prompt == Some(false) {
            return Err(ApiError::invalid("add_generation_prompt", "must be true here; use /v1/chat/completions"));
        }
        let mut request = chat_request(chat, body, &options, context)?;
        request.settings.stop.extend(fields.stop_sequences.into_iter().flatten().filter(|stop| !stop.is_empty()));

        request.messages = read_conversation(fields.system, fields.messages)?;
        if let Some(prefill) = request.messages.last().filter(|last| last.role == Role::Assistant) {
            if !prefill.tool_calls.is_empty() {
                let reason = "ends with a tool_use block; add a user message with its tool_result";
                return Err(ApiError::invalid("messages", reason));
            }
            if request.messages.len() == 1 && request.context.is_none() {
                return Err(ApiError::invalid("messages", "has only a prefill; put a user message before it"));
            }
            request.ending = Ending::ContinueFinalMessage;
        }
        let tool_indexes = body.parse::<ToolFields>()?.read_into(&mut request)?;

        let OutputConfig { effort, format } = fields.output_config.unwrap_or_default();
        let formats = [("output_config.format", format), ("output_format", fields.output_format)];
        request.constraint = read_constraint(body)?;
        for (field, format) in formats.into_iter().filter_map(|(field, format)| Some((field, format?))) {
            if let Some(other) = request.constraint.replace(format.into_constraint(field)?) {
                let reason = format!("cannot stand beside {}; send one constraint", other.field);
                return Err(ApiError::invalid(field, reason));
            }
        }
        set_reasoning(&mut request, fields.thinking.as_ref().map(Thinking::is_on).transpose()?, effort);

        Ok(Self {
            request,
            is_streamed: fields.stream == Some(true),
            omits_thinking: fields.thinking.is_some_and(|thinking| thinking.display.as_deref() == Some("omitted")),
            field_names: FieldNames { tool_indexes },
        })
    }
}

/// Unlike OpenAI's `reasoning_effort`, an `effort` alone does not turn reasoning on.
fn set_reasoning(request: &mut ChatRequest, is_on: Option<bool>, effort: Option<String>) {
    match (is_on, effort) {
        (Some(false), _) => request.reasoning_effort = Some("none".to_owned()),
        (Some(true), Some(effort)) => request.reasoning_effort = Some(effort),
        (Some(true), None) => _ = request.template_variables.entry(ENABLE_THINKING).or_insert(true.into()),
        (None, Some(effort)) => _ = request.template_variables.entry("reasoning_effort").or_insert(effort.into()),
        (None, None) => {}
    }
}

impl Thinking {
    fn is_on(&self) -> Result<bool> {
        match self.r#type.as_str() {
            "enabled" | "adaptive" => Ok(true),
            // Clients turn thinking off with `between_tools` for the models that refuse `disabled`.
            "disabled" | "between_tools" => Ok(false),
            _ => Err(ApiError::invalid("thinking.type", "must be enabled, adaptive or disabled")),
        }
    }
}

impl OutputFormat {
    fn into_constraint(self, field: &'static str) -> Result<Constraint> {
        if self.r#type != "json_schema" {
            return Err(ApiError::invalid(format!("{field}.type"), "must be json_schema"));
        }
        Ok(Constraint::json(field, self.schema.into()))
    }
}

impl FieldNames {
    pub fn translate(&self, error: ApiError) -> ApiError {
        error.renamed(|field| match field {
            "stop" => Some("stop_sequences".to_owned()),
            "continue_final_message" => Some("the prefill in messages".to_owned()),
            _ => {
                let (index, name) = field.strip_prefix("tools[")?.split_once("].function.")?;
                let index = self.tool_indexes.get(index.parse::<usize>().ok()?)?;
                Some(format!("tools[{index}].{}", if name == "parameters" { "input_schema" } else { name }))
            }
        })
    }
}
