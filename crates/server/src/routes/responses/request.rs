//! Reads the body of `POST /v1/responses` into a request for the conversation layer.

use std::collections::BTreeMap;
use std::sync::Arc;

use rekindle_chat::{ChatRequest, Constraint, Ending};
use serde::Deserialize;
use serde_json::{Value, json};

use super::history::History;
use super::input::{References, WireInput, read_input};
use super::messages::to_messages;
use super::object::{Settings, raw};
use super::tools::{Catalog, Selection, flatten};
use crate::body::JsonBody;
use crate::chat_service::ChatService;
use crate::error::{ApiError, Result};
use crate::generation::{Options, chat_request, document_context, read_constraint};
use crate::responses::{Item, ItemKind, NewTurn, Source, WireTool, read_tools, unguessable_id};
use crate::unsupported::{Route, refuse_unsupported};
use crate::wire::{Object, TextOr, whole_number};

#[derive(Deserialize)]
struct Fields {
    input: Option<WireInput>,
    instructions: Option<String>,
    tools: Option<Vec<WireTool>>,
    tool_choice: Option<TextOr<Selection>>,
    parallel_tool_calls: Option<bool>,
    #[serde(default, deserialize_with = "whole_number")]
    max_output_tokens: Option<usize>,
    text: Option<TextOptions>,
    reasoning: Option<ReasoningOptions>,
    include: Option<Vec<String>>,
    prompt_cache_options: Option<CacheOptions>,
    stream: Option<bool>,
    store: Option<bool>,
    include_reasoning: Option<bool>,
    continue_final_message: Option<bool>,
    add_generation_prompt: Option<bool>,
    // These are only repeated in the response. The last bounds calls to built-in tools, of which there are none.
    metadata: Option<BTreeMap<String, String>>,
    prompt_cache_key: Option<String>,
    safety_identifier: Option<String>,
    max_tool_calls: Option<u64>,
}

#[derive(Default, Deserialize)]
#[serde(expecting = "an object")]
struct TextOptions {
    format: Option<TextFormat>,
    verbosity: Option<String>,
}

#[derive(Deserialize)]
#[serde(expecting = "an object")]
struct TextFormat {
    r#type: String,
    name: Option<String>,
    description: Option<String>,
    schema: Option<Object>,
}

#[derive(Deserialize)]
#[serde(expecting = "an object")]
struct ReasoningOptions {
    effort: Option<String>,
}

#[derive(Deserialize)]
#[serde(expecting = "an object")]
struct CacheOptions {
    prewarm: Option<bool>,
}

/// What is needed of a request to write its response.
pub struct Draft {
    pub id: String,
    pub settings: Settings,
    pub catalog: Catalog,
    pub new_turn: NewTurn,
    pub is_streamed: bool,
    pub includes_reasoning: bool,
}

