//! `POST /v1/chat/completions`.

mod choice;
mod messages;
mod tools;

use std::sync::Arc;

use axum::extract::State;
use axum::response::Response;
use rekindle_chat::{ChatRequest, Ending, Prepared};
use rekindle_engine::MAX_TOP_LOGPROBS;
use rekindle_handoff::{Context, Source};
use serde::Deserialize;

use self::choice::ChatChoice;
use self::messages::{WireMessage, read_messages};
use self::tools::ToolFields;
use crate::body::JsonBody;
use crate::chat_service::ChatService;
use crate::error::{ApiError, Result};
use crate::files::has_files;
use crate::generation::{Fields, Job, Options, Places, Prompt, chat_request, read_constraint, respond};
use crate::request_log::RequestLog;
use crate::unsupported::{Route, refuse_unsupported};
use crate::wire::Object;

#[derive(Deserialize)]
struct ConversationFields {
    messages: Vec<WireMessage>,
    chat_template_kwargs: Option<Object>,
    reasoning_effort: Option<String>,
    add_generation_prompt: Option<bool>,
    continue_final_message: Option<bool>,
}

#[derive(Deserialize)]
struct ChatOptions {
    include_reasoning: Option<bool>,
    logprobs: Option<bool>,
    top_logprobs: Option<usize>,
}

pub async fn create(State(chat): State<Arc<ChatService>>, log: RequestLog, body: JsonBody) -> Result<Response> {
    respond(chat, log, body, prepare).await
}

fn prepare(
    chat: &ChatService,
    body: &JsonBody,
    context: Option<&Context>,
    places: &mut Places,
) -> Result<Job<ChatChoice>> {
    refuse_unsupported(body, Route::Chat)?;
    let (options, chat_options): (Options, ChatOptions) = (body.parse()?, body.parse()?);
    let n = options.n()?;
    let returns = options.returns();
    if let Some(field) = returns.prompt_field().filter(|_| context.is_some() || has_files(body)) {
        return Err(ApiError::invalid(field, "cannot stand beside context or files, whose tokens may not be known"));
    }
    let logprobs = chat_options.logprobs()?;
    let include_reasoning = chat_options.include_reasoning != Some(false);
    if !include_reasoning && (logprobs.is_some() || returns.token_ids) {
        let reason = "cannot be false beside logprobs or return_token_ids, which would spell the reasoning";
        return Err(ApiError::invalid("include_reasoning", reason));
    }
    chat.service.queue.widen(places, 1, n)?;

    let ChatRequest { context, mut settings, interrupt, .. } = chat_request(chat, body, &options, context)?;
    if settings.max_tokens == Some(0) {
        return Err(ApiError::invalid("max_tokens", "must be at least 1"));
    }
    settings.logprobs = logprobs;
    let conversation = read_conversation(body)?;
    let request = ChatRequest { context, settings, interrupt, constraint: read_constraint(body)?, ..conversation };
    let Prepared { mut request, parser, grammar_field, served_from, search } = chat.conversations.prepare(request)?;

    let fields = Fields { prompt: "messages", grammar: grammar_field };
    let prompts = vec![Prompt::new(std::mem::take(&mut request.prompt))];
    let choices =
        (0..n).map(|_| ChatChoice::new(parser.clone(), include_reasoning, request.grammar.is_some())).collect();
    Ok(Job { request, prompts, choices, delivery: options.delivery(), returns, fields, served_from, search })
}

/// All that a body says of the prompt, but for its context.
pub fn read_conversation(body: &JsonBody) -> Result<ChatRequest> {
    let fields: ConversationFields = body.parse()?;
    let ending = Ending::from_flags(fields.continue_final_message, fields.add_generation_prompt);
    body.parse::<ToolFields>()?.read(ChatRequest {
        messages: read_messages(fields.messages)?,
        reasoning_effort: fields.reasoning_effort,
        template_variables: fields.chat_template_kwargs.unwrap_or_default(),
        ending,
        ..ChatRequest::default()
    })
}

/// The messages and tools of a request that makes a context of them.
pub fn stored_conversation(body: &JsonBody) -> Result<Source> {
    Ok(read_conversation(body)?.into_source()?)
}

impl ChatOptions {
    fn logprobs(&self) -> Result<Option<usize>> {
        match (self.logprobs == Some(true), self.top_logprobs.unwrap_or(0)) {
            (_, top) if top > MAX_TOP_LOGPROBS => {
                Err(ApiError::invalid("top_logprobs", format!("must be at most {MAX_TOP_LOGPROBS}")))
            }
            (false, 1..) => Err(ApiError::invalid("top_logprobs", "needs logprobs to be true")),
            (wanted, top) => Ok(wanted.then_some(top)),
        }
    }
}
