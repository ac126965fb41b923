//! Checks that Rekindle and a peer say the same. Exactness alone would not notice an answer that is always wrong.

use anyhow::{Result, ensure};
use rekindle_engine::{Engine, Request, Token};

use super::peer::Peer;
use crate::text;

const TOKENS: usize = 8;
/// Engines round differently, so either may choose a runner-up whose log-probability is closer than this to the best.
const CLEAR_LEAD: f32 = 0.5;

/// The number of tokens on which both agree: those before the first close call. `None` if the peer gives no output.
pub(super) fn check(engine: &Engine, peer: &mut dyn Peer) -> Result<Option<usize>> {
    let model = engine.model();
    let prompt = text::encode(model, text::PREDICTABLE)?;
    let Some(theirs) = peer.continuation(&prompt, TOKENS, model)? else { return Ok(None) };
    let request = Request { max_tokens: Some(TOKENS), ignore_eos: true, logprobs: Some(2), ..Request::new(prompt) };
    let tokens = engine.submit(request)?.wait()?.tokens;

    // Servers differ in how they show special tokens and parts of characters, and in whether they pass a stop token.
    let plain = |token: &Token| {
        !model.tokenizer.is_special(token.id) && str::from_utf8(model.tokenizer.token_bytes(token.id)).is_ok()
    };
    let clear = |token: &Token| token.logprobs.iter().any(|all| all.top[0].1 - all.top[1].1 >= CLEAR_LEAD);
    let sure: Vec<u32> = tokens.iter().take_while(|token| plain(token) && clear(token)).map(|token| token.id).collect();
    let ours = text::spell(model, &sure);
    ensure!(
        theirs.trim_start().starts_with(ours.trim_start()),
        "after {:?} Rekindle writes {ours:?}, but {} writes {theirs:?}; give both the same weights",
        text::PREDICTABLE,
        peer.name()
    );
    Ok(Some(sure.len()))
}
