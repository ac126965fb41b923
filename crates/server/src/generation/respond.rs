//! The way from a request's body to its replies, which is the same for chat and text completions.

use std::sync::Arc;

use axum::response::Response;
use rekindle_handoff::Context;

use super::replies::Replies;
use super::responder::Responder;
use super::{Choice, Job, Places};
use crate::body::JsonBody;
use crate::chat_service::ChatService;
use crate::error::Result;

/// Reads a request, which may go on from a context, and takes its places in the queue.
type Prepare<C> = fn(&ChatService, &JsonBody, Option<&Context>, &mut Places) -> Result<Job<C>>;

/// Answers a request that `prepare` turns into a job. The server drops this future, or the stream that it returns,
/// when the client goes away, and that cancels the replies.
pub async fn respond<C: Choice>(chat: Arc<ChatService>, body: JsonBody, prepare: Prepare<C>) -> Result<Response> {
    let mut places = chat.service.queue.enter()?;
    let (context, body) = chat.service.named_context(body).await?;
    let waits_for_model = context.as_ref().is_some_and(|context| context.is_digest());
    let start = move |chat: &Arc<ChatService>| {
        let job = prepare(chat, &body, context.as_deref(), &mut places)?;
        let replies = Replies::submit(chat, &job, places)?;
        Ok(Responder::new(chat.clone(), job, replies))
    };
    let responder = if waits_for_model { chat.offload_waiting(start).await } else { chat.offload(start).await }?;
    responder.send().await
}
