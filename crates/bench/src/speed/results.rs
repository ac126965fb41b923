//! The figures of `speed.json`, worked out from the timings.

use std::time::Duration;

use rekindle_engine::{Device, Model};
use serde::Serialize;

use super::drafting::Comparison;
use super::workload::Dimensions;
use super::{Workload, goals};
use crate::method::{Bootstrap, Bound, Ceilings, Cost, Goal, OrderStrata, Timings};
use crate::report::Subject;

/// Rekindle's side of a workload's timings. The peers' follow.
const OURS: usize = 0;

#[derive(Serialize)]
pub struct Results {
    #[serde(flatten)]
    pub(super) subject: Subject,
    pub(super) peers: Vec<PeerIdentity>,
    pub(super) bootstrap: Bootstrap,
    pub(super) ceilings: Ceilings,
    pub(super) load: Load,
    pub(super) memory: Memory,
    pub(super) replies_checked: usize,
    pub(super) points: Vec<Point>,
    pub(super) drafting: Vec<Comparison>,
}

#[derive(Serialize)]
pub(super) struct PeerIdentity {
    pub name: String,
    pub description: String,
    pub agreed_tokens: Option<usize>,
}

#[derive(Serialize)]
pub(super) struct Load {
    pub seconds: f64,
    pub goal: Option<Goal>,
}

impl Load {
    pub fn new(model: &Model, time: Duration) -> Self {
        // The goal is set for a model of 1.7 billion parameters on a CPU.
        let covered = model.placement.device == Device::Cpu && model.config.parameters() < 1_750_000_000;
        let seconds = time.as_secs_f64();
        Self { seconds, goal: covered.then(|| Goal::at_most(3.0, seconds)) }
    }
}

#[derive(Serialize)]
pub(super) struct Memory {
    /// Of the host, less `leftover_kv_bytes`.
    pub peak_bytes: Option<u64>,
    pub weight_bytes: u64,
    /// In use by the largest workload.
    pub kv_bytes: u64,
    /// Host memory that held nothing but the cached KV of earlier runs.
    pub leftover_kv_bytes: u64,
    pub goal: Option<Goal>,
}

impl Memory {
    pub fn new(model: &Model, peak: Option<u64>, peak_of_load: Option<u64>, in_use: usize, touched: usize) -> Self {
        let placement = &model.placement;
        let on_host = placement.device == Device::Cpu;
        let weight_bytes = model.storage.bytes as u64;
        let leftover = if on_host { touched.saturating_sub(in_use) } else { 0 };
        let [kv_bytes, leftover_kv_bytes] = [in_use, leftover].map(|pages| (pages * placement.page_bytes) as u64);
        // A peak reached while loading owes nothing to the cache.
        let peak_bytes = peak.map(|peak| peak.saturating_sub(leftover_kv_bytes).max(peak_of_load.unwrap_or(0)));
        let target = (1.15 * weight_bytes as f64).round() + kv_bytes as f64 + 200e6;
        let goal = peak_bytes.filter(|_| on_host).map(|peak| Goal::at_most(target, peak as f64));
        Self { peak_bytes, weight_bytes, kv_bytes, leftover_kv_bytes, goal }
    }
}

pub(super) struct Measured {
    pub workload: Workload,
    pub timings: Timings,
    /// The names of those that did this work.
    pub peers: Vec<String>,
}

#[derive(Serialize)]
pub(super) struct Point {
    pub name: String,
    #[serde(flatten)]
    pub workload: Workload,
    pub blocks: usize,
    pub order_strata: OrderStrata,
    pub ceiling: Ceiling,
    pub rekindle: Speed,
    /// For the share of the ceiling.
    pub goal: Option<Goal>,
    pub peers: Vec<Compared>,
}

#[derive(Serialize)]
pub(super) struct Compared {
    pub name: String,
    #[serde(flatten)]
    pub speed: Speed,
    /// The peer's median time over Rekindle's.
    pub ratio: f64,
    pub ratio_percentile95: Option<[f64; 2]>,
    pub goal: Option<Goal>,
}

#[derive(Serialize)]
pub(super) struct Ceiling {
    #[serde(flatten)]
    cost: Cost,
    bound: Bound,
    tokens_per_second: f64,
}

#[derive(Serialize)]
pub(super) struct Speed {
    pub p50_ms: f64,
    pub p95_ms: f64,
    pub tokens_per_second: f64,
    pub ceiling_share: f64,
    pub samples_ms: Vec<f64>,
}

impl Point {
    /// `None` if the peer cannot do this work.
    pub fn against(&self, peer: &PeerIdentity) -> Option<&Compared> {
        self.peers.iter().find(|compared| compared.name == peer.name)
    }

    pub fn new(Measured { workload, timings, peers }: Measured, model: &Model, ceilings: &Ceilings) -> Self {
        let (cost, tokens) = (workload.cost(&Dimensions::of(model)), workload.tokens() as f64);
        let (least, bound) = ceilings.least_seconds(cost);
        let speed = |side| {
            let median = timings.percentile(side, 50.0);
            Speed {
                p50_ms: 1e3 * median,
                p95_ms: 1e3 * timings.percentile(side, 95.0),
                tokens_per_second: tokens / median,
                ceiling_share: least / median,
                samples_ms: timings.seconds(side).iter().map(|seconds| 1e3 * seconds).collect(),
            }
        };
        let rekindle = speed(OURS);
        let compare = |(side, name): (usize, String)| {
            let (ratio, ratio_percentile95) = timings.ratio(side, OURS);
            let goal = goals::speedup(&name, workload, model, ratio, rekindle.ceiling_share);
            Compared { name, speed: speed(side), ratio, ratio_percentile95, goal }
        };
        Self {
            name: workload.to_string(),
            workload,
            blocks: timings.blocks.len(),
            order_strata: timings.order_strata(),
            ceiling: Ceiling { cost, bound, tokens_per_second: tokens / least },
            goal: goals::share(workload, model).map(|target| Goal::at_least(target, rekindle.ceiling_share)),
            peers: (OURS + 1..).zip(peers).map(compare).collect(),
            rekindle,
        }
    }
}
