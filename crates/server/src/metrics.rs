//! Prometheus metrics under vLLM's names and labels, which routers and dashboards already read.

use std::fmt;
use std::time::Duration;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric, prometheus_text};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::Registry;
use rekindle_engine::{Engine, Finish};

use crate::generation::finish_reason;
use crate::tier_metrics::TierMetrics;

const FIRST_TOKEN_SECONDS: &[f64] = &[
    0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1.0, 2.5, 5.0, 7.5, 10.0, 20.0, 40.0, 80.0,
    160.0, 640.0, 2560.0,
];
const TOKEN_SECONDS: &[f64] = &[
    0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1.0, 2.5, 5.0, 7.5, 10.0,
    20.0, 40.0, 80.0,
];
const REQUEST_SECONDS: &[f64] = &[
    0.01, 0.05, 0.1, 0.3, 0.5, 0.8, 1.0, 1.5, 2.0, 2.5, 5.0, 10.0, 15.0, 20.0, 30.0, 40.0, 50.0, 60.0, 120.0, 240.0,
    480.0, 960.0, 1920.0, 7680.0,
];
const TOKENS: &[f64] = &[1.0, 2.0, 5.0, 10.0, 20.0, 50.0, 100.0, 200.0, 500.0, 1e3, 2e3, 5e3, 1e4, 2e4, 5e4, 1e5, 2e5];

pub struct Metrics {
    registry: Registry,
    ended: Family<[(&'static str, &'static str); 1], Counter>,
    first_token: Histogram,
    between_tokens: Histogram,
    per_token: Histogram,
    total: Histogram,
    queue: Histogram,
    prefill: Histogram,
    decode: Histogram,
    prompt_tokens: Histogram,
    generated_tokens: Histogram,
}

impl Metrics {
    pub fn new(engine: &Engine, model_name: &str) -> Self {
        let labels = [("engine".into(), "0".into()), ("model_name".into(), model_name.to_owned().into())];
        let mut registry = Registry::with_labels(labels.into_iter());
        registry.register_collector(Box::new(EngineState(engine.clone())));
        registry.register_collector(Box::new(TierMetrics(engine.clone())));

        let ended = Family::<_, Counter>::default();
        // A series must exist at zero for its first rise to count in a rate.
        for reason in ["stop", "length", "abort", "error"] {
            ended.get_or_create_owned(&[("finished_reason", reason)]);
        }
        registry.register("vllm:request_success", "Replies that ended", ended.clone());

        let mut histogram = |name: &str, help: &str, bounds: &[f64]| {
            let histogram = Histogram::new(bounds.iter().copied());
            registry.register(format!("vllm:{name}"), help, histogram.clone());
            histogram
        };
        Self {
            first_token: histogram("time_to_first_token_seconds", "Time to the first token", FIRST_TOKEN_SECONDS),
            between_tokens: histogram("inter_token_latency_seconds", "Time between two tokens", TOKEN_SECONDS),
            per_token: histogram("request_time_per_output_token_seconds", "A reply's mean token time", TOKEN_SECONDS),
            total: histogram("e2e_request_latency_seconds", "Time to the last token", REQUEST_SECONDS),
            queue: histogram("request_queue_time_seconds", "Time spent waiting", REQUEST_SECONDS),
            prefill: histogram("request_prefill_time_seconds", "Time spent reading the prompt", REQUEST_SECONDS),
            decode: histogram("request_decode_time_seconds", "Time from the first token to the last", REQUEST_SECONDS),
            prompt_tokens: histogram("request_prompt_tokens", "Tokens in a prompt", TOKENS),
            generated_tokens: histogram("request_generation_tokens", "Tokens in a reply", TOKENS),
            ended,
            registry,
        }
    }

    pub fn record_first_token(&self, since_submission: Duration) {
        self.first_token.observe(since_submission.as_secs_f64());
    }

    pub fn record_next_token(&self, since_previous: Duration) {
        self.between_tokens.observe(since_previous.as_secs_f64());
    }

