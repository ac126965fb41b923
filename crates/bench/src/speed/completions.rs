//! Workloads over HTTP, the same for Rekindle and for a peer.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use serde::Deserialize;
use serde_json::json;

use super::workload::Workload;
use crate::http::{self, Client};
use crate::text::Passages;

#[derive(Deserialize)]
struct Reply {
    choices: (Choice,),
    usage: Usage,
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

/// Exactly `tokens` greedy tokens after `prompt`, none of which may have been cached.
pub(super) fn complete(client: &Client, prompt: &[u32], tokens: usize) -> Result<String> {
    // The salt is vLLM's way to avoid the cache, and the switch is llama-server's.
    let more = json!({ "ignore_eos": true, "cache_salt": http::fresh_salt(), "cache_prompt": false });
    let Reply { choices: (choice,), usage } = http::answer(client.completion(prompt, tokens, more))?;
    let (server, read, written, sent) = (client.address(), usage.prompt_tokens, usage.completion_tokens, prompt.len());
    ensure!(
        (read, written) == (sent, tokens),
        "{server} read {read} tokens and wrote {written} instead of {sent} and {tokens}; it must take token ids as \
         they are, honour ignore_eos, and have the context for both"
    );
    let cached = usage.prompt_tokens_details.and_then(|details| details.cached_tokens).unwrap_or(0);
    ensure!(cached == 0, "{server} took {cached} prompt tokens from its cache; start it with prefix caching off");
    Ok(choice.text)
}

/// Sends all the workload's requests at once. Returns the time until the last answer, and each stream's text.
pub(super) fn serve(client: &Client, workload: Workload, passages: &Passages) -> Result<(Duration, Vec<String>)> {
    let (prompt, reply) = workload.lengths();
    let prompts: Vec<_> = (0..workload.streams()).map(|stream| passages.prompt(stream, prompt)).collect();
    let start = Instant::now();
    let texts = http::at_once(&prompts, |prompt| complete(client, prompt, reply))?;
    Ok((start.elapsed(), texts))
}
