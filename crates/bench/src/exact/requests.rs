//! Prompts of varied lengths that share their starts, each as a greedy and as a seeded request.

use anyhow::{Result, ensure};
use rekindle_engine::{Model, Request, Sampling};
use rekindle_kernels::PAGE_TOKENS;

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

pub(super) struct Requests {
    /// The first is the longest, and one token short of filling its last page.
    pub prompts: Vec<Vec<u32>>,
    pub tokens: usize,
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
            Ok([passages.prompt(index, length - question.len()), question].concat())
        };
        Ok(Self { prompts: (0..prompts).map(prompt).collect::<Result<_>>()?, tokens })
    }

    /// The prompt's index, and whether it is sampled with a seed.
    pub fn identify(request: usize) -> (usize, bool) {
        (request / 2, request % 2 == 1)
    }

    pub fn count(&self) -> usize {
        2 * self.prompts.len()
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
                cache_salt: (sharing == Sharing::Cold).then(|| index.to_string()),
                ..Request::new(self.prompts[prompt].clone())
            }
        };
        (0..self.count()).map(request).collect()
    }

    /// A cache that any one request fits, and that the first two fill with their prompts. When their replies reach a
    /// new page, one of them must be preempted.
    pub fn pages_that_force_preemption(&self) -> usize {
        let longest = self.prompts[0].len();
        (2 * longest.div_ceil(PAGE_TOKENS)).max((longest + self.tokens).div_ceil(PAGE_TOKENS))
    }
}
