//! How a context is packed, and which options go together.

use std::fmt;

use serde::{Deserialize, Deserializer, Serialize};

use crate::{Error, Result};

const DEFAULT_BUDGET: usize = 512;
const DEFAULT_LOOKUPS: usize = 6;
const DEFAULT_FETCH_BYTES: usize = 2000;
const MAX_BUDGET: usize = 1 << 24;
const MAX_LOOKUPS: usize = 64;
const MAX_QUESTION_BYTES: usize = 64 << 10;

/// What the receiver gets.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Method {
    /// The model's keys and values, so that the receiver reads nothing.
    #[default]
    Kv,
    /// The whole text.
    Text,
    /// The text's start.
    Truncate,
    /// Sentences that are chosen without a model.
    Extract,
    /// Prose that the sender writes.
    Summary,
    /// A list of facts that the sender writes.
    Notes,
    /// An outline, from which the receiver asks for passages.
    Digest,
    /// The words that the sender finds least predictable.
    Prune,
}

/// How the tokens that stay in the KV are chosen.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Select {
    /// Those that the model needs to repeat the text.
    Replay,
    /// Those that the question, or else the text's end, attends to.
    Attention,
    /// The last ones.
    Recent,
    /// Evenly spaced ones.
    Stride,
}

/// How the text of a text method is stored.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Codec {
    /// As it is.
    None,
    /// Compressed with Zstandard.
    Zstd,
}

/// How keys are quantized. Values always are by token.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Quantizer {
    /// By channel, with their rotation undone, so that a channel's bias costs nothing.
    PerChannel,
    /// By token, as they are cached. It is there to be compared with.
    PerToken,
}

/// A method and its options, as a user gives them and as a file records them.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Recipe {
    #[serde(deserialize_with = "or_default")]
    pub method: Method,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bits: Option<u8>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub quantizer: Option<Quantizer>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub keep: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub select: Option<Select>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub recompute: Option<f64>,
    #[serde(skip_serializing_if = "std::ops::Not::not", deserialize_with = "or_default")]
    pub no_text: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub budget: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub codec: Option<Codec>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_lookups: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_fetch_bytes: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub question: Option<String>,
}

impl Recipe {
    /// Refuses options that are out of range or contradict each other, and fills in those that the method needs.
    pub fn resolved(&self) -> Result<Self> {
        self.check_ranges()?;
        self.check_company()?;
        let digest = self.method == Method::Digest;
        Ok(Self {
            quantizer: self.bits.map(|_| self.quantizer.unwrap_or(Quantizer::PerChannel)),
            select: self.keep.map(|_| self.select.unwrap_or(Select::Replay)),
            budget: self.method.has_budget().then(|| self.budget.unwrap_or(DEFAULT_BUDGET)),
            max_lookups: digest.then(|| self.max_lookups.unwrap_or(DEFAULT_LOOKUPS)),
            max_fetch_bytes: digest.then(|| self.max_fetch_bytes.unwrap_or(DEFAULT_FETCH_BYTES)),
            ..self.clone()
        })
    }

    /// Whether the receiver answers exactly as it would from the whole text.
    pub fn is_lossless(&self) -> bool {
        !self.method.has_budget() && self.bits.is_none() && self.keep.is_none_or(|keep| keep == 1.0)
    }

    /// Whether it asks for nothing that files which are searched cannot give, since they are stored as their text.
    pub fn suits_sections(&self) -> bool {
        self.method == Method::Text || *self == Self::default()
    }

    fn check_ranges(&self) -> Result<()> {
        let within = |count: Option<usize>, most: usize| count.is_none_or(|count| (1..=most).contains(&count));
        let question = self.question.as_deref().map(|question| question.trim().len());
        first_failure([
            (self.bits.is_none_or(|bits| [2, 3, 4, 8].contains(&bits)), "bits", "must be 8, 4, 3 or 2".into()),
            (self.keep.is_none_or(|keep| keep > 0.0 && keep <= 1.0), "keep", "must be above 0 and at most 1".into()),
            (self.recompute.is_none_or(|part| part > 0.0 && part < 1.0), "recompute", "must be between 0 and 1".into()),
            (within(self.budget, MAX_BUDGET), "budget", format!("must be 1 to {MAX_BUDGET} tokens")),
            (within(self.max_lookups, MAX_LOOKUPS), "max_lookups", format!("must be 1 to {MAX_LOOKUPS}")),
            (within(self.max_fetch_bytes, usize::MAX), "max_fetch_bytes", "must be at least 1".into()),
            (within(question, MAX_QUESTION_BYTES), "question", format!("must have 1 to {MAX_QUESTION_BYTES} bytes")),
        ])
    }

    fn check_company(&self) -> Result<()> {
        let method = self.method;
        let (kv, digest) = (method == Method::Kv, method == Method::Digest);
        let only = |methods: &str| format!("goes with {methods}, not with {method}");
        let aware = match method {
            Method::Kv => self.keep.is_some() && !matches!(self.select, Some(Select::Recent | Select::Stride)),
            Method::Extract | Method::Summary | Method::Notes | Method::Prune => true,
            Method::Text | Method::Truncate | Method::Digest => false,
        };
        let who_listens = "guides only extract, summary, notes and prune, and kv that keeps by replay or attention";
        first_failure([
            (self.bits.is_none() || kv, "bits", only("the kv method")),
            (self.keep.is_none() || kv, "keep", only("the kv method")),
            (!self.no_text || kv, "no_text", only("the kv method")),
            (self.codec.is_none() || !kv, "codec", only("the text methods")),
            (self.budget.is_none() || method.has_budget(), "budget", only("the methods that shorten the text")),
            (self.max_lookups.is_none() || digest, "max_lookups", only("the digest method")),
            (self.max_fetch_bytes.is_none() || digest, "max_fetch_bytes", only("the digest method")),
            (self.quantizer.is_none() || self.bits.is_some(), "quantizer", "needs a number of bits".into()),
            (self.select.is_none() || self.keep.is_some(), "select", "needs a share to keep".into()),
            (self.recompute.is_none() || self.keep.is_some(), "recompute", "needs a share to keep".into()),
            (self.recompute.is_none() || !self.no_text, "recompute", "needs the text in the file".into()),
            (self.question.is_none() || aware, "question", who_listens.into()),
        ])
    }
}

/// Clients send null for what they leave unset.
fn or_default<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(field: D) -> Result<T, D::Error> {
    Option::deserialize(field).map(Option::unwrap_or_default)
}

/// Each rule is whether it holds, the field to blame, and why.
fn first_failure<const N: usize>(rules: [(bool, &'static str, String); N]) -> Result<()> {
    rules.into_iter().find(|rule| !rule.0).map_or(Ok(()), |(_, field, reason)| Err(Error::invalid(field, reason)))
}

impl Method {
    fn has_budget(self) -> bool {
        !matches!(self, Self::Kv | Self::Text)
    }
}

impl fmt::Display for Method {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}
