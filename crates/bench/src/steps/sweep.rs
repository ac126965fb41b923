//! The times of calls with 1, 2, 4 and 8 steps in them, under the names that `steps.json` gives them.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::method::{median, percentile};
use crate::report::{Line, Row};

pub(super) const STEPS: [usize; 4] = [1, 2, 4, 8];
/// The steps of a call in which the device hardly waits, so that their mean stands for one step's time on it.
pub(super) const LONGEST: usize = 16;
const STATISTICS: [(&str, f64); 4] = [("p50", 50.0), ("p95", 95.0), ("p99", 99.0), ("max", 100.0)];
const SUMMARIZED: [&str; 3] = ["p50", "p95", "p99"];

/// The milliseconds of one case's calls, round by round.
pub(super) type Rounds = Vec<Vec<f64>>;

#[derive(Serialize)]
pub(super) struct Sweep {
    #[serde(skip)]
    name: String,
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
}

impl Sweep {
    /// `times` has those of each of [`STEPS`], and then those of the longest call.
    pub fn new(name: &str, tokens: usize, times: &[Rounds]) -> Self {
        let statistics =
            |calls: &Vec<f64>| BTreeMap::from(STATISTICS.map(|(name, percent)| (name, percentile(calls, percent))));
        let by_steps = STEPS.into_iter().zip(times);
        let per_round: BTreeMap<usize, Vec<_>> =
            by_steps.map(|(steps, rounds)| (steps, rounds.iter().map(statistics).collect())).collect();
        let typical = |name: &str, steps| median(&Vec::from_iter(per_round[&steps].iter().map(|round| round[name])));
        let summary = STEPS.map(|steps| SUMMARIZED.map(|name| (format!("{name}{steps}"), typical(name, steps))));
        let deltas = STEPS[1..].iter().map(|&steps| (format!("d50{steps}"), typical("p50", steps) - typical("p50", 1)));
        Self {
            name: format!("{name}, K = {tokens}"),
            batch: 1,
            tokens,
            rounds: times[0].len(),
            summary: summary.into_iter().flatten().collect(),
            delta_vs_1step_ms: deltas.collect(),
            device_step_ms: median(&times[STEPS.len()].concat()) / LONGEST as f64,
            per_round,
        }
    }

    fn get(&self, statistic: &str, steps: usize) -> f64 {
        self.summary[&format!("{statistic}{steps}")]
    }

    pub fn rows(&self) -> [Row; 4] {
        STEPS.map(|steps| {
            let row = Row::new("decoding", &self.name).cell("steps", steps);
            SUMMARIZED.iter().fold(row, |row, name| row.number(&format!("{name} ms"), self.get(name, steps), 3))
        })
    }

    pub fn note(&self) -> String {
        let (name, one, eight) = (&self.name, self.device_step_ms, self.get("p50", 8));
        format!("A step ({name}) keeps the device for {one:.3} ms, and 8 take {eight:.3}.")
    }

    pub fn line(&self) -> Line {
        Line { name: self.name.clone(), points: STEPS.map(|steps| (steps as f64, self.get("p50", steps))).into() }
    }
}
