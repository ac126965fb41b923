//! The work that is sent to servers.

use serde::Serialize;

/// So many prompts make one run of [`Clock::FirstToken`].
pub(super) const FIRST_TOKEN_PROMPTS: usize = 4;

/// Cases that take turns on each server. The later ones are compared with the first.
#[derive(Debug, Clone, PartialEq)]
pub(super) struct Work {
    pub name: String,
    pub cases: Vec<Case>,
}

/// One row of the report. Its JSON form is what reports hold.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[serde(tag = "work", rename = "serve")]
pub(super) struct Case {
    #[serde(skip)]
    pub name: String,
    pub streams: usize,
    /// The tokens at the start of every prompt that are read once, before the first run.
    pub document: usize,
    /// Whether the streams may share the document's KV. If not, each has a copy of its own.
    pub shared: bool,
    /// The tokens after the document, which are new in each run. With [`Clock::FirstToken`] it is the most that they are.
    pub prompt: usize,
    /// Those that each stream generates while it is timed.
    pub tokens: usize,
    #[serde(flatten)]
    pub sampler: Sampler,
    pub clock: Clock,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
pub(super) struct Sampler {
    pub temperature: f64,
    pub top_p: f64,
}

impl Sampler {
    pub const GREEDY: Self = Self { temperature: 0.0, top_p: 1.0 };
    /// What a request gets that sets nothing, from a model that recommends nothing.
    pub const DEFAULT: Self = Self { temperature: 1.0, top_p: 1.0 };
    pub const TOP_P: Self = Self { temperature: 0.8, top_p: 0.95 };
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Clock {
    /// The mean time to the first token of cold prompts, sent one by one. Their lengths are new in each block.
    FirstToken,
    /// From the first token of any stream to the last token of all. The prompts have been read before.
    Decoding,
    /// From the first request sent to the last one answered.
    Whole,
}

impl Case {
    /// The tokens that each request asks for.
    pub fn reply(&self) -> usize {
        self.tokens + usize::from(self.clock != Clock::Whole)
    }

    /// The most tokens of one stream.
    pub fn length(&self) -> usize {
        self.document + self.prompt + self.reply()
    }

    /// The shortest prompt of [`Clock::FirstToken`].
    pub fn shortest_prompt(&self) -> usize {
        self.prompt / 16 + 1
    }

    /// Prompts of [`Clock::FirstToken`] come in pairs around this length, so that all blocks have the same tokens.
    pub fn mean_prompt(&self) -> usize {
        self.shortest_prompt().midpoint(self.prompt)
    }

    /// The tokens that its rate counts.
    pub fn counted_tokens(&self) -> usize {
        if self.clock == Clock::FirstToken { self.mean_prompt() } else { self.streams * self.tokens }
    }

    /// The tokens of a prompt and of its reply, for people.
    pub fn lengths(&self) -> String {
        match self.clock {
            Clock::FirstToken => format!("{}–{} + 1", self.shortest_prompt(), self.prompt),
            Clock::Decoding | Clock::Whole => format!("{} + {}", self.document + self.prompt, self.reply()),
        }
    }
}

impl Work {
    /// A length must be new before it is met, and the met ones are what the new ones are compared with.
    pub fn always_runs_backwards(&self) -> bool {
        self.cases[0].clock == Clock::FirstToken
    }

    pub fn shares_document(&self) -> bool {
        self.cases.iter().any(|case| case.shared)
    }

    /// The case that has a document. No work has two.
    pub fn with_document(&self) -> Option<&Case> {
        self.cases.iter().find(|case| case.document > 0)
    }
}
