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
use crate::files::has_files;
use crate::request_log::RequestLog;

/// Reads a request, which may go on from a context, and takes its places in the queue.
type ReadJob<C> = fn(&ChatService, &JsonBody, Option<&Context>, &mut Places) -> Result<Job<C>>;

/// Answers a request that `read` turns into a job. The server drops this future, or the stream that it returns, when
/// the client goes away, and that cancels the replies.
pub async fn respond<C: Choice>(
    chat: Arc<ChatService>,
    log: RequestLog,
    body: JsonBody,
    read: ReadJob<C>,
) -> Result<Response> {
    let responder = prepare(&chat, body, move |chat, body, context, mut places| {
        let job = read(chat, body, context, &mut places)?;
        let replies = Replies::submit(chat, &job.submission(), places, log)?;
        Ok(Responder::new(chat.clone(), job, replies))
    });
    responder.await?.send().await
}

/// Takes a request's place in the queue, opens the context that it names, and runs `work` on a worker thread.
pub async fn prepare<T: Send + 'static>(
    chat: &Arc<ChatService>,
    body: JsonBody,
    work: impl FnOnce(&Arc<ChatService>, &JsonBody, Option<&Context>, Places) -> Result<T> + Send + 'static,
) -> Result<T> {
    let places = chat.service.queue.enter()?;
    let (context, body) = chat.service.named_context(body).await?;
    let waits_for_model = context.as_deref().is_some_and(Context::waits_for_model) || has_files(&body);
    let _waiting = body.waiting();
    let work = move |chat: &Arc<ChatService>| work(chat, &body, context.as_deref(), places);
    if waits_for_model { chat.offload_waiting(work).await } else { chat.offload(work).await }
}
