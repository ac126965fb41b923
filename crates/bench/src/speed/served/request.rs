//! One streamed completion, timed at the client.

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use reqwest::blocking::RequestBuilder;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::http::{self, Client, with};

/// It is written out already, so that sending it takes little of the time that is measured.
pub(super) struct Request {
    built: RequestBuilder,
    prompt_tokens: usize,
    /// Of all its replies together.
    reply_tokens: usize,
}

pub(super) struct Reply {
    pub sent: Instant,
    pub first_token: Instant,
    pub last_token: Instant,
    pub text: String,
    pub prompt_tokens: usize,
    /// `None` if the server does not say.
    pub cached_tokens: Option<usize>,
}

#[derive(Deserialize)]
struct Chunk {
    choices: Vec<Choice>,
    usage: Option<Usage>,
}

#[derive(Deserialize)]
struct Choice {
    text: String,
}

#[derive(Deserialize)]
struct Usage {
    prompt_tokens: usize,
    completion_tokens: usize,
    prompt_tokens_details: Option<PromptDetails>,
}

#[derive(Deserialize)]
struct PromptDetails {
    cached_tokens: Option<usize>,
}

impl Request {
    /// For exactly `reply_tokens` tokens after `prompt`, with these further `fields`. If they ask for `n` replies,
    /// those are timed as one.
    pub fn new(client: &Client, prompt: &[u32], reply_tokens: usize, fields: &Value) -> Self {
        let streamed = json!({
            "ignore_eos": true,
            // A token without text gets no chunk, and would start the clock late.
            "skip_special_tokens": false,
            "stream": true,
            "stream_options": { "include_usage": true },
        });
        let built = client.completion(prompt, reply_tokens, with(fields, streamed));
        let replies = fields["n"].as_u64().unwrap_or(1) as usize;
        Self { built, prompt_tokens: prompt.len(), reply_tokens: replies * reply_tokens }
    }

    pub fn send(self) -> Result<Reply> {
        let Self { built, prompt_tokens, reply_tokens } = self;
        let (sent, mut arrivals, mut text, mut usages) = (Instant::now(), None, String::new(), Vec::new());
        for chunk in http::events::<Chunk>(built)? {
            let (chunk, now) = (chunk?, Instant::now());
            for choice in chunk.choices {
                arrivals.get_or_insert((now, now)).1 = now;
                text += &choice.text;
            }
            // llama-server gives one for each reply.
            usages.extend(chunk.usage);
        }
        let written: usize = usages.iter().map(|usage| usage.completion_tokens).sum();
        let ((first_token, last_token), usage) = arrivals
            .zip(usages.into_iter().next())
            .context("the server streamed no reply or no usage; it must honour stream_options.include_usage")?;
        let read = usage.prompt_tokens;
        ensure!(
            (read, written) == (prompt_tokens, reply_tokens),
            "the server read {read} tokens and wrote {written} instead of {prompt_tokens} and {reply_tokens}; it must \
             take token ids as they are, honour ignore_eos, and have the context for both"
        );
        let cached_tokens = usage.prompt_tokens_details.and_then(|details| details.cached_tokens);
        Ok(Reply { sent, first_token, last_token, text, prompt_tokens, cached_tokens })
    }
}
