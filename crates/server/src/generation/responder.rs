//! Sends replies as one JSON object, or as server-sent events.

use std::convert::Infallible;
use std::mem::take;
use std::sync::Arc;

use axum::body::Body;
use axum::http::header;
use axum::response::sse::{self, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use rekindle_engine::{Event, StopReason};
use serde::Serialize;
use serde_json::Value;

use super::job::{Choice, Job};
use super::logprobs::Speller;
use super::options::{Delivery, Returns, StreamUsage};
use super::prompt::{Prompt, PromptFields};
use super::replies::{Replies, Totals};
use crate::chat_service::ChatService;
use crate::error::Result;
use crate::wire::{new_id, unix_time};

/// In a whole response: how many of the model's steps it took, those in the queue included.
pub const STEPS_HEADER: &str = "x-rekindle-steps";
const ONLY_STRING_KEYS: &str = "wire types have only keys that JSON can write";

#[derive(Serialize)]
struct Envelope<'a, T> {
    id: &'a str,
    object: &'static str,
    created: u64,
    model: &'a str,
    choices: Vec<WireChoice<T>>,
    #[serde(flatten)]
    totals: Option<Totals>,
    #[serde(flatten)]
    prompt: Option<PromptFields>,
}

/// A route's own choice, and what vLLM adds to it.
#[derive(Serialize)]
struct WireChoice<T> {
    #[serde(flatten)]
    choice: T,
    #[serde(skip_serializing_if = "Option::is_none")]
    stop_reason: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    token_ids: Option<Vec<u32>>,
    #[serde(flatten)]
    prompt: Option<PromptFields>,
}

/// What vLLM's additions to one choice still have to tell.
#[derive(Default)]
struct Additions {
    token_ids: Vec<u32>,
    stop_reason: Option<Value>,
    prompt_sent: bool,
}

pub struct Responder<C> {
    id: String,
    created: u64,
    chat: Arc<ChatService>,
    replies: Replies,
    prompts: Vec<Arc<Prompt>>,
    choices: Vec<C>,
    additions: Vec<Additions>,
    stop_strings: Vec<String>,
    speller: Speller,
    returns: Returns,
    delivery: Delivery,
    /// Whether an envelope has told of the prompt.
    prompt_sent: bool,
}

impl<C: Choice> Responder<C> {
    pub fn new(chat: Arc<ChatService>, job: Job<C>, replies: Replies) -> Self {
        let Job { request, prompts, choices, delivery, returns, .. } = job;
        Self {
            id: new_id(C::ID_PREFIX),
            created: unix_time(),
            speller: Speller { tokenizer: chat.engine.model().tokenizer.clone(), as_ids: returns.tokens_as_ids },
            additions: choices.iter().map(|_| Additions::default()).collect(),
            stop_strings: request.stop,
            prompt_sent: false,
            chat,
            replies,
            prompts,
            choices,
            returns,
            delivery,
        }
    }

    pub async fn send(self) -> Result<Response> {
        match self.delivery {
            Delivery::Whole => self.whole().await,
            Delivery::Stream(usage) => Ok(self.stream(usage)),
        }
    }

    /// Hands the next event to its choice, and returns that choice's index.
    async fn advance(&mut self) -> Result<Option<usize>> {
        let Some((index, event)) = self.replies.next().await? else { return Ok(None) };
        match &event {
            Event::Token(token) => self.additions[index].token_ids.push(token.id),
            Event::Finished(finish) => {
                self.additions[index].stop_reason = finish.stop_reason.map(|reason| match reason {
                    StopReason::String(index) => self.stop_strings[index].as_str().into(),
                    StopReason::Token(token) => token.into(),
                });
            }
            Event::Prefill(_) | Event::PromptLogprobs(_) => {}
        }
        self.choices[index].push(event, &self.speller);
        Ok(Some(index))
    }

