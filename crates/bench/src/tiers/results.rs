//! The figures of `tiers.json`, worked out from the samples.

use std::collections::BTreeMap;

use serde::Serialize;

use super::counters::MIXED;
use super::probe::Sample;
use super::trials::Trials;
use super::{Mode, Plan};
use crate::method::{BOOTSTRAP, Bootstrap, Goal, Timings, percentile};
use crate::report::Subject;

/// The length at which the goals for a CPU are set.
const GOAL_LENGTH: usize = 4096;

/// What is known of the server besides its samples.
#[derive(Default, Serialize)]
pub(super) struct Setup {
    #[serde(skip)]
    pub promises_exact: bool,
    #[serde(skip)]
    pub on_cpu: bool,
    #[serde(rename = "kv_bytes_per_token")]
    pub token_bytes: Option<usize>,
    #[serde(rename = "host_to_device_bytes_per_second")]
    pub copy_rate: Option<f64>,
    pub peak_bytes: Option<u64>,
}

#[derive(Serialize)]
pub struct Results {
    #[serde(flatten)]
    pub(super) subject: Subject,
    /// Whether every reply equals the cold run's.
    exact: bool,
    #[serde(flatten)]
    pub(super) setup: Setup,
    pub(super) reply_tokens: usize,
    /// The nearest lower tier, or failing that the last mode.
    #[serde(flatten)]
    headline: Measured,
    other_modes: Vec<Measured>,
    pub(super) writes: Option<Writes>,
}

#[derive(Serialize)]
pub(super) struct Measured {
    pub mode: Mode,
    reps: usize,
    pub by_length: BTreeMap<usize, Summary>,
    pub raw: BTreeMap<usize, Vec<Sample>>,
}

#[derive(Serialize)]
pub(super) struct Summary {
    pub n: usize,
    pub ttft_p50: f64,
    pub ttft_p95: f64,
    ttft_mean: f64,
    ttft_min: f64,
    ttft_max: f64,
    pub tier_observed: &'static str,
    pub verified_frac: f64,
    pub identical_frac: f64,
    pub kv_bytes: Option<usize>,
    /// The cold median over this one.
    pub speedup: f64,
    /// Seconds that the median should stay within.
    pub ttft_goal: Option<Goal>,
    pub speedup_goal: Option<Goal>,
}

/// What writing the tiers costs a cold request, from its sending to its last token.
#[derive(Serialize)]
pub(super) struct Writes {
    pub tiers: Vec<Mode>,
    bootstrap: Bootstrap,
    pub by_length: BTreeMap<usize, Slowdown>,
}

#[derive(Serialize)]
pub(super) struct Slowdown {
    /// The median with tiers over the median without.
    pub ratio: f64,
    pub ratio_percentile95: Option<[f64; 2]>,
    pub goal: Option<Goal>,
}

impl Results {
    pub(super) fn new(subject: Subject, plan: &Plan, setup: Setup, all_trials: Vec<Trials>) -> Self {
        let (mut modes, mut slowdowns) = (BTreeMap::new(), BTreeMap::new());
        for Trials { length, samples, cold, .. } in all_trials {
            if cold.sides() > 1 {
                slowdowns.insert(length, Slowdown::new(&cold, setup.on_cpu && length == GOAL_LENGTH));
            }
            let cold_median = percentile(&first_tokens(&samples[&Mode::Cold]), 50.0);
            for (mode, samples) in samples {
                let empty = Measured { mode, reps: samples.len(), by_length: BTreeMap::new(), raw: BTreeMap::new() };
                let measured = modes.entry(mode).or_insert(empty);
                measured.by_length.insert(length, Summary::new(mode, length, &samples, cold_median, &setup));
                measured.raw.insert(length, samples);
            }
        }
        let mut other_modes: Vec<Measured> = modes.into_values().collect();
        let samples = || other_modes.iter().flat_map(|measured| measured.raw.values().flatten());
        let exact = samples().all(|sample| sample.difference.is_none());
        let nearest = other_modes.iter().position(|measured| measured.mode.is_lower_tier());
        let headline = other_modes.remove(nearest.unwrap_or(other_modes.len() - 1));
        let writes = Writes { tiers: plan.lower_tiers(), bootstrap: BOOTSTRAP, by_length: slowdowns };
        let writes = Some(writes).filter(|writes| !writes.by_length.is_empty());
        Self { subject, exact, setup, reply_tokens: plan.tokens, headline, other_modes, writes }
    }

