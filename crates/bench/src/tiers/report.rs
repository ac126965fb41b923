//! The report of `bench tiers`, worked out from the samples.

use std::collections::BTreeMap;

use rekindle_kernels::{Format, KvFormat, KvGroup};
use serde::Serialize;
use serde_json::json;

use super::counters::MIXED;
use super::plan::{Mode, Plan};
use super::probe::Sample;
use super::trials::Trials;
use crate::http::with;
use crate::method::{kv_bytes, mean, median, percentile};
use crate::report::{Line, Lines, Report, Row, Subject, Table, megabytes, peak_memory_note};

/// What is known of the server besides its samples.
#[derive(Default)]
pub(super) struct Setup {
    /// Only Rekindle does, so a difference fails no other server.
    pub promises_exact: bool,
    pub kv: Option<(Vec<KvGroup>, Format, KvFormat)>,
    /// Of the snapshot that is restored with the KV, if the model has recurrent layers.
    pub state_bytes: usize,
    pub copy_rate: Option<f64>,
    pub peak_bytes: Option<u64>,
}

impl Setup {
    fn kv_bytes(&self, tokens: usize) -> Option<usize> {
        self.kv.as_ref().map(|(groups, format, kv)| kv_bytes(groups, *format, *kv, tokens))
    }
}

#[derive(Serialize)]
struct Measured<'a> {
    mode: Mode,
    reps: usize,
    by_length: BTreeMap<usize, Summary>,
    raw: BTreeMap<usize, &'a [Sample]>,
}

#[derive(Serialize)]
struct Summary {
    n: usize,
    ttft_p50: f64,
    ttft_p95: f64,
    ttft_mean: f64,
    ttft_min: f64,
    ttft_max: f64,
    /// To the first token from the start of the server's process, for the tiers that serve after a restart.
    after_restart_p50: Option<f64>,
    tier_observed: &'static str,
    verified_frac: f64,
    identical_frac: f64,
    kv_bytes: Option<usize>,
    /// The cold median over this one.
    speedup: f64,
}

/// `trials` has one entry for each length, and at least one.
pub(super) fn report(subject: Subject, plan: &Plan, setup: Setup, trials: &[Trials]) -> Report {
    let modes = Vec::from_iter(trials[0].samples.keys().map(|&mode| Measured::new(mode, trials, &setup)));
    let difference = modes.iter().find_map(Measured::first_difference);
    let write_costs = BTreeMap::from_iter(trials.iter().filter_map(|trials| Some((trials.length, trials.write_cost?))));
    let headline = modes.iter().find(|measured| measured.mode.is_lower_tier()).unwrap_or(&modes[modes.len() - 1]);
    let figures = json!({
        "exact": difference.is_none(),
        "kv_bytes_per_token": setup.kv_bytes(1),
        "host_to_device_bytes_per_second": setup.copy_rate,
        "peak_bytes": setup.peak_bytes,
        "reply_tokens": plan.tokens,
        "other_modes": Vec::from_iter(modes.iter().filter(|other| other.mode != headline.mode)),
        "writes": (!write_costs.is_empty()).then(|| json!({ "tiers": plan.lower_tiers(), "by_length": write_costs })),
    });

    let written = Vec::from_iter(plan.lower_tiers().iter().map(Mode::to_string)).join(", ");
    let mut notes = vec!["Times are to the first token, over HTTP.".to_owned()];
    if trials[0].samples.values().flatten().any(|sample| sample.start_s.is_some()) {
        notes.push("The time with the restart includes starting the server and loading the model.".to_owned());
    }
    notes.extend(write_costs.iter().map(|(length, cost)| {
        format!("Writing tiers ({written}), a cold request of {length} tokens takes {cost} as long.")
    }));
    notes.extend(setup.copy_rate.map(|rate| format!("Host to device: {:.1} GB/s.", rate / 1e9)));
    notes.extend(peak_memory_note(setup.peak_bytes));
    let same = format!("every reply of {} tokens equals the cold run's in every bit", plan.tokens);
    notes.push(format!("Outputs: {}.", difference.as_ref().unwrap_or(&same)));

    let lines = modes.iter().filter(|measured| measured.mode != Mode::ColdNoTiers).map(Measured::line).collect();
    let chart = Lines { x_axis: "prompt tokens", y_axis: "median ms to the first token", lines };
    let table = Table::of(modes.iter().flat_map(Measured::rows));
    let failure = difference.filter(|_| setup.promises_exact).map(|difference| format!("not exact: {difference}"));
    Report { failure, ..Report::new(subject, with(&figures, json!(headline)), table, notes, chart) }
}

