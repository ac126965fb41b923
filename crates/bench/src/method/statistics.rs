//! Percentiles, and 95% intervals that keep their coverage with the few samples that a benchmark can afford.
//!
//! The intervals are Student's. A percentile bootstrap needs no distribution, but from four blocks it covers the truth
//! only about two times in three.

use std::fmt;

use serde::Serialize;

/// With fewer samples an interval is too wide to say anything, so there is none.
const MIN_SAMPLES: usize = 4;

/// Interpolates linearly between the two nearest ranks, as NumPy does by default. `values` is not empty.
pub fn percentile(values: &[f64], percent: f64) -> f64 {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    let rank = percent / 100.0 * (sorted.len() - 1) as f64;
    let (below, above) = (sorted[rank.floor() as usize], sorted[rank.ceil() as usize]);
    below + (above - below) * rank.fract()
}

pub fn median(values: &[f64]) -> f64 {
    percentile(values, 50.0)
}

pub fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}

/// The squared standard error of the mean.
fn variance_of_mean(values: &[f64]) -> f64 {
    let (center, count) = (mean(values), values.len() as f64);
    values.iter().map(|value| (value - center).powi(2)).sum::<f64>() / (count - 1.0) / count
}

/// The 97.5% quantile of Student's t for the mean of so many samples, by its Cornish-Fisher expansion around the normal
/// quantile. From four samples on it is right to 0.2%.
fn t_quantile(samples: usize) -> Option<f64> {
    const TERMS: [f64; 5] = [1.959_964, 2.372_271, 2.822_499, 2.555_850, 1.589_534];
    (samples >= MIN_SAMPLES).then(|| TERMS.iter().rev().fold(0.0, |sum, term| sum / (samples - 1) as f64 + term))
}

/// The 95% interval of the mean of independent `values`.
pub fn mean_interval(values: &[f64]) -> Option<[f64; 2]> {
    let margin = t_quantile(values.len())? * variance_of_mean(values).sqrt();
    margin.is_finite().then(|| [mean(values) - margin, mean(values) + margin])
}

/// The 95% interval of a share of successes, from the `shares` in independent groups of `group_size` trials each.
///
/// It is Wilson's interval, for as many independent trials as would give the variance that the groups show. Unlike
/// that of a mean, it keeps a width when every trial has the same outcome.
pub fn share_interval(shares: &[f64], group_size: usize) -> Option<[f64; 2]> {
    let (t, share) = (t_quantile(shares.len())?, mean(shares));
    let trials = (share * (1.0 - share) / variance_of_mean(shares)).min((shares.len() * group_size) as f64);
    let prior = t * t / trials;
    let margin = (prior * share * (1.0 - share) + prior * prior / 4.0).sqrt();
    Some([-margin, margin].map(|offset| ((share + prior / 2.0 + offset) / (1.0 + prior)).clamp(0.0, 1.0)))
}

/// A ratio from independent pairs of measurements, and its 95% interval.
#[derive(Debug, Clone, Copy, Serialize)]
pub struct Ratio {
    pub ratio: f64,
    #[serde(rename = "ratio_percentile95")]
    pub interval: Option<[f64; 2]>,
}

impl Ratio {
    /// The geometric mean of the pairs' own ratios. Whatever slows both sides of a pair alike cancels out.
    pub fn of_times(top: &[f64], bottom: &[f64]) -> Self {
        let logarithms = Vec::from_iter(top.iter().zip(bottom).map(|(top, bottom)| (top / bottom).ln()));
        Self { ratio: mean(&logarithms).exp(), interval: mean_interval(&logarithms).map(|ends| ends.map(f64::exp)) }
    }

    /// The ratio of two shares of successes, from their values in the same groups of `group_size` trials each.
    ///
    /// The interval is the delta method's, with the variance of one success gained and one lost added, as Agresti and
    /// Min do for a difference. Without those it covers as little as 88% where the two sides seldom differ.
    pub fn of_shares(top: &[f64], bottom: &[f64], group_size: usize) -> Self {
        let (scale, ratio) = (mean(bottom), mean(top) / mean(bottom));
        let residuals = Vec::from_iter(top.iter().zip(bottom).map(|(top, bottom)| (top - ratio * bottom) / scale));
        let successes = scale * (bottom.len() * group_size) as f64;
        let error = (variance_of_mean(&residuals) + 2.0 / successes.powi(2)).sqrt();
        let margin = t_quantile(residuals.len()).map(|t| t * error).filter(|margin| margin.is_finite());
        Self { ratio, interval: margin.map(|margin| [(ratio - margin).max(0.0), ratio + margin]) }
    }
}

impl fmt::Display for Ratio {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:.2}×{}", self.ratio, bracketed(self.interval))
    }
}

