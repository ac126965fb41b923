//! Anthropic's Messages: `POST /v1/messages` and `POST /v1/messages/count_tokens`.

mod conversation;
mod reply;
mod request;
mod signature;
mod stream;
mod tools;

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use rekindle_engine::Request;
use serde_json::{Value, json};

use self::reply::MessageBuilder;
use self::request::MessagesRequest;
use self::stream::MessageStream;
use crate::body::JsonBody;
use crate::chat_service::ChatService;
use crate::error::Result;
use crate::generation::{ChatReply, STEPS_HEADER, prepare};
use crate::request_log::RequestLog;

pub async fn create(State(chat): State<Arc<ChatService>>, log: RequestLog, body: JsonBody) -> Result<Response> {
    let submitted = prepare(&chat, body, |chat, body, context, places| {
        let MessagesRequest { request, is_streamed, omits_thinking, field_names } =
            MessagesRequest::read(chat, body, context)?;
        let reply = ChatReply::submit(chat, request, is_streamed, places, log);
        Ok((reply.map_err(|error| field_names.translate(error))?, is_streamed, omits_thinking))
    });
    let (mut reply, is_streamed, omits_thinking) = submitted.await?;
    let mut message = MessageBuilder::new(&chat.service.model_name, reply.prompt_tokens, omits_thinking);
    if is_streamed {
        return Ok(reply.stream(MessageStream::new(message)));
    }
    while let Some(events) = reply.next().await? {
        events.into_iter().for_each(|event| message.push(event));
    }
    Ok(([(STEPS_HEADER, reply.steps())], Json(message.to_wire())).into_response())
}

pub async fn count_tokens(
    State(chat): State<Arc<ChatService>>,
    log: RequestLog,
    body: JsonBody,
) -> Result<Json<Value>> {
    let counted = prepare(&chat, body, |chat, body, context, _places| {
        let MessagesRequest { request, field_names, .. } = MessagesRequest::read(chat, body, context)?;
        let prompt = chat.conversations.prompt(request).map_err(|error| field_names.translate(error.into()))?;
        Ok(prompt.request(Request::default()).positions())
    });
    let input_tokens = counted.await?;
    log.record_prompt_tokens(input_tokens);
    Ok(Json(json!({"input_tokens": input_tokens})))
}
