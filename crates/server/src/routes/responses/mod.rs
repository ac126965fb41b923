//! `/v1/responses`: OpenAI's Responses API, as an adapter on the conversation layer.

mod history;
mod input;
mod messages;
mod object;
mod output;
mod request;
mod stored;
mod tools;
mod writer;

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use futures_util::stream;
use rekindle_chat::Ending;
use rekindle_engine::{Error as EngineError, Request};
use rekindle_handoff::Context;
use serde_json::{Value, json};

use self::history::History;
use self::request::read_request;
pub use self::stored::{delete, list_input_items, retrieve};
use self::writer::ResponseWriter;
use crate::body::JsonBody;
use crate::chat_service::ChatService;
use crate::error::{ApiError, Result};
use crate::generation::{ChatReply, EventWriter, Places, STEPS_HEADER, event_stream};
use crate::request_log::RequestLog;
use crate::responses::{Prefill, Source};

pub async fn create(State(chat): State<Arc<ChatService>>, log: RequestLog, body: JsonBody) -> Result<Response> {
    let reply_log = log.clone();
    let (submitted, mut writer, is_streamed) = prepare(&chat, body, |chat, body, history, places| {
        let (request, draft) = read_request(chat, &body, history)?;
        let (is_streamed, has_prefill) = (draft.is_streamed, request.ending == Ending::ContinueFinalMessage);
        let submitted = ChatReply::submit(chat, request, is_streamed, places, reply_log);
        let is_reasoning = submitted.as_ref().is_ok_and(ChatReply::is_reasoning);
        let prefill = has_prefill.then_some(if is_reasoning { Prefill::Reasoning } else { Prefill::Answer });
        Ok((submitted, ResponseWriter::new(chat.clone(), draft, prefill, body), is_streamed))
    })
    .await?;
    match submitted {
        Ok(reply) if is_streamed => Ok(reply.stream(writer)),
        Ok(reply) => whole(reply, &mut writer).await.map_err(|error| writer.in_own_words(error)),
        // Codex recognizes a full context only inside a stream.
        Err(error) if is_streamed && error.is_context_overflow() => {
            log.record_error(&error);
            Ok(event_stream(stream::iter([writer.start(), writer.fail(error)])))
        }
        Err(error) => Err(writer.in_own_words(error)),
    }
}

pub async fn count_input_tokens(
    State(chat): State<Arc<ChatService>>,
    log: RequestLog,
    body: JsonBody,
) -> Result<Json<Value>> {
    prepare(&chat, body, move |chat, body, history, _places| {
        let (request, draft) = read_request(chat, &body, history)?;
        let in_own_words = |error| ApiError::from(error).renamed(|field| draft.catalog.own_field(field));
        let prompt = chat.conversations.prompt(request).map_err(in_own_words)?;
        let input_tokens = prompt.request(Request::default()).positions();
        log.record_prompt_tokens(input_tokens);
        Ok(Json(json!({"object": "response.input_tokens", "input_tokens": input_tokens})))
    })
    .await
}

/// Takes a request's place in the queue, opens what it goes on from, and runs `work` on a worker thread.
async fn prepare<T: Send + 'static>(
    chat: &Arc<ChatService>,
    body: JsonBody,
    work: impl FnOnce(&Arc<ChatService>, JsonBody, History, Places) -> Result<T> + Send + 'static,
) -> Result<T> {
    let places = chat.service.queue.enter()?;
    let (history, body) = History::open(chat, body).await?;
    let waits_for_model = history.context.as_ref().is_some_and(Context::waits_for_model)
        || matches!(history.source, Some(Source::Files(_)));
    let _waiting = body.waiting();
    let work = move |chat: &Arc<ChatService>| work(chat, body, history, places);
    if waits_for_model { chat.offload_waiting(work).await } else { chat.offload(work).await }
}

async fn whole(mut reply: ChatReply, writer: &mut ResponseWriter) -> Result<Response> {
    while let Some(events) = reply.next().await? {
        if let Some(object) = events.into_iter().find_map(|event| writer.gather(event)) {
            return Ok(([(STEPS_HEADER, reply.steps())], Json(object)).into_response());
        }
    }
    Err(EngineError::Stopped.into())
}
