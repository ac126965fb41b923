//! The kinds of work that are timed, and what each must cost.

use std::fmt;

use rekindle_engine::{Device, Model};
use rekindle_kernels::{AttentionShape, Format, PAGE_TOKENS};
use serde::Serialize;

use crate::method::Cost;

/// Its JSON form is what reports hold, and what a peer command is sent.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(tag = "work", rename_all = "snake_case")]
pub enum Workload {
    /// Reading a prompt with nothing cached, up to the first token of the reply.
    Prefill { tokens: usize },
    /// `tokens` steps in which every stream gains a token, each after `depth` tokens of its own that were read before.
    Decode { streams: usize, depth: usize, tokens: usize },
    /// Simultaneous requests over HTTP with nothing cached, from the first one sent to the last one answered.
    Serve { streams: usize, prompt: usize, tokens: usize },
}

/// What the cost of work depends on.
pub(super) struct Dimensions {
    /// The weights that every token is multiplied by, without the head.
    pub layer_weights: usize,
    pub head_weights: usize,
    /// Of both.
    pub weight_bytes: usize,
    pub attention: AttentionShape,
    /// Of the KV.
    pub format: Format,
}

impl Dimensions {
    pub fn of(model: &Model) -> Self {
        let config = &model.config;
        let head_weights = config.vocab_size * config.hidden_size;
        let layer_weights = config.product_parameters() - head_weights;
        let weight_bytes = model.storage.product_bytes;
        Self {
            layer_weights,
            head_weights,
            weight_bytes,
            attention: config.kv_groups()[0].shape,
            format: model.placement.format,
        }
    }
}

impl Workload {
    /// The tokens that its rate counts.
    pub fn tokens(self) -> usize {
        match self {
            Self::Prefill { tokens } => tokens,
            Self::Decode { streams, tokens, .. } | Self::Serve { streams, tokens, .. } => streams * tokens,
        }
    }

    pub(super) fn streams(self) -> usize {
        match self {
            Self::Prefill { .. } => 1,
            Self::Decode { streams, .. } | Self::Serve { streams, .. } => streams,
        }
    }

    /// The tokens of one stream's prompt and reply. Decoding starts with an untimed step on one token past the depth.
    pub(super) fn lengths(self) -> (usize, usize) {
        match self {
            Self::Prefill { tokens } => (tokens, 1),
            Self::Decode { depth, tokens, .. } => (depth + 1, tokens + 1),
            Self::Serve { prompt, tokens, .. } => (prompt, tokens),
        }
    }

    /// A GPU plans its kernels for each new shape, so it warms up on the whole work. A CPU needs only a little.
    pub(super) fn warm_up(self, model: &Model) -> Self {
        match self {
            _ if model.placement.device != Device::Cpu => self,
            Self::Prefill { tokens } => Self::Prefill { tokens: tokens.min(32) },
            Self::Decode { streams, depth, .. } => Self::Decode { streams, depth, tokens: 1 },
            Self::Serve { streams, prompt, .. } => Self::Serve { streams, prompt: prompt.min(8), tokens: 1 },
        }
    }

    /// The KV pages in use at its end. A reply's last token is never read, so it takes no room.
    pub(super) fn pages(self) -> usize {
        let (prompt, reply) = self.lengths();
        self.streams() * (prompt + reply - 1).div_ceil(PAGE_TOKENS)
    }

    /// Counts matrix products and attention, and one reading of the weights and the visible KV for each step.
    pub(super) fn cost(self, model: &Dimensions) -> Cost {
        let (prompt, reply) = self.lengths();
        let (rows, outputs, steps) = match self {
            Self::Decode { tokens, .. } => (prompt..prompt + tokens, tokens, tokens),
            Self::Prefill { .. } | Self::Serve { .. } => (0..prompt + reply - 1, reply, reply),
        };
        let keys_seen = |positions: std::ops::Range<usize>| positions.map(|position| position + 1).sum::<usize>();
        let per_key = 2 * model.attention.layers * model.attention.query_width();
        let multiplications =
            rows.len() * model.layer_weights + outputs * model.head_weights + keys_seen(rows.clone()) * per_key;
        let kv_bytes = keys_seen(prompt..rows.end) * model.attention.token_bytes(model.format);
        let streams = self.streams() as f64;
        Cost {
            flops: 2.0 * streams * multiplications as f64,
            bytes: (steps * model.weight_bytes) as f64 + streams * kv_bytes as f64,
        }
    }
}

impl fmt::Display for Workload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Prefill { tokens } => write!(f, "prefill {tokens}"),
            Self::Decode { streams: 1, depth: 0, .. } => write!(f, "decode"),
            Self::Decode { streams: 1, depth, .. } => write!(f, "decode at depth {depth}"),
            Self::Decode { streams, depth, .. } => write!(f, "{streams} streams at depth {depth}"),
            Self::Serve { streams: 1, .. } => write!(f, "1 stream over HTTP"),
            Self::Serve { streams, .. } => write!(f, "{streams} streams over HTTP"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn costs_match_a_count_by_hand() {
        // A key costs 2 layers × 8 query values × 2 products = 32 multiplications, and 2 × 2 × 4 × 2 = 32 bytes.
        let attention = AttentionShape { layers: 2, query_heads: 2, kv_heads: 1, head_dim: 4 };
        let model =
            Dimensions { layer_weights: 1000, head_weights: 100, weight_bytes: 2200, attention, format: Format::Bf16 };
        let cost = |multiplications: u32, bytes: u32| Cost { flops: (2 * multiplications).into(), bytes: bytes.into() };

        assert_eq!(Workload::Prefill { tokens: 3 }.cost(&model), cost(3 * 1000 + 100 + (1 + 2 + 3) * 32, 2200));
        assert_eq!(
            Workload::Decode { streams: 5, depth: 10, tokens: 2 }.cost(&model),
            cost(5 * (2 * 1100 + (12 + 13) * 32), 2 * 2200 + 5 * (12 + 13) * 32)
        );
        assert_eq!(
            Workload::Serve { streams: 5, prompt: 2, tokens: 2 }.cost(&model),
            cost(5 * (3 * 1000 + 2 * 100 + (1 + 2 + 3) * 32), 2 * 2200 + 5 * 3 * 32)
        );
    }
}
