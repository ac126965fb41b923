//! Prometheus metrics under vLLM's names and labels, which routers and dashboards already read.

mod counters;
mod engine;
mod tiers;

use std::sync::Arc;
use std::time::Duration;

use prometheus_client::encoding::prometheus_text;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::Registry;
use rekindle_engine::{Engine, Finish};

use self::engine::EngineMetrics;
use self::tiers::TierMetrics;
use crate::contexts::Contexts;
use crate::wire::finish_reason;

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
    pub fn new(engine: &Engine, contexts: &Arc<Contexts>, model_name: &str) -> Self {
        let labels = [("engine".into(), "0".into()), ("model_name".into(), model_name.to_owned().into())];
        let mut registry = Registry::with_labels(labels.into_iter());
        registry.register_collector(Box::new(EngineMetrics(engine.clone(), contexts.clone())));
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
