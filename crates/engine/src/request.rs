//! What a caller asks for, and the ranges that it must keep.

use std::any::Any;
use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::Arc;

use rekindle_dialect::{Nesting, ReplyParser};
use rekindle_models::{Marker, ReasoningParser};

use crate::{Drafting, Error, Grammar, MAX_TOP_LOGPROBS, Prefix, Result};

const MAX_STOPS: usize = 64;
const MAX_STOP_BYTES: usize = 1024;
const MAX_STOP_TOKENS: usize = 1024;

/// How tokens are sampled. The default is greedy. [`rekindle_kernels::sampling`] gives the order of the steps.
#[derive(Debug, Clone, PartialEq)]
pub struct Sampling {
    /// 0 is greedy.
    pub temperature: f32,
    /// 0 keeps every token.
    pub top_k: u32,
    pub top_p: f32,
    pub min_p: f32,
    /// Divides the positive logits, and multiplies the negative ones, of tokens in the prompt or the reply.
    pub repetition_penalty: f32,
    /// Subtracted from a token's logit for each time that it stands in the reply.
    pub frequency_penalty: f32,
    /// Subtracted once from the logit of each token that stands in the reply.
    pub presence_penalty: f32,
    pub logit_bias: BTreeMap<u32, f32>,
    /// `None` draws one.
    pub seed: Option<u64>,
}

impl Default for Sampling {
    fn default() -> Self {
        Self {
            temperature: 0.0,
            top_k: 0,
            top_p: 1.0,
            min_p: 0.0,
            repetition_penalty: 1.0,
            frequency_penalty: 0.0,
            presence_penalty: 0.0,
            logit_bias: BTreeMap::new(),
            seed: None,
        }
    }
}

/// The parts of a chat model's reply, as far as its stops depend on them.
#[derive(Clone)]
pub struct ReplyFormat {
    /// Stop strings count only in what this takes for the answer.
    pub reasoning: ReasoningParser,
    /// The tokens at which one part ends and another starts. No text is held back past them.
    pub markers: Vec<u32>,
    /// Ends the answer as the model's own stop tokens do, unless it stands in a JSON string, such as a call's argument.
    pub end_of_turn: Option<Marker>,
    /// Where the answer stands in any JSON that it has begun.
    pub nesting: Nesting,
    /// If the reply may call tools, this finds where the model goes on past its calls, which also ends the turn.
    pub calls: Option<ReplyParser>,
}

impl ReplyFormat {
    pub(crate) fn nesting_after(&self, answer: &str) -> Nesting {
        self.nesting.after(answer, self.calls.as_ref().is_some_and(ReplyParser::is_in_arguments))
    }

    pub(crate) fn without_end_of_turn(self) -> Self {
        Self { end_of_turn: None, calls: None, ..self }
    }
}

#[derive(Clone, Default)]
pub struct Request {
    /// What stands before the prompt.
    pub prefix: Option<Prefix>,
    pub prompt: Vec<u32>,
    /// So many of the prompt's first tokens, such as a document's, will start other prompts too. Sliding windows and
    /// recurrent layers can resume only where the cache has kept them, and it keeps them there.
    pub shared_tokens: usize,
    /// `None` runs to the end of the context. 0 only reads the prompt into the cache.
    pub max_tokens: Option<usize>,
    pub sampling: Sampling,
    /// Tells apart parallel replies that share a seed.
    pub choice: u32,
    /// Strings that end the reply, and are not part of it.
    pub stop: Vec<String>,
    /// Tokens that end the reply like the model's own stop tokens, also with `ignore_eos`.
    pub stop_token_ids: Vec<u32>,
    /// Keeps the stop string or stop token at the end of the reply's text. The model's own stop tokens need `spell_eos`.
    pub include_stop: bool,
    pub spell_eos: bool,
    /// No stop token is sampled and no stop string counts until the reply has so many tokens.
    pub min_tokens: usize,
    /// The only tokens that may be sampled.
    pub allowed_token_ids: Option<Arc<[u32]>>,
    /// Token sequences that the reply may not complete.
    pub bad_words: Arc<[Vec<u32>]>,
    /// Goes on past the model's stop tokens.
    pub ignore_eos: bool,
    /// Reports each generated token's log-probability, with this many likeliest tokens.
    pub logprobs: Option<usize>,
    /// The same for the prompt's tokens. It needs their logits, so the prompt is computed even if it is cached.
    pub prompt_logprobs: Option<usize>,
    /// Reports each scored prompt token's rank too.
    pub prompt_ranks: bool,
    /// Tokens whose log-probabilities follow those of the likeliest, in this order, if `logprobs` is set.
    pub candidates: Vec<u32>,
    pub grammar: Option<Grammar>,
    /// `None` for a reply that is all one text.
    pub format: Option<ReplyFormat>,
    pub drafting: Drafting,
    /// Requests share cached KV only if they have the same salt.
    pub cache_salt: Option<String>,
    /// The reply goes on from the prompt's text instead of starting a message, so a space at its start is kept.
    pub continues_text: bool,
    /// Spells out special tokens, other than the stop token, in the reply's text.
    pub keep_special_tokens: bool,
    /// Pauses the reply while its stream has this many unread events.
    pub max_unread: Option<usize>,
    /// Dropped when the engine is done with the request, even if its stream has not been read to the end.
    pub permit: Option<Arc<dyn Any + Send + Sync>>,
}

