//! Checks that Rekindle and a peer say the same. Exactness alone would not notice an answer that is always wrong.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use rekindle_engine::{Drafting, Engine, Request, Token};
use rekindle_models::Tokenizer;
use serde::Deserialize;
use serde_json::json;

use crate::http::{self, Client};
use crate::text::{self, PREDICTABLE};

const TOKENS: usize = 8;
/// Engines round differently, so either may choose a runner-up whose log-probability is closer than this to the best.
const CLEAR_LEAD: f32 = 0.5;

#[derive(Deserialize)]
struct Reply<T> {
    choices: (T,),
}

#[derive(Deserialize)]
struct Written {
    text: String,
}

#[derive(Deserialize)]
struct Scored {
    token_ids: Vec<u32>,
    logprobs: Logprobs,
}

#[derive(Deserialize)]
struct Logprobs {
    top_logprobs: Vec<BTreeMap<String, f32>>,
}

/// The number of tokens on which a peer agrees with the bare engine. The peer's `continuation` is the text of so many
/// greedy tokens after a prompt. Both are `None` if it gives no output.
pub(super) fn of_engine(
    engine: &Engine,
    continuation: impl FnOnce(&[u32], usize) -> Result<Option<String>>,
) -> Result<Option<usize>> {
    let prompt = text::encode(engine.model(), PREDICTABLE)?;
    let Some(theirs) = continuation(&prompt, TOKENS)? else { return Ok(None) };
    let request = Request { max_tokens: Some(TOKENS), ignore_eos: true, logprobs: Some(2), ..Request::new(prompt) };
    let tokens = engine.submit(Request { drafting: Drafting::Off, ..request })?.wait()?.tokens;
    let lead = |token: &Token| token.logprobs.as_ref().map_or(0.0, |all| all.top[0].1 - all.top[1].1);
    compare(&engine.model().tokenizer, tokens.iter().map(|token| (token.id, lead(token))), &theirs).map(Some)
}

/// The same for two servers.
pub(super) fn of_servers(ours: &Client, theirs: &Client, tokenizer: &Tokenizer) -> Result<Option<usize>> {
    let prompt = tokenizer.encode_text(PREDICTABLE)?;
    let Reply { choices: (Written { text },) } =
        http::answer(theirs.completion(&prompt, TOKENS, json!({ "ignore_eos": true })))?;
    let more =
        json!({ "ignore_eos": true, "logprobs": 2, "return_token_ids": true, "return_tokens_as_token_ids": true });
    let Reply { choices: (Scored { token_ids, logprobs },) } = http::answer(ours.completion(&prompt, TOKENS, more))?;
    // A greedy token is one of the two likeliest, so each position has just those.
    let lead = |top: BTreeMap<String, f32>| top.into_values().reduce(|one, other| (one - other).abs()).unwrap_or(0.0);
    compare(tokenizer, token_ids.into_iter().zip(logprobs.top_logprobs.into_iter().map(lead)), &text).map(Some)
}

/// `ours` has each token and its lead over the runner-up. Counts those before the first close call.
fn compare(tokenizer: &Tokenizer, ours: impl Iterator<Item = (u32, f32)>, theirs: &str) -> Result<usize> {
    // Servers differ in how they show special tokens and parts of characters, and in whether they pass a stop token.
    let is_plain = |token| !tokenizer.is_special(token) && str::from_utf8(tokenizer.token_bytes(token)).is_ok();
    let sure = ours.take_while(|&(token, lead)| is_plain(token) && lead >= CLEAR_LEAD);
    let sure = Vec::from_iter(sure.map(|(token, _)| token));
    let ours = text::spell(tokenizer, &sure);
    ensure!(
        theirs.trim_start().starts_with(ours.trim_start()),
        "after {PREDICTABLE:?} Rekindle writes {ours:?}, but the peer writes {theirs:?}; give both the same weights"
    );
    Ok(sure.len())
}
