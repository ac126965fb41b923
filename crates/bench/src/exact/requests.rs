//! Prompts of varied lengths that share their starts, each as a greedy and as a seeded request.

use anyhow::{Result, ensure};
use rekindle_engine::{Model, Request, Sampling};
use rekindle_kernels::PAGE_TOKENS;

use crate::http::fresh_salt;
use crate::text::{self, Passages, QUESTIONS};

/// The most pages that a prompt fills, besides those of its windows.
const PROMPT_PAGES: usize = 3;
/// For a model with window layers, the prompts of these indices are longer by so many windows. They start alike.
const LONG_PROMPTS: [usize; 2] = [0, 3];
const WINDOWS: usize = 3;
/// Nested prefixes end at these lengths, as far as the context allows: a system prompt, and then either of two documents.
/// On every back end they span several segments of attention, and end inside one.
const SYSTEM_TOKENS: usize = 600;
const DOCUMENT_ENDS: [usize; 2] = [1700, 1150];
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
            "a context of {context} cannot hold {PAGE_TOKENS} tokens and a reply of {tokens}; lower --tokens"
        );
        let window = model.kv_groups.iter().filter_map(|group| group.window).max();
        // Whole slabs, so that a cache can be exactly full of them.
        let slab = model.placement.layout.pages_per_slab(0);
        let long_pages = (pages + (WINDOWS * window.unwrap_or(0)).div_ceil(PAGE_TOKENS)).next_multiple_of(slab);
        let extra = (long_pages.min((context - tokens) / PAGE_TOKENS) - pages) * PAGE_TOKENS;
        let longest = pages * PAGE_TOKENS - 1;
        let passages = Passages::new(model)?;
        let prompt = |index: usize| {
            // A prime stride scatters the lengths over every offset within a page.
            let length = match longest - index * 83 % (longest - 1) {
                length if LONG_PROMPTS.contains(&index) => length + extra,
                // A long prompt needs no new page if all layers have a window, but this one does.
                _ if index == 1 && window.is_some() => PAGE_TOKENS - 1,
                length => length,
            };
            let mut question = text::encode(model, QUESTIONS[index % QUESTIONS.len()])?;
            question.truncate(length / 2);
            let document = length - question.len();
            Ok(Prompt { tokens: [passages.prompt(index, document), question].concat(), document })
        };
        Ok(Self { prompts: (0..prompts).map(prompt).collect::<Result<_>>()?, tokens, shared_salt: fresh_salt() })
    }

    /// The same prompts after long prefixes that they share, so that a batch attends to those pages together.
    pub fn after_shared_prefixes(&self, model: &Model) -> Result<Self> {
        // Half is left, since the context may be all that the cache holds, and several requests must fit.
        let spare = (model.context_length() - self.tokens - self.prompts[0].tokens.len()) / 2;
        let fitted = |length: usize| length * spare.min(DOCUMENT_ENDS[0]) / DOCUMENT_ENDS[0];
        let passages = Passages::new(model)?;
        let system = passages.prompt(0, fitted(SYSTEM_TOKENS));
        let prompt = |(index, own): (usize, &Prompt)| {
            // Two neighbours share a document, so a few prompts suffice for every level.
            let which = index / 2 % DOCUMENT_ENDS.len();
            let document = passages.prompt(1 + which, fitted(DOCUMENT_ENDS[which]) - system.len());
            Prompt { document: system.len() + document.len(), tokens: [&system[..], &document, &own.tokens].concat() }
        };
        let prompts = self.prompts.iter().enumerate().map(prompt).collect();
        Ok(Self { prompts, tokens: self.tokens, shared_salt: fresh_salt() })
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
                shared_tokens: self.prompts[prompt].document,
                ignore_eos: true,
                logprobs: Some(TOP_LOGPROBS),
                cache_salt: Some(if sharing == Sharing::Cold { index.to_string() } else { self.shared_salt.clone() }),
                ..Request::new(self.prompts[prompt].tokens.clone())
            }
        };
        (0..self.count()).map(request).collect()
    }

    /// Sizes of a cache that any one request fits, the likeliest to force a preemption first.
    ///
    /// The first two requests fill the first size with their prompts and any states and snapshots, so one of them must be preempted when their
    /// replies reach a new page. Window layers can leave some memory to spare, and then a smaller size does it.
    pub fn cramped_caches(&self, model: &Model) -> impl Iterator<Item = usize> {
        let (layout, longest) = (&model.placement.layout, self.prompts[0].tokens.len());
        let least = layout.bytes_for((longest + self.tokens).div_ceil(PAGE_TOKENS));
        let most = least.max(2 * layout.bytes_for(longest.div_ceil(PAGE_TOKENS)));
        (least..=most).rev().step_by(layout.slabs.bytes)
    }
}