impl Request {
    /// A greedy request with no limit.
    pub fn new(prompt: Vec<u32>) -> Self {
        Self { prompt, ..Self::default() }
    }

    /// The positions that its prefix and its prompt take together.
    pub fn positions(&self) -> usize {
        self.prefix.as_ref().map_or(0, Prefix::positions) + self.prompt.len()
    }

    /// The tokens that its prefix is known to stand for, and then its prompt.
    pub fn text(&self) -> impl Iterator<Item = u32> {
        self.prefix.iter().flat_map(|prefix| &prefix.0.tokens).chain(&self.prompt).copied()
    }

    pub(crate) fn validate(&self, vocab_size: usize) -> Result<()> {
        if self.prompt.is_empty() {
            return Err(Error::invalid("prompt", "has no tokens"));
        }
        in_vocabulary("prompt", &self.prompt, vocab_size)?;
        in_vocabulary("logit_bias", self.sampling.logit_bias.keys(), vocab_size)?;
        in_vocabulary("candidates", &self.candidates, vocab_size)?;
        in_vocabulary("stop_token_ids", &self.stop_token_ids, vocab_size)?;
        in_vocabulary("allowed_token_ids", self.allowed_token_ids.as_deref().unwrap_or_default(), vocab_size)?;
        in_vocabulary("bad_words", self.bad_words.iter().flatten(), vocab_size)?;
        self.validate_settings()
    }

    /// Checks the ranges that are the same for every model.
    pub fn validate_settings(&self) -> Result<()> {
        if self.stop.len() > MAX_STOPS || self.stop.iter().any(|stop| stop.is_empty() || stop.len() > MAX_STOP_BYTES) {
            return Err(Error::invalid(
                "stop",
                format!("takes up to {MAX_STOPS} strings of 1 to {MAX_STOP_BYTES} bytes"),
            ));
        }
        if self.stop_token_ids.len() > MAX_STOP_TOKENS {
            return Err(Error::invalid("stop_token_ids", format!("takes up to {MAX_STOP_TOKENS} token ids")));
        }
        if self.allowed_token_ids.as_ref().is_some_and(|tokens| tokens.is_empty()) {
            return Err(Error::invalid("allowed_token_ids", "is empty; leave it out to allow every token"));
        }
        if let Some(max_tokens) = self.max_tokens.filter(|&max_tokens| max_tokens < self.min_tokens) {
            return Err(Error::invalid("min_tokens", format!("must be at most max_tokens, which is {max_tokens}")));
        }
        for (field, count) in [("logprobs", self.logprobs), ("prompt_logprobs", self.prompt_logprobs)] {
            if count > Some(MAX_TOP_LOGPROBS) {
                return Err(Error::invalid(field, format!("must be at most {MAX_TOP_LOGPROBS}")));
            }
        }
        self.sampling.validate()
    }
}

impl Sampling {
    pub fn validate(&self) -> Result<()> {
        in_range("temperature", self.temperature, 0.0..=100.0)?;
        in_range("top_p", self.top_p, 0.0..=1.0)?;
        in_range("min_p", self.min_p, 0.0..=1.0)?;
        in_range("repetition_penalty", self.repetition_penalty, 0.01..=100.0)?;
        in_range("frequency_penalty", self.frequency_penalty, -2.0..=2.0)?;
        in_range("presence_penalty", self.presence_penalty, -2.0..=2.0)?;
        self.logit_bias.values().try_for_each(|&bias| in_range("logit_bias", bias, -100.0..=100.0))
    }
}

fn in_range(field: &'static str, value: f32, range: RangeInclusive<f32>) -> Result<()> {
    if range.contains(&value) {
        return Ok(());
    }
    Err(Error::invalid(field, format!("must be between {} and {}, not {value}", range.start(), range.end())))
}

fn in_vocabulary<'a>(field: &'static str, tokens: impl IntoIterator<Item = &'a u32>, vocab_size: usize) -> Result<()> {
    match tokens.into_iter().find(|&&token| token as usize >= vocab_size) {
        Some(token) => {
            Err(Error::invalid(field, format!("has token id {token}, but the model's ids end at {}", vocab_size - 1)))
        }
        None => Ok(()),
    }
}
