//! The engine's streams for one request, merged and counted.

use std::sync::Arc;
use std::time::Instant;

use futures_util::StreamExt;
use futures_util::stream::{self, BoxStream, SelectAll};
use rekindle_engine::{Error, Event, Hits, Request, Stream, Tier};
use serde::Serialize;
use serde_json::{Value, json};

use super::Places;
use crate::chat_service::ChatService;
use crate::error::{ApiError, Result};

/// The request's fields that the engine's prompt and grammar were made from, to name in an error.
#[derive(Clone, Copy)]
pub struct Fields {
    pub prompt: &'static str,
    pub grammar: &'static str,
}

impl Fields {
    pub fn blame(self, error: Error) -> ApiError {
        ApiError::from_engine(error, self.prompt, self.grammar)
    }
}

/// What a whole response, or the last chunk of a stream, says of all replies together.
#[derive(Default, Serialize)]
pub struct Totals {
    /// OpenAI's. It is null in the chunks before the last.
    usage: Value,
    /// Stands beside `usage`, in which some clients take every detail for a number.
    #[serde(skip_serializing_if = "Value::is_null")]
    cached_tokens_by_source: Value,
}

/// Dropping this cancels the replies that have not ended.
pub struct Replies {
    chat: Arc<ChatService>,
    events: SelectAll<BoxStream<'static, (usize, Result<Event, Error>)>>,
    fields: Fields,
    /// Replies for each prompt.
    n: usize,
    submitted: Instant,
    last_tokens: Vec<Option<Instant>>,
    unfinished: usize,
    prompt_tokens: usize,
    cached_tokens: usize,
    hits: Hits,
    completion_tokens: usize,
    _places: Places,
}

impl Replies {
    /// Asks for `n` replies to each of `prompts`, with the settings of `request`.
    pub fn submit(
        chat: &Arc<ChatService>,
        request: &Request,
        prompts: &[Vec<u32>],
        n: usize,
        fields: Fields,
        places: Places,
    ) -> Result<Self> {
        let requests = prompts.iter().flat_map(|prompt| {
            (0..n as u32).map(|choice| Request { prompt: prompt.clone(), choice, ..request.clone() })
        });
        let submitted = Instant::now();
        let streams = chat.engine.submit_all(requests.collect()).map_err(|error| fields.blame(error))?;
        let numbered = |(index, stream): (usize, Stream)| {
            let next = move |mut stream: Stream| async move { Some(((index, stream.next_async().await?), stream)) };
            stream::unfold(stream, next).boxed()
        };
        Ok(Self {
            chat: chat.clone(),
            last_tokens: vec![None; streams.len()],
            unfinished: streams.len(),
            events: streams.into_iter().enumerate().map(numbered).collect(),
            fields,
            n,
            submitted,
            prompt_tokens: 0,
            cached_tokens: 0,
            hits: Hits::default(),
            completion_tokens: 0,
            _places: places,
        })
    }

    /// The next event of any reply, with that reply's index.
    pub async fn next(&mut self) -> Result<Option<(usize, Event)>> {
        let Some((index, event)) = self.events.next().await else { return Ok(None) };
        let metrics = &self.chat.metrics;
        match &event {
            Ok(Event::Reading(_) | Event::PromptLogprobs(_)) => {}
            Ok(Event::Token(_)) => match self.last_tokens[index].replace(Instant::now()) {
                None => metrics.record_first_token(self.submitted.elapsed()),
                Some(previous) => metrics.record_next_token(previous.elapsed()),
            },
            Ok(Event::Finished(finish)) => {
                metrics.record_finish(finish);
                self.unfinished -= 1;
                self.completion_tokens += finish.completion_tokens;
                // A prompt counts once, however many replies it has.
                if index.is_multiple_of(self.n) {
                    self.prompt_tokens += finish.prompt_tokens;
                    self.cached_tokens += finish.cached_tokens;
                    self.hits.add(finish.hits);
                }
            }
            Err(_) => {
                metrics.record_end("error");
                self.unfinished -= 1;
            }
        }
        event.map(|event| Some((index, event))).map_err(|error| self.fields.blame(error))
    }

    /// Of the replies that have finished.
    pub fn totals(&self) -> Totals {
        let usage = json!({
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "total_tokens": self.prompt_tokens + self.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self.cached_tokens},
        });
        let mut sources: Value = Tier::ALL.into_iter().map(|tier| (tier.to_string(), self.hits.get(tier))).collect();
        // What no tier had came from the file of a named context.
        sources["context"] = self.cached_tokens.saturating_sub(self.hits.total()).into();
        Totals { usage, cached_tokens_by_source: sources }
    }
}

impl Drop for Replies {
    fn drop(&mut self) {
        // Cancelled first, so that whoever sees an abort counted knows that the step under way is the reply's last.
        self.events.clear();
        (0..self.unfinished).for_each(|_| self.chat.metrics.record_end("abort"));
    }
}
