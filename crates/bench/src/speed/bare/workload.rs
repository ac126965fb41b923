//! The kinds of work that are timed on the bare engine.

use std::fmt;

use rekindle_engine::{Device, Model};
use rekindle_kernels::PAGE_TOKENS;
use serde::Serialize;

/// Its JSON form is what reports hold, and what a peer command is sent.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(tag = "work", rename_all = "snake_case")]
pub enum Workload {
    /// The prefill of a prompt with nothing cached, up to the first token of the reply.
    Prefill { tokens: usize },
    /// `tokens` steps in which every stream gains a token, each after `depth` tokens of its own that were read before.
    Decode { streams: usize, depth: usize, tokens: usize },
}

impl Workload {
    /// The tokens that its rate counts.
    pub fn tokens(self) -> usize {
        match self {
            Self::Prefill { tokens } => tokens,
            Self::Decode { streams, tokens, .. } => streams * tokens,
        }
    }

    pub(super) fn streams(self) -> usize {
        match self {
            Self::Prefill { .. } => 1,
            Self::Decode { streams, .. } => streams,
        }
    }

    /// The tokens of one stream's prompt and reply. Decoding starts with an untimed step on one token past the depth.
    pub(super) fn lengths(self) -> (usize, usize) {
        match self {
            Self::Prefill { tokens } => (tokens, 1),
            Self::Decode { depth, tokens, .. } => (depth + 1, tokens + 1),
        }
    }

    /// A GPU plans its kernels for each new shape, so it warms up on the whole work. A CPU needs only a little.
    pub(super) fn warm_up(self, model: &Model) -> Self {
        match self {
            _ if model.placement.device != Device::Cpu => self,
            Self::Prefill { tokens } => Self::Prefill { tokens: tokens.min(32) },
            Self::Decode { streams, depth, .. } => Self::Decode { streams, depth, tokens: 1 },
        }
    }

    /// The KV pages of one stream at its end. A reply's last token is never read, so it has no KV.
    pub(super) fn pages(self) -> usize {
        let (prompt, reply) = self.lengths();
        (prompt + reply - 1).div_ceil(PAGE_TOKENS)
    }
}

impl fmt::Display for Workload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Prefill { tokens } => write!(f, "prefill {tokens}"),
            Self::Decode { streams: 1, depth: 0, .. } => write!(f, "decode"),
            Self::Decode { streams: 1, depth, .. } => write!(f, "decode at depth {depth}"),
            Self::Decode { streams, depth, .. } => write!(f, "{streams} streams at depth {depth}"),
        }
    }
}
