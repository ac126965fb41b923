//! One request to a server that has vLLM's routes and counters, with its times and the tier that served it.

use std::collections::BTreeMap;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use reqwest::Method;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::counters::{Counters, EXTERNAL};
use super::plan::Mode;
use crate::http::{self, Client};
use crate::method::{Difference, Output};
use crate::metrics::Metrics;
use crate::text::PASSAGES;

const TOP_LOGPROBS: usize = 5;
/// A server may count a request, or let go of its blocks, a moment after its last token.
const PATIENCE: Duration = Duration::from_secs(5);
const RETRY_INTERVAL: Duration = Duration::from_millis(10);

/// It has never been sent before, to any server.
pub(super) struct Prompt {
    pub tokens: Vec<u32>,
    /// Rules out even the first token's being shared by chance.
    salt: String,
}

impl Prompt {
    pub fn drawn_from(vocabulary: &[u32], length: usize) -> Self {
        let tokens = (0..length).map(|_| vocabulary[fastrand::usize(..vocabulary.len())]).collect();
        Self { tokens, salt: http::fresh_salt() }
    }
}

#[derive(Serialize)]
pub(super) struct Sample {
    pub ttft_s: f64,
    pub e2e_s: f64,
    /// How long the server took to start and load the model, if it was restarted for this request.
    pub start_s: Option<f64>,
    pub tier_observed: &'static str,
    pub expect: &'static str,
    pub d_gpu_hits: f64,
    pub d_ext_hits: f64,
    /// From the cold run of the same prompt.
    pub difference: Option<Difference>,
    #[serde(skip)]
    pub output: Output<String>,
    #[serde(skip)]
    pub verified: bool,
}

pub(super) struct Probe {
    pub client: Client,
    /// In each reply.
    tokens: usize,
}

#[derive(Deserialize)]
struct Tokenized {
    tokens: Vec<u32>,
}

#[derive(Deserialize)]
struct Reset {
    success: bool,
}

#[derive(Deserialize)]
struct Chunk {
    choices: Vec<Choice>,
}

#[derive(Deserialize)]
struct Choice {
    logprobs: Option<Logprobs>,
}

#[derive(Deserialize)]
struct Logprobs {
    tokens: Vec<String>,
    token_logprobs: Vec<f64>,
    top_logprobs: Vec<BTreeMap<String, f64>>,
}

impl Probe {
    pub fn new(client: Client, tokens: usize) -> Result<Self> {
        let probe = Self { client, tokens };
        probe.counters()?;
        Ok(probe)
    }

    /// Tokens of plain text, which are safe to send in any order.
    pub fn vocabulary(&self) -> Result<Vec<u32>> {
        let body = json!({ "model": self.client.model.id, "prompt": &PASSAGES[..120], "add_special_tokens": false });
        let Tokenized { tokens } = http::answer(self.client.request(Method::POST, "/tokenize").json(&body))?;
        ensure!(tokens.len() > 1, "{} gives no tokens for English text", self.client.address());
        Ok(tokens)
    }

    /// Empties the device tier. Rekindle finishes its writes to the other tiers first.
    pub fn reset(&self) -> Result<()> {
        let done = retry(|| {
            let body = http::send(self.client.request(Method::POST, "/reset_prefix_cache"))
                .context("cannot empty the device tier (vLLM has that route only under VLLM_SERVER_DEV_MODE=1)")?;
            // Earlier versions of vLLM answer with no body.
            let body = http::read(body)?;
            Ok((body.is_empty() || http::parse::<Reset>(&body)?.success).then_some(()))
        })?;
        done.with_context(|| format!("{} does not empty its cache; it must be otherwise idle", self.client.address()))
    }

    pub fn sample(&self, prompt: &Prompt, mode: Mode) -> Result<Sample> {
        let before = self.counters()?;
        let (first_token, total, output) = self.stream(prompt)?;
        let counted = retry(|| Ok(Some(self.counters()?.since(before)).filter(|rise| rise.queries > 0.0)))?;
        let rise = counted.context("the server counts no cache queries; start it with prefix caching on")?;
        let (tier_observed, expect) = (rise.tier(prompt.tokens.len()), mode.expected());
        Ok(Sample {
            ttft_s: first_token.as_secs_f64(),
            e2e_s: total.as_secs_f64(),
            start_s: None,
            tier_observed,
            expect,
            d_gpu_hits: rise.device,
            d_ext_hits: rise.external,
            difference: None,
            output,
            verified: tier_observed == expect || (tier_observed == EXTERNAL && mode.is_lower_tier()),
        })
    }

    /// The times to the first token and to the end, and the reply.
    fn stream(&self, prompt: &Prompt) -> Result<(Duration, Duration, Output<String>)> {
        let more = json!({ "cache_salt": prompt.salt, "ignore_eos": true, "logprobs": TOP_LOGPROBS, "stream": true });
        let request = self.client.completion(&prompt.tokens, self.tokens, more);
        let (start, mut first_token, mut output) = (Instant::now(), None, Output::empty());
        for chunk in http::events::<Chunk>(request)? {
            for logprobs in chunk?.choices.into_iter().filter_map(|choice| choice.logprobs) {
                let Logprobs { tokens, token_logprobs, top_logprobs } = logprobs;
                for ((token, own), top) in tokens.into_iter().zip(token_logprobs).zip(top_logprobs) {
                    first_token.get_or_insert_with(|| start.elapsed());
                    output.push(token.clone(), [(token, own)].into_iter().chain(top));
                }
            }
        }
        match first_token {
            Some(first_token) if output.tokens() == self.tokens => Ok((first_token, start.elapsed(), output)),
            _ => bail!(
                "{} streamed {} tokens with log-probabilities instead of {}; it must honour logprobs and ignore_eos",
                self.client.address(),
                output.tokens(),
                self.tokens
            ),
        }
    }

    fn counters(&self) -> Result<Counters> {
        let missing = || format!("{} does not have vLLM's prefix cache counters at /metrics", self.client.address());
        Metrics::fetch(&self.client).with_context(missing)?.counters().with_context(missing)
    }
}

/// Tries until `attempt` gives something, or patience runs out.
fn retry<T>(mut attempt: impl FnMut() -> Result<Option<T>>) -> Result<Option<T>> {
    let start = Instant::now();
    loop {
        match attempt()? {
            None if start.elapsed() < PATIENCE => thread::sleep(RETRY_INTERVAL),
            outcome => return Ok(outcome),
        }
    }
}
