//! The request fields that chat and text completions have in common.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use rekindle_engine::{Model, Request, Sampling};
use rekindle_models::SamplingDefaults;
use serde::Deserialize;

use crate::error::{ApiError, Result};
use crate::wire::{TextOr, whole_number};

const MAX_N: usize = 128;
const MAX_SALT_CHARS: usize = 1024;
const MAX_BAD_WORDS: usize = 1024;
const MAX_BAD_WORD_BYTES: usize = 256;

#[derive(Deserialize)]
pub struct Options {
    #[serde(default, deserialize_with = "whole_number")]
    max_tokens: Option<i64>,
    max_completion_tokens: Option<usize>,
    #[serde(default, deserialize_with = "whole_number")]
    min_tokens: Option<usize>,
    n: Option<usize>,
    best_of: Option<usize>,
    stream: Option<bool>,
    stream_options: Option<StreamOptions>,
    stop: Option<TextOr<Vec<String>>>,
    stop_token_ids: Option<Vec<u32>>,
    include_stop_str_in_output: Option<bool>,
    allowed_token_ids: Option<BTreeSet<u32>>,
    bad_words: Option<Vec<String>>,
    seed: Option<serde_json::Number>,
    temperature: Option<f32>,
    #[serde(default, deserialize_with = "whole_number")]
    top_k: Option<i64>,
    top_p: Option<f32>,
    min_p: Option<f32>,
    repetition_penalty: Option<f32>,
    frequency_penalty: Option<f32>,
    presence_penalty: Option<f32>,
    logit_bias: Option<BTreeMap<String, f32>>,
    ignore_eos: Option<bool>,
    skip_special_tokens: Option<bool>,
    cache_salt: Option<String>,
    prompt_logprobs: Option<usize>,
    return_token_ids: Option<bool>,
    return_tokens_as_token_ids: Option<bool>,
    return_prompt_text: Option<bool>,
}

#[derive(Deserialize)]
#[serde(expecting = "an object")]
struct StreamOptions {
    include_usage: Option<bool>,
    continuous_usage_stats: Option<bool>,
}

/// How a response is sent.
#[derive(Clone, Copy)]
pub enum Delivery {
    Whole,
    Stream(StreamUsage),
}

/// Which chunks of a stream have `usage`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum StreamUsage {
    Never,
    AtTheEnd,
    Continuous,
}

/// Which of vLLM's additions a response has.
#[derive(Clone, Copy)]
pub struct Returns {
    /// With so many likeliest tokens.
    pub prompt_logprobs: Option<usize>,
    pub token_ids: bool,
    pub tokens_as_ids: bool,
    pub prompt_text: bool,
}

impl Returns {
    /// The field that asks to be told the whole prompt, if one does.
    pub fn prompt_field(self) -> Option<&'static str> {
        let fields = [
            ("prompt_logprobs", self.prompt_logprobs.is_some()),
            ("return_token_ids", self.token_ids),
            ("return_prompt_text", self.prompt_text),
        ];
        fields.into_iter().find_map(|(field, asked)| asked.then_some(field))
    }
}

pub fn checked_salt(cache_salt: Option<String>) -> Result<Option<String>> {
    if cache_salt.as_ref().is_some_and(|salt| !(1..=MAX_SALT_CHARS).contains(&salt.chars().count())) {
        return Err(ApiError::invalid("cache_salt", format!("must have 1 to {MAX_SALT_CHARS} characters")));
    }
    Ok(cache_salt)
}

impl Options {
    pub fn n(&self) -> Result<usize> {
        match self.n.unwrap_or(1) {
            n if self.best_of > Some(n) => Err(ApiError::invalid(
                "best_of",
                "is not supported; ask for n replies with logprobs, and choose among them",
            )),
            n @ 1..=MAX_N => Ok(n),
            n => Err(ApiError::invalid("n", format!("must be between 1 and {MAX_N}, not {n}"))),
        }
    }

    /// `None` is no limit, which llama-server's clients ask for with -1.
    pub fn max_tokens(&self, default: Option<usize>) -> Result<Option<usize>> {
        let negative = |_| ApiError::invalid("max_tokens", "must be a count, or -1 for no limit");
        let older = match self.max_tokens {
            None => default,
            Some(-1) => None,
            Some(count) => Some(count.try_into().map_err(negative)?),
        };
        match self.max_completion_tokens {
            Some(0) => Err(ApiError::invalid("max_completion_tokens", "must be at least 1")),
            newer => Ok(newer.or(older)),
        }
    }

    pub fn delivery(&self) -> Delivery {
        let usage = match self.stream_options {
            Some(StreamOptions { include_usage: Some(true), continuous_usage_stats: Some(true) }) => {
                StreamUsage::Continuous
            }
            Some(StreamOptions { include_usage: Some(true), .. }) => StreamUsage::AtTheEnd,
            _ => StreamUsage::Never,
        };
        if self.stream == Some(true) { Delivery::Stream(usage) } else { Delivery::Whole }
    }

