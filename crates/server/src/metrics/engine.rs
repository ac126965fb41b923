//! The metrics that the engine keeps itself, read at each scrape.

use std::fmt;
use std::sync::Arc;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::gauge::ConstGauge;
use rekindle_engine::Engine;

use super::counters::counters;
use crate::contexts::Contexts;

pub struct EngineMetrics(pub Engine, pub Arc<Contexts>);

impl fmt::Debug for EngineMetrics {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.0.stats().fmt(formatter)
    }
}

impl Collector for EngineMetrics {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let stats = self.0.stats();
        let usage = stats.pages.held as f64 / stats.pages.total as f64;
        for (name, help, value) in [
            ("vllm:num_requests_running", "Replies being computed.", stats.running as f64),
            (
                "vllm:num_requests_waiting",
                "Replies waiting for their turn or for memory.",
                (stats.waiting + self.1.waiting()) as f64,
            ),
            ("vllm:kv_cache_usage_perc", "Share of the KV cache that running replies hold, from 0 to 1.", usage),
        ] {
            ConstGauge::new(value).encode(encoder.encode_descriptor(name, help, None, MetricType::Gauge)?)?;
        }
        let (cached, local) =
            (stats.cached_tokens.total() as u64 + stats.imported_tokens, stats.cached_tokens.device as u64);
        for (name, help, value) in [
            ("vllm:prompt_tokens", "Prompt tokens, cached or not.", stats.prompt_tokens),
            ("vllm:prompt_tokens_cached", "Prompt tokens that were not computed again.", cached),
            ("vllm:prefix_cache_queries", "Tokens looked up in the prefix cache.", stats.prompt_tokens),
            ("vllm:prefix_cache_hits", "Tokens found in the prefix cache.", local),
            ("vllm:generation_tokens", "Generated tokens.", stats.generated_tokens),
            (
                "vllm:num_preemptions",
                "Times that a reply went back to the queue for lack of KV memory.",
                stats.preemptions,
            ),
            ("vllm:spec_decode_num_drafts", "Drafts that were verified.", stats.drafts.drafts),
            ("vllm:spec_decode_num_draft_tokens", "The tokens of those drafts.", stats.drafts.tokens),
            ("vllm:spec_decode_num_accepted_tokens", "Drafted tokens that were right.", stats.drafts.accepted_tokens()),
            ("rekindle:model_drafts", "The verified drafts that came from the drafter model.", stats.drafts.from_model),
        ] {
            ConstCounter::new(value).encode(encoder.encode_descriptor(name, help, None, MetricType::Counter)?)?;
        }

        let metric = ("vllm:prompt_tokens_by_source", "Prompt tokens by where their KV came from.");
        let (computed, external) = (stats.prompt_tokens - cached, cached - local);
        let sources = [("local_compute", computed), ("local_cache_hit", local), ("external_kv_transfer", external)];
        counters(&mut encoder, metric, "source", sources.map(|(source, tokens)| (source.to_owned(), tokens)))?;

        let metric = ("vllm:spec_decode_num_accepted_tokens_per_pos", "Accepted tokens by their place in the draft.");
        let positions = stats.drafts.accepted.into_iter().enumerate();
        counters(&mut encoder, metric, "position", positions.map(|(position, tokens)| (position.to_string(), tokens)))?;

        let help = "The KV cache's block size and count, in its labels.";
        let mut info = encoder.encode_descriptor("vllm:cache_config_info", help, None, MetricType::Gauge)?;
        let labels = [("block_size", rekindle_engine::PAGE_TOKENS), ("num_gpu_blocks", stats.pages.total)];
        ConstGauge::new(1.0).encode(info.encode_family(&labels)?)
    }
}