pub fn read_request(chat: &ChatService, body: &JsonBody, history: History) -> Result<(ChatRequest, Draft)> {
    refuse_unsupported(body, Route::Responses)?;
    refuse_unsupported(body, Route::Chat)?;
    let (options, fields): (Options, Fields) = (body.parse()?, body.parse()?);
    fields.check()?;
    let History { previous_response_id, previous, source, context } = history;
    let mut request = chat_request(chat, body, &options, context.as_ref())?;
    match (&request.context, &source) {
        (None, Some(Source::Document(text))) => request.context = Some(document_context(chat, text)?),
        // The response stores these, so their index is the one to build.
        (_, Some(Source::Files(files))) => request.context = Some(files.context(chat)?),
        _ => {}
    }
    let cache_salt = request.settings.cache_salt.clone();

    let bytes_left = chat.service.bodies.max_bytes();
    let references = References { store: &chat.responses, cache_salt: cache_salt.as_deref(), bytes_left };
    let input = match fields.input {
        Some(input) => read_input(input, references)?,
        None if previous.is_some() => Vec::new(),
        None => return Err(ApiError::invalid("input", "is required")),
    };
    let earlier = previous.iter().flat_map(|turn| turn.items());
    let items: Vec<&Item> = earlier.chain(&input).map(Arc::as_ref).collect();
    request.messages = to_messages(fields.instructions.as_deref(), &items, chat.engine.model());
    request.ending = Ending::from_flags(fields.continue_final_message, fields.add_generation_prompt);

    let definitions = read_tools(fields.tools.unwrap_or_default(), "tools")?;
    let additional = items.iter().filter_map(|item| match &item.kind {
        ItemKind::AdditionalTools(tools) => Some(&**tools),
        _ => None,
    });
    let (tools, catalog) = flatten([&*definitions].into_iter().chain(additional))?;
    let mut tool_choice = fields.tool_choice.unwrap_or_else(|| TextOr::Text("auto".to_owned()));
    request.tools = tools;
    request.tool_choice = catalog.tool_choice(&mut tool_choice)?;
    request.parallel_tool_calls = fields.parallel_tool_calls;

    let text = fields.text.unwrap_or_default();
    request.constraint = text.constraint(body)?;
    if let Some(verbosity) = &text.verbosity {
        request.template_variables.entry("verbosity").or_insert(verbosity.as_str().into());
    }
    request.reasoning_effort = fields.reasoning.and_then(|reasoning| reasoning.effort);
    request.settings.max_tokens = fields.max_output_tokens.or(request.settings.max_tokens);

    let sampling = &request.settings.sampling;
    let settings = Settings {
        model: chat.service.model_name.clone(),
        previous_response_id,
        instructions: fields.instructions,
        // Parsed and written anew, since the client's own line ends would split an event.
        tools: raw(&json!(definitions)),
        tool_choice: match &tool_choice {
            TextOr::Text(mode) => raw(mode),
            TextOr::Other(selection) => raw(selection),
        },
        parallel_tool_calls: fields.parallel_tool_calls.unwrap_or(chat.engine.model().dialect().has_native_calls()),
        text: raw(&text.to_json()),
        reasoning: json!({"effort": request.reasoning_effort, "summary": null}),
        temperature: sampling.temperature,
        top_p: sampling.top_p,
        presence_penalty: sampling.presence_penalty,
        frequency_penalty: sampling.frequency_penalty,
        max_output_tokens: request.settings.max_tokens,
        max_tool_calls: fields.max_tool_calls,
        store: fields.store != Some(false) && chat.responses.is_enabled(),
        metadata: raw(&fields.metadata.unwrap_or_default()),
        prompt_cache_key: fields.prompt_cache_key,
        safety_identifier: fields.safety_identifier,
    };
    let (is_streamed, includes_reasoning) = (fields.stream == Some(true), fields.include_reasoning != Some(false));
    let new_turn = NewTurn { cache_salt, previous, source, input };
    Ok((request, Draft { id: unguessable_id("resp"), settings, catalog, new_turn, is_streamed, includes_reasoning }))
}

impl Fields {
    fn check(&self) -> Result<()> {
        if self.max_output_tokens == Some(0) {
            return Err(ApiError::invalid("max_output_tokens", "must be at least 1"));
        }
        if self.include.iter().flatten().any(|part| part == "message.output_text.logprobs") {
            return Err(ApiError::invalid("include", "cannot have logprobs here; ask /v1/chat/completions for them"));
        }
        if self.prompt_cache_options.as_ref().is_some_and(|options| options.prewarm == Some(true)) {
            let reason = "is not supported; a request with max_output_tokens of 1 fills the cache too";
            return Err(ApiError::invalid("prompt_cache_options.prewarm", reason));
        }
        Ok(())
    }
}

impl TextOptions {
    /// The constraint of `text.format`, or else of the fields that all routes share, such as `structured_outputs`.
    fn constraint(&self, body: &JsonBody) -> Result<Option<Constraint>> {
        let schema = self.format.as_ref().map(TextFormat::schema).transpose()?.flatten();
        match (schema, read_constraint(body)?) {
            (Some(_), Some(other)) => {
                Err(ApiError::invalid(other.field, "cannot stand beside text.format; send one constraint"))
            }
            (Some(schema), None) => Ok(Some(Constraint::json("text.format", schema))),
            (None, other) => Ok(other),
        }
    }

    fn to_json(&self) -> Value {
        let format = match &self.format {
            None => json!({"type": "text"}),
            Some(TextFormat { r#type, name, description, schema }) if r#type == "json_schema" => {
                let name = name.as_deref().unwrap_or_default();
                json!({"type": r#type, "name": name, "description": description, "schema": schema, "strict": true})
            }
            Some(format) => json!({"type": format.r#type}),
        };
        json!({"format": format, "verbosity": self.verbosity.as_deref().unwrap_or("medium")})
    }
}

impl TextFormat {
    /// `None` for free text.
    fn schema(&self) -> Result<Option<Value>> {
        match (self.r#type.as_str(), &self.schema) {
            ("text", _) => Ok(None),
            ("json_object", _) => Ok(Some(json!({"type": "object"}))),
            ("json_schema", Some(schema)) => Ok(Some(schema.clone().into())),
            ("json_schema", None) => Err(ApiError::invalid("text.format.schema", "is required")),
            _ => Err(ApiError::invalid("text.format.type", "must be text, json_object or json_schema")),
        }
    }
}
