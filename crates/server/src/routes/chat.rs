//! `POST /v1/chat/completions`.

use std::sync::Arc;

use axum::extract::State;
use axum::response::Response;
use rekindle_engine::MAX_TOP_LOGPROBS;
use rekindle_handoff::{Context, Source};
use serde::Deserialize;

use crate::body::JsonBody;
use crate::chat::{Chat, ChatChoice, ReplyPlan};
use crate::chat_service::ChatService;
use crate::error::{ApiError, Result};
use crate::generation::{Fields, Job, Options, Places, Prompt, respond};
use crate::unsupported::{Route, refuse_unsupported};

/// The lowest bias that a request may have.
const BANNING_BIAS: f32 = -100.0;

#[derive(Deserialize)]
struct ChatOptions {
    document: Option<String>,
    include_reasoning: Option<bool>,
    logprobs: Option<bool>,
    top_logprobs: Option<usize>,
}

pub async fn create(State(chat): State<Arc<ChatService>>, body: JsonBody) -> Result<Response> {
    respond(chat, body, prepare).await
}

fn prepare(
    chat: &ChatService,
    body: &JsonBody,
    context: Option<&Context>,
    places: &mut Places,
) -> Result<Job<ChatChoice>> {
    refuse_unsupported(body, Route::Chat)?;
    let (options, chat_options): (Options, ChatOptions) = (body.parse()?, body.parse()?);
    let (model, n) = (chat.engine.model(), options.n()?);
    let mut request = options.request(model, &chat.sampling_defaults)?;
    // The checkpoint's limit must not make a request's own `min_tokens` invalid.
    let default_max_tokens = chat.sampling_defaults.max_tokens.map(|limit| limit.max(request.min_tokens));
    request.max_tokens = options.max_tokens(default_max_tokens)?;
    if request.max_tokens == Some(0) {
        return Err(ApiError::invalid("max_tokens", "must be at least 1"));
    }
    let returns = options.returns();
    if let Some(field) = returns.prompt_field().filter(|_| context.is_some()) {
        return Err(ApiError::invalid(field, "cannot stand beside context, whose tokens may not be known"));
    }
    request.logprobs = chat_options.logprobs()?;
    let include_reasoning = chat_options.include_reasoning != Some(false);
    if !include_reasoning && (request.logprobs.is_some() || returns.token_ids) {
        let reason = "cannot be false beside logprobs or return_token_ids, which would spell the reasoning";
        return Err(ApiError::invalid("include_reasoning", reason));
    }
    chat.service.queue.widen(places, 1, n)?;

    let document = chat_options.document(chat, context)?;
    let named = context.or(document.as_ref()).map(|context| (context, request.cache_salt.clone()));
    let conversation = Chat::read(body, model, &chat.dialect, named)?;
    let ReplyPlan { grammar, grammar_field, parser, needs_special_tokens, unwanted_token } =
        ReplyPlan::read(body, model, &chat.dialect, &conversation)?;
    let Chat { prefix, shared_tokens, prompt, continues, .. } = conversation;
    (request.prefix, request.continues_text, request.grammar) = (prefix, continues, grammar);
    request.shared_tokens = shared_tokens;
    request.keep_special_tokens |= needs_special_tokens;
    if let Some(token) = unwanted_token {
        request.sampling.logit_bias.entry(token).or_insert(BANNING_BIAS);
    }

    let fields = Fields { prompt: "messages", grammar: grammar_field };
    let choices = (0..n).map(|_| ChatChoice::new(parser.clone(), include_reasoning)).collect();
    Ok(Job { request, prompts: vec![Prompt::new(prompt)], choices, delivery: options.delivery(), returns, fields })
}

impl ChatOptions {
    /// A text that stands before the messages as a `named` context would, but is not stored.
    fn document(&self, chat: &ChatService, named: Option<&Context>) -> Result<Option<Context>> {
        let Some(text) = &self.document else { return Ok(None) };
        if named.is_some() {
            return Err(ApiError::invalid("document", "cannot stand beside context; send one of them"));
        }
        let source = Source::document(text).map_err(|_| ApiError::invalid("document", "is empty"))?;
        Context::of(&chat.contexts.agent, source)
            .map(Some)
            .map_err(|error| ApiError::from(error).with_param("document"))
    }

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
