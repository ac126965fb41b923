//! Metrics for the cache tiers: vLLM's where it has a name for them, and our own for the rest.

use std::fmt;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::gauge::ConstGauge;
use rekindle_engine::{Engine, Tier, TierStats};

use super::counters::counters;

pub struct TierMetrics(pub Engine);

impl fmt::Debug for TierMetrics {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.0.tier_stats().fmt(formatter)
    }
}

impl Collector for TierMetrics {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let (stats, tiers) = (self.0.stats(), self.0.tier_stats());
        let hits = |tier| stats.cached_tokens.get(tier) as u64;
        let external_queries = if tiers.is_empty() { 0 } else { stats.prompt_tokens - hits(Tier::Device) };
        let external_hits = stats.cached_tokens.total() as u64 - hits(Tier::Device);
        for (name, help, value) in [
            ("vllm:external_prefix_cache_queries", "Tokens looked up in the lower tiers.", external_queries),
            ("vllm:external_prefix_cache_hits", "Tokens found in the lower tiers.", external_hits),
            ("rekindle:device_copy_faults", "Failed copies of a page to or from the device.", self.0.copy_faults()),
        ] {
            ConstCounter::new(value).encode(encoder.encode_descriptor(name, help, None, MetricType::Counter)?)?;
        }

        let help = "Reused prompt tokens by their tier.";
        let by_tier = Tier::ALL.map(|tier| (tier.to_string(), hits(tier)));
        counters(&mut encoder, ("rekindle:tier_hit_tokens", help), "tier", by_tier)?;
        let by_source = Tier::ALL.map(|tier| (vllm_source(tier), hits(tier)));
        counters(&mut encoder, ("vllm:prompt_tokens_cached_by_source", help), "source", by_source)?;

        type Count = fn(&TierStats) -> u64;
        let counts: [(_, Count); 3] = [
            (("vllm:kv_offload_load_bytes", "Bytes loaded from a tier."), |tier| tier.loaded_bytes),
            (("vllm:kv_offload_store_bytes", "Bytes written to a tier."), |tier| tier.stored_bytes),
            (("rekindle:cache_faults", "Damaged entries and failed calls."), |tier| tier.faults),
        ];
        for (metric, count) in counts {
            counters(&mut encoder, metric, "tier", tiers.iter().map(|tier| (tier.tier.to_string(), count(tier))))?;
        }
        let load_times = tiers.iter().map(|tier| (tier.tier.to_string(), tier.load_time.as_secs_f64()));
        counters(&mut encoder, ("vllm:kv_offload_load_time", "Seconds that pages took to load."), "tier", load_times)?;
        let store_times = tiers.iter().map(|tier| (tier.tier.to_string(), tier.store_time.as_secs_f64()));
        counters(
            &mut encoder,
            ("vllm:kv_offload_store_time", "Seconds that pages took to write."),
            "tier",
            store_times,
        )?;

        let host = tiers.iter().find(|tier| tier.tier == Tier::Host).and_then(|host| host.fill);
        let (name, help) = ("vllm:kv_offload_cpu_cache_usage_perc", "Share of the host tier in use, from 0 to 1.");
        ConstGauge::new(host.map_or(0.0, |(used, budget)| used as f64 / budget as f64))
            .encode(encoder.encode_descriptor(name, help, None, MetricType::Gauge)?)
    }
}

fn vllm_source(tier: Tier) -> String {
    if tier == Tier::Remote { "external_unspecified".to_owned() } else { tier.to_string() }
}
