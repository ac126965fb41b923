//! The results of `bench steps`.

use std::collections::BTreeMap;

use serde::Serialize;

use super::{LONGEST, Plan, STEPS, VERIFIED};
use crate::method::{Goal, percentile};
use crate::report::{Chart, Line, Lines, Report, Subject, Table};

/// The milliseconds of one case's calls, round by round.
pub(super) type Times = Vec<Vec<f64>>;

const STATISTICS: [(&str, f64); 4] = [("p50", 50.0), ("p95", 95.0), ("p99", 99.0), ("max", 100.0)];

#[derive(Serialize)]
pub struct Results {
    #[serde(flatten)]
    subject: Subject,
    depth: usize,
    calls: usize,
    #[serde(flatten)]
    plain: Sweep,
    drafter: Option<Sweep>,
    /// Ordinary steps, outside a run.
    decode_1_ms: f64,
    verify_8_ms: f64,
    verify_goal: Option<Goal>,
}

#[derive(Serialize)]
pub(super) struct Sweep {
    #[serde(rename = "B")]
    batch: usize,
    /// The tokens that a step computes.
    #[serde(rename = "K")]
    tokens: usize,
    rounds: usize,
    /// By the number of steps.
    per_round: BTreeMap<usize, Vec<BTreeMap<&'static str, f64>>>,
    /// Medians over the rounds. A key is a statistic and then a number of steps.
    summary: BTreeMap<String, f64>,
    delta_vs_1step_ms: BTreeMap<String, f64>,
    /// A step's share of the longest call.
    device_step_ms: f64,
    steps_goal: Option<Goal>,
}

impl Sweep {
    /// `times` has those of the sweep, and then those of the longest call.
    pub fn new(tokens: usize, times: &[Times], on_gpu: bool) -> Self {
        let statistics =
            |calls: &Vec<f64>| BTreeMap::from(STATISTICS.map(|(name, percent)| (name, percentile(calls, percent))));
        let per_round: BTreeMap<usize, Vec<_>> = STEPS
            .into_iter()
            .zip(times)
            .map(|(steps, rounds)| (steps, rounds.iter().map(statistics).collect()))
            .collect();
        let median =
            |name: &str, steps| percentile(&Vec::from_iter(per_round[&steps].iter().map(|round| round[name])), 50.0);
        let summary = STEPS
            .into_iter()
            .flat_map(|steps| ["p50", "p95", "p99"].map(|name| (format!("{name}{steps}"), median(name, steps))));
        let deltas = STEPS[1..].iter().map(|&steps| (format!("d50{steps}"), median("p50", steps) - median("p50", 1)));
        let device_step_ms = percentile(&times[STEPS.len()].concat(), 50.0) / LONGEST as f64;
        Self {
            device_step_ms,
            steps_goal: on_gpu.then(|| Goal::at_most(8.0 * device_step_ms + 0.1, median("p50", 8))),
            batch: 1,
            tokens,
            rounds: times[0].len(),
            summary: summary.collect(),
            delta_vs_1step_ms: deltas.collect(),
            per_round,
        }
    }

    fn get(&self, statistic: &str, steps: usize) -> f64 {
        self.summary[&format!("{statistic}{steps}")]
    }
}

impl Results {
    pub(super) fn new(
        subject: Subject,
        plan: Plan,
        plain: Sweep,
        drafter: Option<Sweep>,
        ordinary_ms: [f64; 2],
    ) -> Self {
        let [decode_1_ms, verify_8_ms] = ordinary_ms;
        let verify_goal = plain.steps_goal.map(|_| Goal::at_most(1.15, verify_8_ms / decode_1_ms));
        Self { subject, depth: plan.depth, calls: plan.calls, plain, drafter, decode_1_ms, verify_8_ms, verify_goal }
    }

    fn sweeps(&self) -> impl Iterator<Item = (String, &Sweep)> {
        let named = [("plain", &self.plain)].into_iter().chain(self.drafter.as_ref().map(|sweep| ("drafter", sweep)));
        named.map(|(name, sweep)| (format!("{name}, K = {}", sweep.tokens), sweep))
    }
}

impl Report for Results {
    const NAME: &str = "steps";

    fn subject(&self) -> &Subject {
        &self.subject
    }

    fn table(&self) -> Table {
        let rows = self.sweeps().flat_map(|(name, sweep)| {
            STEPS.map(|steps| {
                let times = ["p50", "p95", "p99"].map(|statistic| format!("{:.3}", sweep.get(statistic, steps)));
                [name.clone(), steps.to_string()].into_iter().chain(times).collect()
            })
        });
        Table {
            headings: ["decoding", "steps", "p50 ms", "p95 ms", "p99 ms"].map(String::from).into(),
            rows: rows.collect(),
        }
    }

    fn notes(&self) -> Vec<String> {
        let judged = |goal: Option<Goal>| {
            goal.map(|goal| format!(" (goal of {:.3} {})", goal.target, goal.verdict())).unwrap_or_default()
        };
        let Self { decode_1_ms, verify_8_ms, depth, .. } = self;
        let (ratio, verdict) = (verify_8_ms / decode_1_ms, judged(self.verify_goal));
        let steps = self.sweeps().map(|(name, sweep)| {
            let (one, eight, verdict) = (sweep.device_step_ms, sweep.get("p50", 8), judged(sweep.steps_goal));
            format!("A step ({name}) keeps the device for {one:.3} ms, and 8 take {eight:.3}{verdict}.")
        });
        let verifying = format!(
            "Verifying {VERIFIED} tokens: {verify_8_ms:.3} ms, or {ratio:.3} steps of {decode_1_ms:.3}{verdict}."
        );
        let outputs = format!("Outputs: after {depth} tokens, every call gave the tokens of single steps.");
        [verifying].into_iter().chain(steps).chain([outputs]).collect()
    }

    fn chart(&self) -> impl Chart {
        let line = |(name, sweep): (String, &Sweep)| Line {
            name,
            points: STEPS.map(|steps| (steps as f64, sweep.get("p50", steps))).into(),
        };
        Lines { x_axis: "steps in a call", y_axis: "ms", lines: self.sweeps().map(line).collect() }
    }
}
