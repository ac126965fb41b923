//! `GET /status`: the model, its load, and how full each tier is. It costs the same however much is stored.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use rekindle_engine::{Engine, Stats, Tier};
use serde_json::{Value, json};

use crate::error::Result;
use crate::service::Service;
use crate::workers::blocking;

pub async fn describe(State(service): State<Arc<Service>>) -> Result<Json<Value>> {
    let decider = &service.decider;
    let mut status = json!({
        "version": env!("CARGO_PKG_VERSION"),
        "model": service.model_name,
        "kind": if decider.engine().is_some() { "chat" } else { "encoder" },
        "runs_on": decider.runs_on(),
        "max_model_len": decider.context_length(),
    });
    if let Some(engine) = decider.engine() {
        let (stats, layout) = (engine.stats(), &engine.model().placement.layout);
        let waiting = stats.waiting + service.contexts.as_ref().map_or(0, |contexts| contexts.waiting());
        status["requests"] = json!({"running": stats.running, "waiting": waiting, "preempted": stats.preemptions});
        status["pages"] = json!({
            "total": stats.pages.total,
            "held": stats.pages.held,
            "bytes_each": layout.page_bytes(),
            "state_bytes": layout.state_bytes(),
        });
        status["tiers"] = tiers(engine, &stats);
    }
    if let Some(contexts) = &service.contexts {
        let store = contexts.store.clone();
        let (count, bytes) = blocking(move || Ok(store.usage())).await?;
        status["contexts"] = json!({"count": count, "bytes": bytes, "max_bytes": contexts.store.budget()});
    }
    Ok(Json(status))
}

/// Those that are on, nearest first. A remote store has no size that the server knows of.
fn tiers(engine: &Engine, stats: &Stats) -> Value {
    let bytes = |pages: usize| (pages * engine.model().placement.layout.page_bytes()) as u64;
    let device = (Tier::Device, Some((bytes(stats.pages.held + stats.pages.idle), bytes(stats.pages.total))));
    let lower = engine.tier_stats().into_iter().map(|lower| (lower.tier, lower.fill));
    let describe = |(tier, fill): (Tier, Option<(u64, u64)>)| {
        let ((bytes, max_bytes), cached_tokens) = (fill.unzip(), stats.cached_tokens.get(tier));
        json!({"tier": tier.to_string(), "bytes": bytes, "max_bytes": max_bytes, "cached_tokens": cached_tokens})
    };
    [device].into_iter().chain(lower).map(describe).collect()
}
