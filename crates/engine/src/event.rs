//! What the engine reports.

use std::time::Duration;

use rekindle_cache::{Hits, Usage};

use crate::{DraftCounts, Logprobs};

/// A stream's events come in this order. It ends with `Finished` or with an error.
#[derive(Debug, Clone, PartialEq)]
pub enum Event {
    /// So many of the prompt's tokens are read, and more remain.
    Prefill(usize),
    /// One entry for each prompt token but the first, if [`Request::prompt_logprobs`](crate::Request) asked for them.
    PromptLogprobs(Vec<Logprobs>),
    Token(Token),
    Finished(Finish),
}

/// A generated token, which may be the stop token.
#[derive(Debug, Clone, PartialEq)]
pub struct Token {
    pub id: u32,
    /// The text that became certain with this token. A split character or the start of a stop string comes later.
    pub text: String,
    pub logprobs: Option<Logprobs>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum FinishReason {
    /// A stop token or a stop string, or the end of the grammar.
    Stop,
    /// The token limit or the end of the context.
    Length,
}

/// Which of the request's own stops ended a reply.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum StopReason {
    /// An index into [`Request::stop`](crate::Request::stop).
    String(usize),
    Token(u32),
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Finish {
    pub reason: FinishReason,
    pub stop_reason: Option<StopReason>,
    pub prompt_tokens: usize,
    /// The prompt tokens whose KV was reused.
    pub cached_tokens: usize,
    /// Those of them that the cache supplied. The others came with the request's prefix.
    pub hits: Hits,
    pub completion_tokens: usize,
    /// From submission until the request was first admitted.
    pub queued: Duration,
    /// From submission until the prompt was prefilled and the first token sampled.
    pub first_token: Duration,
    /// From submission until the last token.
    pub total: Duration,
    /// The model's steps in that time, but for those while its prefix was loaded from a lower tier or imported.
    pub steps: u64,
}

/// A whole stream, gathered.
#[derive(Debug, Clone, PartialEq)]
pub struct Completion {
    pub prompt_logprobs: Vec<Logprobs>,
    pub tokens: Vec<Token>,
    pub finish: Finish,
}

impl Completion {
    pub fn text(&self) -> String {
        self.tokens.iter().map(|token| token.text.as_str()).collect()
    }
}

/// The engine's state after a step, and its counters since the start. They already include every event that was sent.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Stats {
    pub running: usize,
    pub waiting: usize,
    pub pages: Usage,
    pub steps: u64,
    /// Those of the steps that followed another without waiting for the host.
    pub later_steps: u64,
    /// Tokens that went through the model and were kept.
    pub computed_tokens: u64,
    /// Prompt tokens of admitted requests, and how many of those each tier supplied.
    pub prompt_tokens: u64,
    pub cached_tokens: Hits,
    /// Prompt tokens that no tier had, and whose KV was copied from a context file.
    pub imported_tokens: u64,
    pub generated_tokens: u64,
    pub preemptions: u64,
    /// Rows that were computed in vain, since their grammar masks came too late.
    pub late_masks: u64,
    pub drafts: DraftCounts,
}
