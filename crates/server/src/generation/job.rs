//! The way from a request's body to its replies, which is the same for chat and text completions.

use std::sync::Arc;

use axum::response::Response;
use rekindle_engine::{Event, Request};
use rekindle_handoff::Context;
use serde::Serialize;

use super::options::{Delivery, Returns};
use super::replies::Replies;
use super::responder::Responder;
use super::{Fields, Places, Prompt, Speller};
use crate::body::JsonBody;
use crate::chat_service::ChatService;
use crate::error::Result;

/// One element of a response's `choices`. It gathers the events of its reply, and gives out what it has gathered
/// either after each of them or once at the end, so that chunks always add up to the whole.
pub trait Choice: Send + 'static {
    const ID_PREFIX: &'static str;
    const WHOLE_OBJECT: &'static str;
    const CHUNK_OBJECT: &'static str;
    /// Whether vLLM's fields about the prompt stand in each choice, or once beside them.
    const TELLS_PROMPT: bool;
    type Whole: Serialize;
    type Chunk: Serialize;

    fn push(&mut self, event: Event, speller: &Speller);
    fn take_chunks(&mut self, index: usize, speller: &Speller) -> Vec<Self::Chunk>;
    fn into_whole(self, index: usize, speller: &Speller) -> Self::Whole;
}

/// A request that is ready for the engine.
pub struct Job<C> {
    /// The settings for every reply.
    pub request: Request,
    pub prompts: Vec<Arc<Prompt>>,
    /// The same number for each prompt, in the prompts' order.
    pub choices: Vec<C>,
    pub delivery: Delivery,
    pub returns: Returns,
    pub fields: Fields,
}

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
