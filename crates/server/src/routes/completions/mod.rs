//! `POST /v1/completions`.

mod choice;
mod prompts;

use std::sync::Arc;

use axum::extract::State;
use axum::response::Response;
use rekindle_handoff::Context;
use serde::Deserialize;

use self::choice::{Echo, TextChoice};
use self::prompts::{Prompts, WirePrompt};
use super::tokens::encode_prompt;
use crate::body::JsonBody;
use crate::chat_service::ChatService;
use crate::error::{ApiError, Result};
use crate::generation::{Fields, Job, Options, Places, Prompt, TextPlan, respond};
use crate::request_log::RequestLog;
use crate::unsupported::{Route, refuse_unsupported};

/// OpenAI's default for this route.
const DEFAULT_MAX_TOKENS: usize = 16;

#[derive(Deserialize)]
struct Completion {
    prompt: Prompts,
    echo: Option<bool>,
    logprobs: Option<usize>,
    add_special_tokens: Option<bool>,
}

pub async fn create(State(chat): State<Arc<ChatService>>, log: RequestLog, body: JsonBody) -> Result<Response> {
    respond(chat, log, body, prepare).await
}

fn prepare(
    chat: &ChatService,
    body: &JsonBody,
    context: Option<&Context>,
    places: &mut Places,
) -> Result<Job<TextChoice>> {
    if context.is_some() {
        return Err(ApiError::invalid("context", "goes with a chat request, not with a raw prompt"));
    }
    refuse_unsupported(body, Route::Text)?;
    let (options, completion): (Options, Completion) = (body.parse()?, body.parse()?);
    let (model, n, echo) = (chat.engine.model(), options.n()?, completion.echo == Some(true));
    let mut request = options.request(model, &chat.sampling_defaults)?;
    request.max_tokens = options.max_tokens(Some(DEFAULT_MAX_TOKENS))?;
    request.logprobs = completion.logprobs;
    request.prompt_logprobs = request.prompt_logprobs.max(completion.logprobs.filter(|_| echo));
    request.continues_text = true;
    chat.service.queue.widen(places, completion.prompt.0.len(), n)?;

    let TextPlan { grammar, grammar_field } = TextPlan::read(body, model)?;
    request.grammar = grammar;
    let fields = Fields { prompt: "prompt", grammar: grammar_field };

    let (mut prompts, mut choices) = (Vec::new(), Vec::new());
    for prompt in completion.prompt.0 {
        let (tokens, text) = match prompt {
            WirePrompt::Text(text) => (encode_prompt(model, &text, completion.add_special_tokens)?, Some(text)),
            WirePrompt::Tokens(tokens) => (tokens, None),
        };
        model.check_fits("the prompt", tokens.len()).map_err(|error| fields.blame(error))?;
        let prompt = Prompt::new(tokens);
        let echo = echo.then(|| {
            let text = text.unwrap_or_else(|| model.tokenizer.decode(&prompt.tokens, true));
            Arc::new(Echo { text, prompt: prompt.clone() })
        });
        choices.extend((0..n).map(|_| TextChoice::new(echo.clone(), &request)));
        prompts.push(prompt);
    }
    Ok(Job {
        request,
        prompts,
        choices,
        delivery: options.delivery(),
        returns: options.returns(),
        fields,
        served_from: None,
        search: Default::default(),
    })
}