/// An interval as it follows its figure in a report.
pub fn bracketed(interval: Option<[f64; 2]>) -> String {
    interval.map(|[low, high]| format!(" ({low:.2}–{high:.2})")).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::*;

    #[test]
    fn percentiles_interpolate_between_ranks() {
        let values = [40.0, 15.0, 50.0, 35.0, 20.0];
        for (percent, expected) in [(0.0, 15.0), (40.0, 29.0), (50.0, 35.0), (95.0, 48.0), (100.0, 50.0)] {
            assert!((percentile(&values, percent) - expected).abs() < 1e-12, "p{percent}");
        }
        assert_eq!(median(&[4.0, 1.0, 2.0, 3.0]), 2.5);
        assert_eq!(percentile(&[7.0], 95.0), 7.0);
    }

    #[test]
    fn quantiles_are_those_of_the_t_table() {
        for (degrees, expected) in [(3, 3.182), (5, 2.571), (9, 2.262), (30, 2.042), (120, 1.980)] {
            assert!((t_quantile(degrees + 1).unwrap() / expected - 1.0).abs() < 0.002, "{degrees}");
        }
        assert_eq!(t_quantile(3), None);
    }

    #[test]
    fn drift_that_both_sides_share_does_not_widen_the_interval() {
        let ratio = Ratio::of_times(&[2.0, 8.0, 32.0, 4.0], &[1.0, 4.0, 16.0, 2.0]);
        assert_eq!(ratio.to_string(), "2.00× (2.00–2.00)");
    }

    /// The share of simulated runs with an interval in which that interval holds `truth`.
    fn coverage(truth: f64, mut run: impl FnMut(&mut Rng) -> Option<[f64; 2]>) -> f64 {
        let mut rng = Rng::with_seed(1);
        let intervals = (0..10_000).filter_map(|_| run(&mut rng));
        mean(&Vec::from_iter(intervals.map(|[low, high]| f64::from((low..=high).contains(&truth)))))
    }

    fn gaussian(rng: &mut Rng) -> f64 {
        (-2.0 * (1.0 - rng.f64()).ln()).sqrt() * (std::f64::consts::TAU * rng.f64()).cos()
    }

    /// One side takes 1.5 times as long as the other, on a machine whose speed drifts from block to block. The side
    /// that goes first in a block is slowed by `order_effect`.
    fn timing_coverage(blocks: usize, order_effect: f64, noise: fn(&mut Rng) -> f64) -> f64 {
        coverage(1.5, |rng| {
            let block = |index: usize| {
                let drift = (0.3 * gaussian(rng)).exp();
                let mut time = |side: usize| drift * noise(rng) * if index % 2 == side { order_effect } else { 1.0 };
                (1.5 * time(0), time(1))
            };
            let (top, bottom): (Vec<_>, Vec<_>) = (0..blocks).map(block).unzip();
            Ratio::of_times(&top, &bottom).interval
        })
    }

    #[test]
    fn intervals_of_times_cover_95_percent() {
        let jitter = |rng: &mut Rng| 1.0 + 0.05 * gaussian(rng);
        let stalls = |rng: &mut Rng| 1.0 + 0.02 * gaussian(rng) + if rng.f64() < 0.1 { rng.f64() } else { 0.0 };
        for blocks in [4, 6, 10, 40] {
            let covered = timing_coverage(blocks, 1.0, jitter);
            assert!((0.94..0.96).contains(&covered), "{blocks} blocks: {covered}");
            for covered in [timing_coverage(blocks, 1.05, jitter), timing_coverage(blocks, 1.0, stalls)] {
                assert!(covered > 0.94, "{blocks} blocks: {covered}");
            }
        }
    }

    /// Batching's differences of times are about normal. A chunk's loss, in perplexity, has a longer upper tail.
    #[test]
    fn intervals_of_means_cover_95_percent() {
        for samples in [4, 8, 40] {
            let covered = |truth, value: fn(&mut Rng) -> f64| {
                coverage(truth, |rng| mean_interval(&Vec::from_iter((0..samples).map(|_| value(rng)))))
            };
            let difference = covered(-3.0, |rng| gaussian(rng) - 3.0);
            let loss = covered(2.5 * 0.02_f64.exp(), |rng| 2.5 * (0.2 * gaussian(rng)).exp());
            assert!((0.94..0.96).contains(&difference) && loss > 0.94, "{samples} samples: {difference} and {loss}");
        }
    }

    /// Each document's share of right answers from two methods. Documents differ in difficulty around `quality`, and
    /// the second method keeps the share `kept` of the first one's right answers.
    fn scores(rng: &mut Rng, [documents, questions]: [usize; 2], quality: f64, kept: f64) -> (Vec<f64>, Vec<f64>) {
        let document = |_| {
            let chance = quality + (2.0 * rng.f64() - 1.0) * quality.min(1.0 - quality) / 2.0;
            let right = (0..questions).filter(|_| rng.f64() < chance).count();
            let still_right = (0..right).filter(|_| rng.f64() < kept).count();
            (right as f64 / questions as f64, still_right as f64 / questions as f64)
        };
        (0..documents).map(document).unzip()
    }

    #[test]
    fn intervals_of_shares_and_of_their_ratios_cover_95_percent() {
        for sizes @ [_, questions] in [[4, 5], [10, 5], [20, 15], [60, 2]] {
            for quality in [0.5, 0.95] {
                let share = coverage(quality, |rng| share_interval(&scores(rng, sizes, quality, 1.0).0, questions));
                assert!(share > 0.94, "{sizes:?} at {quality}: {share}");
                for kept in [0.3, 0.8, 0.97] {
                    let ratio = coverage(kept, |rng| {
                        let (whole, lossy) = scores(rng, sizes, quality, kept);
                        Ratio::of_shares(&lossy, &whole, questions).interval
                    });
                    assert!(ratio > 0.94, "{sizes:?} at {quality}, keeping {kept}: {ratio}");
                }
            }
        }
    }

    #[test]
    fn intervals_of_many_answers_are_not_needlessly_wide() {
        let ratio = coverage(0.8, |rng| {
            let (whole, lossy) = scores(rng, [20, 15], 0.95, 0.8);
            Ratio::of_shares(&lossy, &whole, 15).interval
        });
        assert!(ratio < 0.97, "{ratio}");
    }
}