    /// Cold first, and then the tiers from the nearest.
    pub(super) fn modes(&self) -> Vec<&Measured> {
        let mut modes: Vec<_> = self.other_modes.iter().chain([&self.headline]).collect();
        modes.sort_by_key(|measured| measured.mode);
        modes
    }

    pub(super) fn first_difference(&self) -> Option<String> {
        self.modes().into_iter().find_map(|Measured { mode, raw, .. }| {
            raw.iter().find_map(|(length, samples)| {
                let difference = samples.iter().find_map(|sample| sample.difference)?;
                Some(format!(
                    "at {length} tokens, a reply in mode \"{mode}\" differs from the cold run's: {difference}"
                ))
            })
        })
    }
}

fn first_tokens(samples: &[Sample]) -> Vec<f64> {
    samples.iter().map(|sample| sample.ttft_s).collect()
}

impl Summary {
    fn new(mode: Mode, length: usize, samples: &[Sample], cold_median: f64, setup: &Setup) -> Self {
        let (n, times) = (samples.len(), first_tokens(samples));
        let share = |test: fn(&Sample) -> bool| samples.iter().filter(|sample| test(sample)).count() as f64 / n as f64;
        let [ttft_min, ttft_p50, ttft_p95, ttft_max] = [0.0, 50.0, 95.0, 100.0].map(|rank| percentile(&times, rank));
        let (verified_frac, speedup) = (share(|sample| sample.verified), cold_median / ttft_p50);
        let agreed = samples.iter().all(|sample| sample.tier_observed == samples[0].tier_observed);

        let kv_bytes = setup.token_bytes.map(|bytes| bytes * length);
        let copy_seconds = kv_bytes.zip(setup.copy_rate).map(|(bytes, rate)| bytes as f64 / rate);
        let bound = copy_seconds.filter(|_| mode == Mode::Host).map(|seconds| 1.15 * seconds + 0.012);
        let least_speedup = (setup.on_cpu && mode == Mode::Disk && length == GOAL_LENGTH).then_some(25.0);
        // A time from another tier meets no goal.
        let if_verified = |goal: Goal| Goal { met: goal.met && verified_frac == 1.0, ..goal };
        Self {
            n,
            ttft_p50,
            ttft_p95,
            ttft_mean: times.iter().sum::<f64>() / n as f64,
            ttft_min,
            ttft_max,
            tier_observed: if agreed { samples[0].tier_observed } else { MIXED },
            verified_frac,
            identical_frac: share(|sample| sample.difference.is_none()),
            kv_bytes,
            speedup,
            ttft_goal: bound.map(|bound| if_verified(Goal::at_most(bound, ttft_p50))),
            speedup_goal: least_speedup.map(|target| if_verified(Goal::at_least(target, speedup))),
        }
    }
}

impl Slowdown {
    fn new(cold: &Timings, has_goal: bool) -> Self {
        let (ratio, ratio_percentile95) = cold.ratio(0, 1);
        let goal = has_goal.then(|| Goal::at_most(1.05, ratio));
        Self { ratio, ratio_percentile95, goal }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::method::Output;

    fn sample(ttft_s: f64, tier_observed: &'static str) -> Sample {
        let (expect, difference, output, verified) = ("host", None, Output::empty(), tier_observed == "host");
        Sample {
            ttft_s,
            e2e_s: 1.0,
            tier_observed,
            expect,
            d_gpu_hits: 0.0,
            d_ext_hits: 0.0,
            difference,
            output,
            verified,
        }
    }

    #[test]
    fn the_copy_bound_is_met_only_in_time_and_from_the_right_tier() {
        // 100 MB at 1 GB/s take 100 ms, so the bound is 127 ms.
        let setup = Setup { token_bytes: Some(100_000), copy_rate: Some(1e9), ..Setup::default() };
        let summary = |samples: &[Sample]| Summary::new(Mode::Host, 1000, samples, 2.52, &setup);

        let fast = summary(&[sample(0.125, "host"), sample(0.127, "host")]);
        let goal = fast.ttft_goal.unwrap();
        assert!(goal.met && (goal.target - 0.127).abs() < 1e-12 && (fast.speedup - 20.0).abs() < 1e-9);
        assert!(!summary(&[sample(0.128, "host")]).ttft_goal.unwrap().met);

        let half = summary(&[sample(0.1, "host"), sample(0.001, "device")]);
        assert_eq!((half.verified_frac, half.tier_observed, half.ttft_goal.unwrap().met), (0.5, MIXED, false));
    }
}
