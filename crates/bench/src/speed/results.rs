//! What a run has measured so far.

use rekindle_engine::{Device, Model};
use serde::Serialize;
use serde_json::Value;

use crate::method::{Ceilings, Cost, Ratio, Times};

#[derive(Default, Serialize)]
pub(super) struct Results {
    /// False while more work is to come.
    pub finished: bool,
    pub failures: Vec<String>,
    pub peers: Vec<PeerIdentity>,
    /// These three are the bare engine's.
    pub ceilings: Option<Ceilings>,
    pub load: Option<Load>,
    pub memory: Option<Memory>,
    pub server: Option<Server>,
    pub replies_checked: usize,
    /// A report has them as `points`, with their shares of the ceilings as those then stand.
    #[serde(skip)]
    pub measured: Vec<Measured>,
    pub drafting: Vec<Comparison>,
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
}

/// The `rekindle serve` that did the served work.
#[derive(Serialize)]
pub(super) struct Server {
    /// Until it listened, with an empty cache folder.
    pub start_seconds: f64,
    pub tiers: Vec<String>,
}

#[derive(Serialize)]
pub(super) struct Memory {
    /// Of the host, less `leftover_kv_bytes`.
    pub peak_bytes: Option<u64>,
    pub weight_bytes: u64,
    /// In use by the largest workload.
    pub kv_bytes: u64,
    /// Host memory that held nothing but the cached KV of earlier runs.
    leftover_kv_bytes: u64,
}

impl Memory {
    pub fn new(model: &Model, peak: Option<u64>, peak_of_load: Option<u64>, in_use: usize, touched: usize) -> Self {
        let placement = &model.placement;
        let leftover = if placement.device == Device::Cpu { touched.saturating_sub(in_use) } else { 0 };
        let [kv_bytes, leftover_kv_bytes] =
            [in_use, leftover].map(|pages| (pages * placement.layout.page_bytes()) as u64);
        // A peak reached while loading owes nothing to the cache.
        let peak_bytes = peak.map(|peak| peak.saturating_sub(leftover_kv_bytes).max(peak_of_load.unwrap_or(0)));
        Self { peak_bytes, weight_bytes: model.storage.bytes as u64, kv_bytes, leftover_kv_bytes }
    }
}

/// One row of the report.
pub(super) struct Measured {
    pub name: String,
    /// An object that says what the work is.
    pub sizes: Value,
    /// The tokens that its rate counts.
    pub tokens: usize,
    /// Rekindle's, and then those of the peers that did this work.
    pub times: Vec<Times>,
    /// These two are known for bare work.
    pub cost: Option<Cost>,
    pub experts_read: Option<ExpertsRead>,
    /// These four are known for served work. The first is the tokens of each prompt and reply, for people.
    pub lengths: Option<String>,
    pub drafted_share: Option<f64>,
    pub against: Option<Against>,
    /// How a peer's work differed from Rekindle's, a clause each.
    pub caveats: Vec<String>,
}

impl Measured {
    pub fn new(name: String, sizes: Value, tokens: usize, times: Vec<Times>) -> Self {
        Self {
            name,
            sizes,
            tokens,
            times,
            cost: None,
            experts_read: None,
            lengths: None,
            drafted_share: None,
            against: None,
            caveats: Vec::new(),
        }
    }

    pub fn tokens_per_second(&self, side: &Times) -> f64 {
        1e3 * self.tokens as f64 / side.p50()
    }

    pub fn ceiling_share(&self, side: &Times, ceilings: Option<Ceilings>) -> Option<f64> {
        Some(1e3 * ceilings?.least_seconds(self.cost?).0 / side.p50())
    }
}

/// Rekindle's speed in some work, over its speed in the work of this `name`.
#[derive(Serialize)]
pub(super) struct Against {
    pub name: String,
    /// Whether the two took turns. If not, the ratio is one of medians, and has no interval.
    pub paired: bool,
    #[serde(flatten)]
    pub ratio: Ratio,
}

/// How many experts a step read in a layer, on average, as the back end counted them.
#[derive(Debug, Clone, Copy, Serialize)]
pub(super) struct ExpertsRead {
    pub distinct: f64,
    pub of: usize,
}

impl ExpertsRead {
    /// From the back end's `count` over so many `steps`. `None` for a dense model.
    pub fn new(model: &Model, count: u64, steps: u64) -> Option<Self> {
        let layers = Vec::from_iter(model.spec.expert_layers());
        Some(Self { of: layers.first()?.count, distinct: count as f64 / steps as f64 / layers.len() as f64 })
    }
}

/// The same replies with drafting and without.
#[derive(Serialize)]
pub(super) struct Comparison {
    pub name: String,
    pub streams: usize,
    pub tokens: usize,
    pub blocks: usize,
    pub on: Timed,
    pub off: Timed,
    /// The time without drafting over that with it.
    #[serde(flatten)]
    pub ratio: Ratio,
}

#[derive(Serialize)]
pub(super) struct Timed {
    pub p50_ms: f64,
    pub p95_ms: f64,
    pub tokens_per_second: f64,
    /// Of the last run.
    pub steps: u64,
}
