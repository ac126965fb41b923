//! Sends replies as one JSON object, or as server-sent events.

use std::convert::Infallible;
use std::sync::Arc;

use axum::Json;
use axum::response::sse::{self, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use rekindle_engine::{Event, Request};
use rekindle_handoff::Context;
use rekindle_models::Tokenizer;
use serde::Serialize;

use super::options::Delivery;
use super::replies::{Replies, Totals};
use super::{Fields, Places};
use crate::body::JsonBody;
use crate::chat_service::ChatService;
use crate::error::Result;
use crate::wire::{new_id, unix_time};

/// One element of a response's `choices`. It gathers the events of its reply, and gives out what it has gathered
/// either after each of them or once at the end, so that chunks always add up to the whole.
pub trait Choice: Send + 'static {
    const ID_PREFIX: &'static str;
    const WHOLE_OBJECT: &'static str;
    const CHUNK_OBJECT: &'static str;
    type Whole: Serialize;
    type Chunk: Serialize;

    fn push(&mut self, event: Event, tokenizer: &Tokenizer);
    fn take_chunks(&mut self, index: usize) -> Vec<Self::Chunk>;
    fn into_whole(self, index: usize) -> Self::Whole;
}

/// A request that is ready for the engine.
pub struct Job<C> {
    /// The settings for every reply.
    pub request: Request,
    pub prompts: Vec<Vec<u32>>,
    /// The same number for each prompt, in the prompts' order.
    pub choices: Vec<C>,
    pub delivery: Delivery,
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
        let Job { request, prompts, choices, delivery, fields } =
            prepare(chat, &body, context.as_deref(), &mut places)?;
        let replies = Replies::submit(chat, &request, &prompts, choices.len() / prompts.len(), fields, places)?;
        Ok((replies, choices, delivery))
    };
    let (replies, choices, delivery) =
        if waits_for_model { chat.offload_waiting(start).await } else { chat.offload(start).await }?;
    let responder = Responder { head: Head { id: new_id(C::ID_PREFIX), created: unix_time(), chat }, replies, choices };
    match delivery {
        Delivery::Whole => responder.whole().await,
        Delivery::Stream { include_usage } => Ok(responder.stream(include_usage)),
    }
}

/// What every chunk of a response repeats.
struct Head {
    id: String,
    created: u64,
    chat: Arc<ChatService>,
}

#[derive(Serialize)]
struct Envelope<'a, T> {
    id: &'a str,
    object: &'static str,
    created: u64,
    model: &'a str,
    choices: Vec<T>,
    #[serde(flatten)]
    totals: Option<Totals>,
}

impl Head {
    fn wrap<T>(&self, object: &'static str, choices: Vec<T>, totals: Option<Totals>) -> Envelope<'_, T> {
        Envelope { id: &self.id, object, created: self.created, model: &self.chat.service.model_name, choices, totals }
    }
}

struct Responder<C> {
    head: Head,
    replies: Replies,
    choices: Vec<C>,
}

impl<C: Choice> Responder<C> {
    /// Hands the next event to its choice, and returns that choice's index.
    async fn advance(&mut self) -> Result<Option<usize>> {
        let Some((index, event)) = self.replies.next().await? else { return Ok(None) };
        self.choices[index].push(event, &self.head.chat.engine.model().tokenizer);
        Ok(Some(index))
    }

    async fn whole(mut self) -> Result<Response> {
        while self.advance().await?.is_some() {}
        let choices = self.choices.into_iter().enumerate().map(|(index, choice)| choice.into_whole(index)).collect();
        Ok(Json(self.head.wrap(C::WHOLE_OBJECT, choices, Some(self.replies.totals()))).into_response())
    }

    fn stream(self, include_usage: bool) -> Response {
        let batches = stream::unfold(Some(self), move |responder| async move {
            let mut responder = responder?;
            let last = match responder.advance().await {
                Ok(Some(index)) => return Some((responder.chunks(index, include_usage), Some(responder))),
                Ok(None) => include_usage.then(|| responder.chunk(Vec::new(), Some(responder.replies.totals()))),
                Err(error) => Some(data(&error.body())),
            };
            Some((last.into_iter().chain([sse::Event::default().data("[DONE]")]).collect(), None))
        });
        let events = batches.flat_map(stream::iter).map(Ok::<_, Infallible>);
        // The header stops nginx from holding events back.
        ([("x-accel-buffering", "no")], Sse::new(events).keep_alive(KeepAlive::new())).into_response()
    }

    fn chunks(&mut self, index: usize, include_usage: bool) -> Vec<sse::Event> {
        let chunks = self.choices[index].take_chunks(index).into_iter();
        chunks.map(|chunk| self.chunk(vec![chunk], include_usage.then(Totals::default))).collect()
    }

    fn chunk(&self, choices: Vec<C::Chunk>, totals: Option<Totals>) -> sse::Event {
        data(&self.head.wrap(C::CHUNK_OBJECT, choices, totals))
    }
}

fn data(value: &impl Serialize) -> sse::Event {
    sse::Event::default().json_data(value).expect("wire types have only string keys")
}
