//! The engine's streams for one request, merged and counted.

use std::mem::take;
use std::sync::Arc;
use std::time::Instant;

use futures_util::StreamExt;
use futures_util::stream::{self, BoxStream, SelectAll};
use rekindle_engine::{Error, Event, Hits, Request, Stream};
use serde::Serialize;
use serde_json::{Value, json};

use super::job::Submission;
use super::{Fields, Places, Prompt};
use crate::chat_service::ChatService;
use crate::error::{ApiError, Result};
use crate::request_log::RequestLog;
use crate::wire::cached_tokens_by_source;

/// A streamed reply is paused while so many of its events wait for the client. That bounds what a slow one costs.
const MAX_UNREAD_EVENTS: usize = 256;
/// Each reply has its own copy of `logit_bias`, since its penalties are added to that.
const MAX_BIASES: usize = 1 << 20;

type NumberedEvents = BoxStream<'static, (usize, Result<Event, Error>)>;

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
    log: RequestLog,
    events: SelectAll<NumberedEvents>,
    prompts: Vec<Arc<Prompt>>,
    /// For each prompt, the replies that are not listened to until its first reply has scored it.
    awaiting_scores: Vec<Vec<NumberedEvents>>,
    fields: Fields,
    /// Replies for each prompt.
    n: usize,
    submitted: Instant,
    last_tokens: Vec<Option<Instant>>,
    unfinished: usize,
    prompt_tokens: usize,
    cached_tokens: usize,
    hits: Hits,
    /// The positions of each prompt, with its prefix, and the tokens of each reply so far.
    prompt_lengths: Vec<usize>,
    generated: Vec<usize>,
    /// The most steps that a finished reply took.
    pub steps: u64,
}

impl Replies {
    /// Asks for the replies of `job`. Each keeps one of the `places` until the engine is done with it.
    pub fn submit(chat: &Arc<ChatService>, job: &Submission, mut places: Places, log: RequestLog) -> Result<Self> {
        let (n, fields) = (job.n, job.fields);
        if job.request.sampling.logit_bias.len() * n * job.prompts.len() > MAX_BIASES {
            let reason =
                format!("may have {MAX_BIASES} entries over all replies; send fewer, or ask for fewer replies");
            return Err(ApiError::invalid("logit_bias", reason));
        }
        let choices = job.prompts.iter().flat_map(|prompt| (0..n as u32).map(move |choice| (prompt, choice)));
        let requests = choices.map(|(prompt, choice)| Request {
            prompt: prompt.tokens.clone(),
            choice,
            prompt_logprobs: job.request.prompt_logprobs.filter(|_| choice == 0),
            max_unread: job.is_streamed.then_some(MAX_UNREAD_EVENTS),
            permit: Some(Arc::new(places.take_one())),
            ..job.request.clone()
        });
        let requests: Vec<Request> = requests.collect();
        let prompt_lengths: Vec<usize> = requests.iter().step_by(n).map(Request::positions).collect();
        log.record_prompt_tokens(prompt_lengths.iter().sum());
        log.record_context(job.served_from);
        // Only the replies' places may count this request from here on.
        drop(places);
        let submitted = Instant::now() - job.search.time;
        let streams = chat.engine.submit_all(requests).map_err(|error| fields.blame(error))?;

        let mut replies = Self {
            chat: chat.clone(),
            log,
            events: SelectAll::new(),
            prompts: job.prompts.to_vec(),
            awaiting_scores: job.prompts.iter().map(|_| Vec::new()).collect(),
            last_tokens: vec![None; streams.len()],
            unfinished: streams.len(),
            generated: vec![0; streams.len()],
            steps: 0,
            prompt_lengths,
            fields,
            n,
            submitted,
            prompt_tokens: job.search.prompt_tokens,
            cached_tokens: job.search.cached_tokens,
            hits: job.search.hits,
        };
        for (index, stream) in streams.into_iter().enumerate() {
            let next = move |mut stream: Stream| async move { Some(((index, stream.next_async().await?), stream)) };
            let events = stream::unfold(stream, next).boxed();
            if job.request.prompt_logprobs.is_some() && !index.is_multiple_of(n) {
                replies.awaiting_scores[index / n].push(events);
            } else {
                replies.events.push(events);
            }
        }
        Ok(replies)
    }

    /// The next event of any reply, with that reply's index.
    pub async fn next(&mut self) -> Result<Option<(usize, Event)>> {
        let Some((index, mut event)) = self.events.next().await else { return Ok(None) };
        let metrics = &self.chat.metrics;
        match &mut event {
            Ok(Event::Prefill(_)) => {}
            Ok(Event::PromptLogprobs(scores)) => {
                self.prompts[index / self.n].scores.get_or_init(|| take(scores));
                self.events.extend(take(&mut self.awaiting_scores[index / self.n]));
            }
            Ok(Event::Token(_)) => {
                self.generated[index] += 1;
                self.log.record_generated_token();
                match self.last_tokens[index].replace(Instant::now()) {
                    None => metrics.record_first_token(self.submitted.elapsed()),
                    Some(previous) => metrics.record_next_token(previous.elapsed()),
                }
            }
            Ok(Event::Finished(finish)) => {
                metrics.record_finish(finish);
                self.steps = self.steps.max(finish.steps);
                self.unfinished -= 1;
                // A prompt counts once, however many replies it has.
                if index.is_multiple_of(self.n) {
                    self.prompt_tokens += finish.prompt_tokens;
                    self.cached_tokens += finish.cached_tokens;
                    self.hits.add(finish.hits);
                    self.log.record_finish(finish);
                }
            }
            Err(_) => {
                metrics.record_end("error");
                self.unfinished -= 1;
            }
        }
        let event =
            event.map_err(|error| self.fields.blame(error)).inspect_err(|error| self.log.record_error(error))?;
        Ok(Some((index, event)))
    }

    /// Of the one reply `index`, as vLLM's `continuous_usage_stats` has it.
    pub fn so_far(&self, index: usize) -> Totals {
        Totals { usage: usage(self.prompt_lengths[index / self.n], self.generated[index]), ..Totals::default() }
    }

    /// Of the replies that have finished.
    pub fn totals(&self) -> Totals {
        let mut usage = usage(self.prompt_tokens, self.generated.iter().sum());
        usage["prompt_tokens_details"] = json!({"cached_tokens": self.cached_tokens});
        let sources = cached_tokens_by_source(self.cached_tokens, self.hits).collect();
        Totals { usage, cached_tokens_by_source: sources }
    }
}

fn usage(prompt_tokens: usize, completion_tokens: usize) -> Value {
    json!({
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
    })
}

impl Drop for Replies {
    fn drop(&mut self) {
        // Cancelled first, so that whoever sees an abort counted knows that the step under way is the reply's last.
        self.events.clear();
        self.awaiting_scores.clear();
        (0..self.unfinished).for_each(|_| self.chat.metrics.record_end("abort"));
    }
}
