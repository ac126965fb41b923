//! The report of `bench speed`, worked out from the times.

use rekindle_engine::{Device, Model};
use serde::Serialize;
use serde_json::{Value, json};

use super::cost::ExpertsRead;
use super::drafting::{Comparison, Timed};
use super::workload::Workload;
use crate::http::with;
use crate::method::{Ceilings, Cost, Ratio, Times};
use crate::report::{Bars, Report, Row, Series, Subject, Table, megabytes};

#[derive(Serialize)]
pub(super) struct Results {
    pub peers: Vec<PeerIdentity>,
    pub ceilings: Ceilings,
    pub load: Load,
    pub memory: Memory,
    pub replies_checked: usize,
    pub points: Vec<Point>,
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

#[derive(Serialize)]
pub(super) struct Memory {
    /// Of the host, less `leftover_kv_bytes`.
    peak_bytes: Option<u64>,
    weight_bytes: u64,
    /// In use by the largest workload.
    kv_bytes: u64,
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

    fn describe(&self) -> String {
        let peak = self.peak_bytes.map_or("unknown".into(), |peak| megabytes(peak as f64));
        let [weights, kv] = [self.weight_bytes, self.kv_bytes].map(|bytes| megabytes(bytes as f64));
        format!("Peak host memory: {peak}, with weights of {weights} and KV of {kv}.")
    }
}

#[derive(Serialize)]
pub(super) struct Point {
    name: String,
    #[serde(flatten)]
    workload: Workload,
    blocks: usize,
    order_strata: Value,
    ceiling: Value,
    experts_read: Option<ExpertsRead>,
    /// The share of the read bandwidth that goes to the weights which Rekindle really reads.
    weight_bandwidth_share: f64,
    rekindle: Speed,
    /// Those that did this work.
    peers: Vec<Speed>,
}

#[derive(Serialize)]
struct Speed {
    name: String,
    p50_ms: f64,
    p95_ms: f64,
    tokens_per_second: f64,
    ceiling_share: f64,
    samples_ms: Vec<f64>,
    /// A peer's time over Rekindle's.
    #[serde(flatten)]
    ratio: Option<Ratio>,
}

impl Point {
    /// `times` has Rekindle's, and then the peers'.
    pub fn new(
        workload: Workload,
        times: &[Times],
        cost: Cost,
        experts_read: Option<ExpertsRead>,
        ceilings: &Ceilings,
    ) -> Self {
        let (ours, tokens, (least_seconds, bound)) =
            (&times[0], workload.tokens() as f64, ceilings.least_seconds(cost));
        let speed = |side: &Times, ratio| Speed {
            name: side.name.clone(),
            p50_ms: side.p50(),
            p95_ms: side.p95(),
            tokens_per_second: 1e3 * tokens / side.p50(),
            ceiling_share: 1e3 * least_seconds / side.p50(),
            samples_ms: side.ms.clone(),
            ratio,
        };
        Self {
            name: workload.to_string(),
            workload,
            blocks: ours.blocks(),
            order_strata: ours.order_strata(),
            ceiling: with(&json!(cost), json!({ "bound": bound, "tokens_per_second": tokens / least_seconds })),
            experts_read,
            weight_bandwidth_share: 1e3 * cost.weight_bytes / ceilings.read_bytes_per_second / ours.p50(),
            rekindle: speed(ours, None),
            peers: times[1..].iter().map(|peer| speed(peer, Some(peer.over(ours)))).collect(),
        }
    }

    fn row(&self) -> Row {
        let ours = &self.rekindle;
        let row = timed_row(&self.name, self.blocks, [ours.p50_ms, ours.p95_ms, ours.tokens_per_second])
            .percent("of ceiling", Some(ours.ceiling_share))
            .optional("experts a step", self.experts_read.map(|read| format!("{:.1} of {}", read.distinct, read.of)))
            .percent("weights, of bandwidth", self.experts_read.map(|_| self.weight_bandwidth_share));
        self.peers.iter().fold(row, |row, peer| {
            row.number(&peer.name, peer.tokens_per_second, 1).optional(&format!("to {}", peer.name), peer.ratio)
        })
    }
}

fn timed_row(name: &str, blocks: usize, [p50_ms, p95_ms, tokens_per_second]: [f64; 3]) -> Row {
    let row = Row::new("work", name).cell("blocks", blocks);
    row.number("p50 ms", p50_ms, 1).number("p95 ms", p95_ms, 1).number("tokens/s", tokens_per_second, 1)
}

fn drafting_rows(Comparison { name, blocks, on, off, .. }: &Comparison) -> [Row; 2] {
    [("off", off), ("on", on)].map(|(state, &Timed { p50_ms, p95_ms, tokens_per_second, .. })| {
        timed_row(&format!("{name}, drafting {state}"), *blocks, [p50_ms, p95_ms, tokens_per_second])
    })
}

impl Results {
    pub fn report(&self, subject: Subject) -> Report {
        let rows = self.points.iter().map(Point::row).chain(self.drafting.iter().flat_map(drafting_rows));
        Report::new(subject, json!(self), Table::of(rows), self.notes(), self.chart())
    }

    fn notes(&self) -> Vec<String> {
        let mut notes =
            vec![self.ceilings.describe(), format!("Load: {:.2} s.", self.load.seconds), self.memory.describe()];
        if self.replies_checked > 0 {
            notes.push(format!("Outputs: all {} replies equal those of the same request alone.", self.replies_checked));
        }
        notes.extend(self.drafting.iter().map(|Comparison { name, tokens, on, ratio, .. }| {
            format!("Drafting, {name}: {ratio}, with the same {tokens} tokens in {} steps.", on.steps)
        }));
        notes.extend(self.peers.iter().map(|PeerIdentity { name, description, agreed_tokens }| {
            let agreement = match agreed_tokens {
                None => "It gives no output to compare.".into(),
                Some(0) => {
                    "Its output was not compared, because the first token is a close call or not plain text.".into()
                }
                Some(tokens) => format!("Its first {tokens} greedy tokens agree with Rekindle's."),
            };
            format!("{name}, in tokens/s: {description}. {agreement}")
        }));
        notes
    }

    fn chart(&self) -> Bars {
        if self.points.is_empty() {
            let bar = |one: &Comparison| Some((one.ratio.ratio, format!("{:.1} tokens/s", one.on.tokens_per_second)));
            let series = vec![Series { name: "Rekindle".into(), bars: self.drafting.iter().map(bar).collect() }];
            let groups = self.drafting.iter().map(|one| one.name.clone()).collect();
            return Bars { axis: "times as fast as without drafting", full_scale: 1.0, groups, series };
        }
        let series = |name: &str, side: &dyn Fn(&Point) -> Option<&Speed>| {
            let bar = |speed: &Speed| (100.0 * speed.ceiling_share, format!("{:.1} tokens/s", speed.tokens_per_second));
            Series { name: name.into(), bars: self.points.iter().map(|point| side(point).map(bar)).collect() }
        };
        let theirs = self
            .peers
            .iter()
            .map(|PeerIdentity { name, .. }| series(name, &|point| point.peers.iter().find(|peer| peer.name == *name)));
        Bars {
            axis: "% of the ceiling measured in this run",
            full_scale: 100.0,
            groups: self.points.iter().map(|point| point.name.clone()).collect(),
            series: [series("Rekindle", &|point| Some(&point.rekindle))].into_iter().chain(theirs).collect(),
        }
    }
}