    /// Each choice is written only when the client is ready for it, since each may repeat a long scored prompt.
    async fn whole(mut self) -> Result<Response> {
        const OPENING: &str = r#""choices":["#;
        while self.advance().await?.is_some() {}
        let envelope = self.envelope::<()>(C::WHOLE_OBJECT, Vec::new(), Some(self.replies.totals()));
        let envelope = serde_json::to_string(&envelope).expect(ONLY_STRING_KEYS);
        let (head, tail) = envelope.split_once(OPENING).expect("quotes inside strings are escaped");
        let (head, tail) = ([head, OPENING].concat().into_bytes(), tail.as_bytes().to_vec());

        let (count, steps, choices) = (self.choices.len(), self.replies.steps, take(&mut self.choices));
        let written = choices.into_iter().enumerate().map(move |(index, choice)| {
            let whole = choice.into_whole(index, &self.speller);
            let mut json = if index > 0 { b",".to_vec() } else { Vec::new() };
            serde_json::to_writer(&mut json, &self.with_additions(index, whole, true)).expect(ONLY_STRING_KEYS);
            json
        });
        let parts = [head].into_iter().chain(written).chain([tail]);
        let body = match count {
            1 => Body::from(Vec::from_iter(parts).concat()),
            _ => Body::from_stream(stream::iter(parts.map(Ok::<_, Infallible>))),
        };
        Ok(([(header::CONTENT_TYPE, "application/json")], [(STEPS_HEADER, steps)], body).into_response())
    }

    fn stream(self, usage: StreamUsage) -> Response {
        let batches = stream::unfold(Some(self), move |responder| async move {
            let mut responder = responder?;
            let last = match responder.advance().await {
                Ok(Some(index)) => return Some((responder.chunks(index, usage), Some(responder))),
                Ok(None) if usage == StreamUsage::Never => None,
                Ok(None) => Some(responder.chunk(Vec::new(), Some(responder.replies.totals()))),
                Err(error) => Some(data(&error.body())),
            };
            Some((last.into_iter().chain([sse::Event::default().data("[DONE]")]).collect(), None))
        });
        let events = batches.flat_map(stream::iter).map(Ok::<_, Infallible>);
        // The header stops nginx from holding events back.
        ([("x-accel-buffering", "no")], Sse::new(events).keep_alive(KeepAlive::new())).into_response()
    }

    fn chunks(&mut self, index: usize, usage: StreamUsage) -> Vec<sse::Event> {
        let chunks = self.choices[index].take_chunks(index, &self.speller);
        let count = chunks.len();
        let event = |(number, chunk)| {
            let totals = match usage {
                StreamUsage::Never => None,
                StreamUsage::AtTheEnd => Some(Totals::default()),
                StreamUsage::Continuous => Some(self.replies.so_far(index)),
            };
            let choice = self.with_additions(index, chunk, number == count);
            self.chunk(vec![choice], totals)
        };
        (1..).zip(chunks).map(event).collect()
    }

    fn chunk(&mut self, choices: Vec<WireChoice<C::Chunk>>, totals: Option<Totals>) -> sse::Event {
        data(&self.envelope(C::CHUNK_OBJECT, choices, totals))
    }

    /// The tokens that have not been told go with the `last` of the chunks that they caused.
    fn with_additions<T>(&mut self, index: usize, choice: T, last: bool) -> WireChoice<T> {
        let n = self.additions.len() / self.prompts.len();
        let additions = &mut self.additions[index];
        let tells_prompt = C::TELLS_PROMPT && !std::mem::replace(&mut additions.prompt_sent, true);
        let token_ids = if last { take(&mut additions.token_ids) } else { Vec::new() };
        WireChoice {
            choice,
            stop_reason: additions.stop_reason.take_if(|_| last),
            token_ids: self.returns.token_ids.then_some(token_ids),
            prompt: tells_prompt.then(|| self.prompts[index / n].fields(self.returns, &self.speller)),
        }
    }

    fn envelope<T>(
        &mut self,
        object: &'static str,
        choices: Vec<WireChoice<T>>,
        totals: Option<Totals>,
    ) -> Envelope<'_, T> {
        let tells_prompt = !C::TELLS_PROMPT && !std::mem::replace(&mut self.prompt_sent, true);
        let prompt = tells_prompt.then(|| self.prompts[0].fields(self.returns, &self.speller));
        Envelope {
            id: &self.id,
            object,
            created: self.created,
            model: &self.chat.service.model_name,
            choices,
            totals,
            prompt,
        }
    }
}

fn data(value: &impl Serialize) -> sse::Event {
    sse::Event::default().json_data(value).expect(ONLY_STRING_KEYS)
}
