//! Prompts of varied lengths that share their starts, each as a greedy and as a seeded request.

use anyhow::{Result, ensure};
use rekindle_engine::{Model, Request, Sampling};
use rekindle_kernels::PAGE_TOKENS;

use crate::http::fresh_salt;
use crate::text::{self, Passages, QUESTIONS};

/// The most pages that a prompt fills.
const PROMPT_PAGES: usize = 3;
const TOP_LOGPROBS: usize = 5;

/// Whether requests may reuse each other's KV.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Sharing {
    Cold,
    Cached,
}

pub(super) struct Prompt {
    pub tokens: Vec<u32>,
    /// The tokens before its question.
    pub document: usize,
}

pub(super) struct Requests {
    /// The first is the longest, and one token short of filling its last page.
    pub prompts: Vec<Prompt>,
    pub tokens: usize,
    /// New in each run, so that a remote store holds nothing for it yet.
    shared_salt: String,
}

impl Requests {
    pub fn new(model: &Model, prompts: usize, tokens: usize) -> Result<Self> {
        let context = model.context_length();
        let pages = PROMPT_PAGES.min(context.saturating_sub(tokens) / PAGE_TOKENS);
        ensure!(
            pages > 0,
            "a context of {context} has no room for {PAGE_TOKENS} tokens and a reply of {tokens}; lower --tokens"
        );
        let longest = pages * PAGE_TOKENS - 1;
        let passages = Passages::new(model)?;
        let prompt = |index: usize| {
            // A prime stride scatters the lengths over every offset within a page.
            let length = longest - index * 83 % (longest - 1);
            let mut question = text::encode(model, QUESTIONS[index % QUESTIONS.len()])?;
            question.truncate(length / 2);
            let document = length - question.len();
            Ok(Prompt { tokens: [passages.prompt(index, document), question].concat(), document })
        };
        Ok(Self { prompts: (0..prompts).map(prompt).collect::<Result<_>>()?, tokens, shared_salt: fresh_salt() })
    }

    /// The prompt's index, and whether it is sampled with a seed.
    pub fn identify(request: usize) -> (usize, bool) {
        (request / 2, request % 2 == 1)
    }

    pub fn count(&self) -> usize {
        2 * self.prompts.len()
    }

    /// Requests that only read each prompt's document, as an earlier question about it would have.
    pub fn documents(&self) -> impl Iterator<Item = Request> {
        let read = |prompt: &Prompt| Request::new(prompt.tokens[..prompt.document].to_vec());
        self.prompts.iter().map(move |prompt| Request {
            max_tokens: Some(0),
            cache_salt: Some(self.shared_salt.clone()),
            ..read(prompt)
        })
    }

    /// The pages of all requests together, and one more for each document's end.
    pub fn pages(&self) -> usize {
        self.prompts.iter().map(|prompt| 2 * (prompt.tokens.len() + self.tokens).div_ceil(PAGE_TOKENS) + 1).sum()
    }

    pub fn all(&self, sharing: Sharing) -> Vec<Request> {
        let request = |index| {
            let (prompt, seeded) = Self::identify(index);
            let sampled = Sampling { temperature: 0.8, top_p: 0.95, seed: Some(prompt as u64), ..Sampling::default() };
            Request {
                max_tokens: Some(self.tokens),
                sampling: if seeded { sampled } else { Sampling::default() },
                ignore_eos: true,
                logprobs: Some(TOP_LOGPROBS),
                cache_salt: Some(if sharing == Sharing::Cold { index.to_string() } else { self.shared_salt.clone() }),
                ..Request::new(self.prompts[prompt].tokens.clone())
            }
        };
        (0..self.count()).map(request).collect()
    }

    /// A cache that any one request fits, and that the first two fill with their prompts. When their replies reach a
    /// new page, one of them must be preempted.
    pub fn pages_that_force_preemption(&self) -> usize {
        let longest = self.prompts[0].tokens.len();
        (2 * longest.div_ceil(PAGE_TOKENS)).max((longest + self.tokens).div_ceil(PAGE_TOKENS))
    }
}