    pub fn returns(&self) -> Returns {
        Returns {
            prompt_logprobs: self.prompt_logprobs,
            token_ids: self.return_token_ids == Some(true),
            tokens_as_ids: self.return_tokens_as_token_ids == Some(true),
            prompt_text: self.return_prompt_text == Some(true),
        }
    }

    /// The engine's request, but for its prompt, its length and what the route adds.
    pub fn request(&self, model: &Model, defaults: &SamplingDefaults) -> Result<Request> {
        let (include_stop, keep_special_tokens) =
            (self.include_stop_str_in_output == Some(true), self.skip_special_tokens == Some(false));
        Ok(Request {
            sampling: self.sampling(defaults)?,
            stop: self.stops(),
            ignore_eos: self.ignore_eos == Some(true),
            stop_token_ids: self.stop_token_ids.clone().unwrap_or_default(),
            include_stop,
            spell_eos: include_stop && keep_special_tokens,
            min_tokens: self.min_tokens.unwrap_or(0),
            allowed_token_ids: self.allowed_token_ids.as_ref().map(|tokens| tokens.iter().copied().collect()),
            bad_words: self.bad_words(model)?,
            prompt_logprobs: self.prompt_logprobs,
            prompt_ranks: self.prompt_logprobs.is_some(),
            keep_special_tokens,
            cache_salt: checked_salt(self.cache_salt.clone())?,
            ..Request::default()
        })
    }

    /// Each word's tokens as it starts a text, and as it follows a space.
    fn bad_words(&self, model: &Model) -> Result<Arc<[Vec<u32>]>> {
        let words = self.bad_words.as_deref().unwrap_or_default();
        if words.len() > MAX_BAD_WORDS || words.iter().any(|word| word.is_empty() || word.len() > MAX_BAD_WORD_BYTES) {
            let reason = format!("takes up to {MAX_BAD_WORDS} words of 1 to {MAX_BAD_WORD_BYTES} bytes");
            return Err(ApiError::invalid("bad_words", reason));
        }
        let spellings = words.iter().flat_map(|word| match word.trim_start() {
            "" => vec![word.clone()],
            word => vec![word.to_owned(), format!(" {word}")],
        });
        let encoded: Result<_, _> = spellings.map(|text| model.tokenizer.encode_raw(&text, false)).collect();
        encoded.map_err(|error| ApiError::invalid("bad_words", format!("cannot be used: {error}")))
    }

    /// Front ends send an empty string for a stop field that was left blank.
    fn stops(&self) -> Vec<String> {
        let stops = match &self.stop {
            None => &[],
            Some(TextOr::Text(stop)) => std::slice::from_ref(stop),
            Some(TextOr::Other(stops)) => stops.as_slice(),
        };
        stops.iter().filter(|stop| !stop.is_empty()).cloned().collect()
    }

    fn sampling(&self, defaults: &SamplingDefaults) -> Result<Sampling> {
        let neutral = Sampling::default();
        let sampling = Sampling {
            temperature: self.temperature.or(defaults.temperature).unwrap_or(1.0),
            top_k: match self.top_k.or(defaults.top_k.map(i64::from)).unwrap_or(0) {
                ..-1 => return Err(ApiError::invalid("top_k", "must be positive, or 0 or -1 to keep every token")),
                top_k => u32::try_from(top_k).unwrap_or(neutral.top_k),
            },
            top_p: self.top_p.or(defaults.top_p).unwrap_or(neutral.top_p),
            min_p: self.min_p.or(defaults.min_p).unwrap_or(neutral.min_p),
            repetition_penalty: self
                .repetition_penalty
                .or(defaults.repetition_penalty)
                .unwrap_or(neutral.repetition_penalty),
            frequency_penalty: self.frequency_penalty.unwrap_or(neutral.frequency_penalty),
            presence_penalty: self.presence_penalty.unwrap_or(neutral.presence_penalty),
            logit_bias: self.logit_bias()?,
            seed: self.seed()?,
        };
        sampling.validate()?;
        Ok(sampling)
    }

    fn logit_bias(&self) -> Result<BTreeMap<u32, f32>> {
        let not_an_id = |key| ApiError::invalid("logit_bias", format!("takes token ids as its keys, not {key:?}"));
        let biases = self.logit_bias.iter().flatten();
        biases.map(|(key, &bias)| Ok((key.parse().map_err(|_| not_an_id(key))?, bias))).collect()
    }

    fn seed(&self) -> Result<Option<u64>> {
        let Some(seed) = &self.seed else { return Ok(None) };
        match seed.as_i128() {
            // Front ends written for llama-server and vLLM send -1 to ask for a random seed.
            Some(-1) => Ok(None),
            Some(seed) => Ok(Some(seed as u64)),
            None => Err(ApiError::invalid("seed", "must be an integer of at most 64 bits")),
        }
    }
}