impl<'a> Measured<'a> {
    fn new(mode: Mode, trials: &'a [Trials], setup: &Setup) -> Self {
        Self {
            mode,
            reps: trials[0].samples[&mode].len(),
            by_length: trials.iter().map(|trials| (trials.length, Summary::new(mode, trials, setup))).collect(),
            raw: trials.iter().map(|trials| (trials.length, &trials.samples[&mode][..])).collect(),
        }
    }

    fn first_difference(&self) -> Option<String> {
        self.raw.iter().find_map(|(length, samples)| {
            let (mode, difference) = (self.mode, samples.iter().find_map(|sample| sample.difference)?);
            Some(format!("at {length} tokens, a reply in mode \"{mode}\" differs from the cold run's: {difference}"))
        })
    }

    fn rows(&self) -> impl Iterator<Item = Row> {
        let (count, is_compared) =
            (|share: f64| format!("{:.0} of {}", share * self.reps as f64, self.reps), self.mode != Mode::Cold);
        self.by_length.iter().map(move |(length, summary)| {
            Row::new("tier", self.mode)
                .cell("tokens", length)
                .optional("KV", summary.kv_bytes.map(|bytes| megabytes(bytes as f64)))
                .number("p50 ms", 1e3 * summary.ttft_p50, 1)
                .number("p95 ms", 1e3 * summary.ttft_p95, 1)
                .optional("speed-up", is_compared.then(|| format!("{:.1}×", summary.speedup)))
                .optional("with the restart, ms", summary.after_restart_p50.map(|time| format!("{:.0}", 1e3 * time)))
                .cell("observed", summary.tier_observed)
                .cell("verified", count(summary.verified_frac))
                .optional("identical", is_compared.then(|| count(summary.identical_frac)))
        })
    }

    fn line(&self) -> Line {
        let points = self.by_length.iter().map(|(&length, summary)| (length as f64, 1e3 * summary.ttft_p50));
        Line { name: self.mode.to_string(), points: points.collect() }
    }
}

impl Summary {
    fn new(mode: Mode, trials: &Trials, setup: &Setup) -> Self {
        let first_tokens = |mode| Vec::from_iter(trials.samples[&mode].iter().map(|sample| sample.ttft_s));
        let (samples, times) = (&trials.samples[&mode], first_tokens(mode));
        let share = |test: fn(&Sample) -> bool| {
            samples.iter().filter(|sample| test(sample)).count() as f64 / times.len() as f64
        };
        let [ttft_min, ttft_p50, ttft_p95, ttft_max] = [0.0, 50.0, 95.0, 100.0].map(|rank| percentile(&times, rank));
        let after_restart: Option<Vec<_>> =
            samples.iter().map(|sample| Some(sample.start_s? + sample.ttft_s)).collect();
        let agreed = samples.iter().all(|sample| sample.tier_observed == samples[0].tier_observed);
        Self {
            n: samples.len(),
            ttft_p50,
            ttft_p95,
            ttft_mean: mean(&times),
            ttft_min,
            ttft_max,
            after_restart_p50: after_restart.map(|times| median(&times)),
            tier_observed: if agreed { samples[0].tier_observed } else { MIXED },
            verified_frac: share(|sample| sample.verified),
            identical_frac: share(|sample| sample.difference.is_none()),
            kv_bytes: setup.kv_bytes(trials.length).map(|bytes| bytes + setup.state_bytes),
            speedup: median(&first_tokens(Mode::Cold)) / ttft_p50,
        }
    }
}