    pub fn record_finish(&self, finish: &Finish) {
        self.record_end(finish_reason(finish.reason));
        let decode = finish.total.saturating_sub(finish.first_token).as_secs_f64();
        self.total.observe(finish.total.as_secs_f64());
        self.queue.observe(finish.queued.as_secs_f64());
        self.prefill.observe(finish.first_token.saturating_sub(finish.queued).as_secs_f64());
        self.decode.observe(decode);
        if finish.completion_tokens > 1 {
            self.per_token.observe(decode / (finish.completion_tokens - 1) as f64);
        }
        self.prompt_tokens.observe(finish.prompt_tokens as f64);
        self.generated_tokens.observe(finish.completion_tokens as f64);
    }

    pub fn record_end(&self, reason: &'static str) {
        self.ended.get_or_create(&[("finished_reason", reason)]).inc();
    }

    /// Prometheus' text format, version 0.0.4.
    pub fn render(&self) -> String {
        let mut text = String::new();
        prometheus_text::encode(&mut text, &self.registry).expect("a string takes any text");
        text
    }
}

/// The metrics that the engine keeps itself, read at each scrape.
struct EngineState(Engine);

impl fmt::Debug for EngineState {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.0.stats().fmt(formatter)
    }
}

impl Collector for EngineState {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let stats = self.0.stats();
        let usage = stats.pages.held as f64 / stats.pages.total as f64;
        for (name, help, value) in [
            ("vllm:num_requests_running", "Replies being computed.", stats.running as f64),
            ("vllm:num_requests_waiting", "Replies waiting for room.", stats.waiting as f64),
            ("vllm:kv_cache_usage_perc", "Share of the KV cache that running replies hold, from 0 to 1.", usage),
        ] {
            ConstGauge::new(value).encode(encoder.encode_descriptor(name, help, None, MetricType::Gauge)?)?;
        }
        let (cached, local) = (stats.cached_tokens.total() as u64, stats.cached_tokens.device as u64);
        for (name, help, value) in [
            ("vllm:prompt_tokens", "Prompt tokens, cached or not.", stats.prompt_tokens),
            ("vllm:prompt_tokens_cached", "Prompt tokens that were not computed again.", cached),
            ("vllm:prefix_cache_queries", "Tokens looked up in the prefix cache.", stats.prompt_tokens),
            ("vllm:prefix_cache_hits", "Tokens found in the prefix cache.", local),
            ("vllm:generation_tokens", "Generated tokens.", stats.generated_tokens),
            ("vllm:num_preemptions", "Times that a reply went back to the queue for lack of room.", stats.preemptions),
            ("vllm:spec_decode_num_drafts", "Drafts that were verified.", stats.drafts.drafts),
            ("vllm:spec_decode_num_draft_tokens", "The tokens of those drafts.", stats.drafts.tokens),
            ("vllm:spec_decode_num_accepted_tokens", "Drafted tokens that were right.", stats.drafts.accepted_tokens()),
            ("rekindle:model_drafts", "The verified drafts that came from the drafter model.", stats.drafts.from_model),
        ] {
            ConstCounter::new(value).encode(encoder.encode_descriptor(name, help, None, MetricType::Counter)?)?;
        }

        let help = "Prompt tokens by where their KV came from.";
        let mut sources = encoder.encode_descriptor("vllm:prompt_tokens_by_source", help, None, MetricType::Counter)?;
        let (computed, external) = (stats.prompt_tokens - cached, cached - local);
        for (source, tokens) in
            [("local_compute", computed), ("local_cache_hit", local), ("external_kv_transfer", external)]
        {
            ConstCounter::new(tokens).encode(sources.encode_family(&[("source", source)])?)?;
        }

        let (name, help) =
            ("vllm:spec_decode_num_accepted_tokens_per_pos", "Accepted tokens by their place in the draft.");
        let mut positions = encoder.encode_descriptor(name, help, None, MetricType::Counter)?;
        for (position, tokens) in stats.drafts.accepted.into_iter().enumerate() {
            ConstCounter::new(tokens).encode(positions.encode_family(&[("position", position)])?)?;
        }

        let help = "The KV cache's layout, in its labels.";
        let mut info = encoder.encode_descriptor("vllm:cache_config_info", help, None, MetricType::Gauge)?;
        let layout = [("block_size", rekindle_engine::PAGE_TOKENS), ("num_gpu_blocks", stats.pages.total)];
        ConstGauge::new(1.0).encode(info.encode_family(&layout)?)
    }
}
