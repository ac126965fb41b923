//! A server's cache counters, and what their rise over one request says about the tier that served it.

use super::plan::Mode;
use crate::metrics::{Metrics, label};

/// vLLM's smallest, for a server that does not state its own.
const DEFAULT_BLOCK: f64 = 16.0;

impl Metrics {
    /// `None` if the server does not count hits under vLLM's name.
    pub(super) fn counters(&self) -> Option<Counters> {
        let lower_tier = |tier: Mode| {
            let own = self.sum("rekindle:tier_hit_tokens_total", Some(("tier", tier.expected())));
            own.or_else(|| self.sum("vllm:prompt_tokens_cached_by_source_total", Some(("source", tier.expected()))))
        };
        let block =
            self.series("vllm:cache_config_info").find_map(|(labels, _)| label(labels, "block_size")?.parse().ok());
        Some(Counters {
            queries: self.sum("vllm:prefix_cache_queries_total", None)?,
            device: self.sum("vllm:prefix_cache_hits_total", None)?,
            external: self.sum("vllm:external_prefix_cache_hits_total", None).unwrap_or(0.0),
            lower: LOWER_TIERS.map(|tier| lower_tier(tier).unwrap_or(0.0)),
            block: block.unwrap_or(DEFAULT_BLOCK),
        })
    }
}

const LOWER_TIERS: [Mode; 3] = [Mode::Host, Mode::Disk, Mode::Remote];
/// A lower tier served, and the counters do not say which.
pub(super) const EXTERNAL: &str = "external";
/// No one tier served the prompt, or other requests ran at the same time.
pub(super) const MIXED: &str = "mixed";

/// All in tokens.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) struct Counters {
    pub queries: f64,
    pub device: f64,
    pub external: f64,
    /// The parts of `external` that are known to come from each of [`LOWER_TIERS`].
    lower: [f64; 3],
    block: f64,
}

impl Counters {
    pub fn since(self, before: Self) -> Self {
        Self {
            queries: self.queries - before.queries,
            device: self.device - before.device,
            external: self.external - before.external,
            lower: [0, 1, 2].map(|tier| self.lower[tier] - before.lower[tier]),
            block: self.block,
        }
    }

    /// The tier that this rise shows for a prompt of `length` tokens. It may fall one block short, because a server
    /// must compute the last token and may reuse only whole blocks.
    pub fn tier(&self, length: usize) -> &'static str {
        let length = length as f64;
        let served = |hits: f64| hits >= length - self.block && hits > length / 2.0;
        if self.queries != length {
            MIXED
        } else if self.device + self.external == 0.0 {
            Mode::Cold.expected()
        } else if served(self.device) {
            Mode::Device.expected()
        } else if !served(self.external) {
            MIXED
        } else if self.lower == [0.0; 3] {
            EXTERNAL
        } else {
            LOWER_TIERS
                .iter()
                .zip(self.lower)
                .find(|&(_, hits)| served(hits))
                .map_or(MIXED, |(tier, _)| tier.expected())
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn series_are_summed_by_their_exact_name_and_label() {
        let page = r#"# HELP vllm:prefix_cache_hits_total Prefix cache hits.
vllm:prefix_cache_queries_total 4096
vllm:prefix_cache_hits_total{engine="0",model_name="a {b} c"} 1.024e+03
vllm:prefix_cache_hits_total{engine="1",model_name="a {b} c"} 6.0 1700000000
vllm:prefix_cache_hits_total_bytes{engine="0"} 99
vllm:prefix_cache_hits_created{engine="0"} 1.7e+09
vllm:external_prefix_cache_hits_total{engine="0"} 512.0
vllm:prompt_tokens_cached_by_source_total{engine="0",source="device"} 1030.0
vllm:prompt_tokens_cached_by_source_total{engine="0",source="disk"} 512.0
rekindle:tier_hit_tokens_total{tier="remote",engine="0"} 7
vllm:cache_config_info{mamba_block_size="8",block_size="64"} 1.0
"#;
        let expected =
            Counters { queries: 4096.0, device: 1030.0, external: 512.0, lower: [0.0, 512.0, 7.0], block: 64.0 };
        assert_eq!(Metrics(page.into()).counters(), Some(expected));
        assert_eq!(Metrics("llamacpp:prompt_tokens_total 5\n".into()).counters(), None);
    }

    #[test]
    fn a_tier_must_serve_all_but_one_block() {
        let tier =
            |device, external, lower| Counters { queries: 1024.0, device, external, lower, block: 64.0 }.tier(1024);
        assert_eq!(tier(0.0, 0.0, [0.0; 3]), "cold");
        assert_eq!(tier(1023.0, 0.0, [0.0; 3]), "device");
        assert_eq!(tier(0.0, 960.0, [960.0, 0.0, 0.0]), "host");
        assert_eq!(tier(0.0, 1023.0, [0.0, 0.0, 1023.0]), "remote");
        assert_eq!(tier(0.0, 1024.0, [0.0; 3]), EXTERNAL);
        assert_eq!(tier(0.0, 959.0, [959.0, 0.0, 0.0]), MIXED);
        assert_eq!(tier(512.0, 511.0, [511.0, 0.0, 0.0]), MIXED);
        assert_eq!(tier(0.0, 1023.0, [512.0, 511.0, 0.0]), MIXED);

        let busy = Counters { queries: 2000.0, device: 1023.0, external: 0.0, lower: [0.0; 3], block: 64.0 };
        assert_eq!(busy.tier(1024), MIXED);
        assert_eq!(Counters { queries: 40.0, device: 3.0, ..busy }.tier(40), MIXED);
    }
}
