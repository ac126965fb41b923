//! The request fields that chat and text completions have in common.

use std::collections::BTreeMap;

use rekindle_engine::{Request, Sampling};
use serde::Deserialize;

use crate::error::{ApiError, Result};
use crate::wire::{TextOr, whole_number};

const MAX_N: usize = 128;
const MAX_SALT_CHARS: usize = 1024;

#[derive(Deserialize)]
pub struct Options {
    #[serde(default, deserialize_with = "whole_number")]
    max_tokens: Option<i64>,
    n: Option<usize>,
    stream: Option<bool>,
    stream_options: Option<StreamOptions>,
    stop: Option<TextOr<Vec<String>>>,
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
}

#[derive(Deserialize)]
#[serde(expecting = "an object")]
struct StreamOptions {
    include_usage: Option<bool>,
}

/// How a response is sent.
#[derive(Clone, Copy)]
pub enum Delivery {
    Whole,
    Stream { include_usage: bool },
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
            n @ 1..=MAX_N => Ok(n),
            n => Err(ApiError::invalid("n", format!("must be between 1 and {MAX_N}, not {n}"))),
        }
    }

    /// `None` is no limit, which llama-server's clients ask for with -1.
    pub fn max_tokens(&self, default: Option<usize>) -> Result<Option<usize>> {
        let negative = |_| ApiError::invalid("max_tokens", "must be a count, or -1 for no limit");
        match self.max_tokens {
            None => Ok(default),
            Some(-1) => Ok(None),
            Some(count) => count.try_into().map(Some).map_err(negative),
        }
    }

    pub fn delivery(&self) -> Delivery {
        let include_usage = self.stream_options.as_ref().is_some_and(|options| options.include_usage == Some(true));
        if self.stream == Some(true) { Delivery::Stream { include_usage } } else { Delivery::Whole }
    }

    /// The engine's request, but for its prompt, its length and what the route adds.
    pub fn request(&self) -> Result<Request> {
        Ok(Request {
            sampling: self.sampling()?,
            stop: self.stops(),
            ignore_eos: self.ignore_eos == Some(true),
            keep_special_tokens: self.skip_special_tokens == Some(false),
            cache_salt: checked_salt(self.cache_salt.clone())?,
            ..Request::default()
        })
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

    fn sampling(&self) -> Result<Sampling> {
        let neutral = Sampling::default();
        let sampling = Sampling {
            temperature: self.temperature.unwrap_or(1.0),
            top_k: match self.top_k.unwrap_or(0) {
                ..-1 => return Err(ApiError::invalid("top_k", "must be positive, or 0 or -1 to keep every token")),
                top_k => u32::try_from(top_k).unwrap_or(neutral.top_k),
            },
            top_p: self.top_p.unwrap_or(neutral.top_p),
            min_p: self.min_p.unwrap_or(neutral.min_p),
            repetition_penalty: self.repetition_penalty.unwrap_or(neutral.repetition_penalty),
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
