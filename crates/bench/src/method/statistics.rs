//! Percentiles, and intervals by a bootstrap over whole blocks.

use serde::Serialize;

use super::blocks::{Order, Timings};

/// Interpolates linearly between the two nearest ranks, as NumPy does by default. `values` is not empty.
pub fn percentile(values: &[f64], percent: f64) -> f64 {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    let rank = percent / 100.0 * (sorted.len() - 1) as f64;
    let (below, above) = (sorted[rank.floor() as usize], sorted[rank.ceil() as usize]);
    below + (above - below) * rank.fract()
}

#[derive(Debug, Clone, Copy, Serialize)]
pub struct Bootstrap {
    pub replicates: usize,
    pub seed: u64,
}

/// The one that all reports use, so that the same timings always give the same interval.
pub const BOOTSTRAP: Bootstrap = Bootstrap { replicates: 2000, seed: 1 };

impl Bootstrap {
    /// The 95% percentile interval of `statistic`, drawing whole blocks with replacement within each order.
    pub fn over_blocks(&self, timings: &Timings, statistic: impl Fn(&Timings) -> f64) -> Option<[f64; 2]> {
        let strata = [Order::AB, Order::BA].map(|order| timings.in_order(order));
        self.interval(&strata, |drawn| statistic(&Timings { blocks: drawn.into_iter().cloned().collect() }))
    }

    /// The 95% percentile interval of `statistic`, drawing from each stratum as many units as it has. There is none if
    /// a stratum has fewer than two units, since it would then claim a certainty that nothing measured.
    pub fn interval<T: Clone>(&self, strata: &[Vec<T>], statistic: impl Fn(Vec<T>) -> f64) -> Option<[f64; 2]> {
        if strata.iter().any(|units| units.len() < 2) {
            return None;
        }
        let mut random = fastrand::Rng::with_seed(self.seed);
        let mut replicate = || {
            let mut drawn = Vec::new();
            for units in strata {
                drawn.extend((0..units.len()).map(|_| units[random.usize(..units.len())].clone()));
            }
            statistic(drawn)
        };
        let values: Vec<f64> = (0..self.replicates).map(|_| replicate()).collect();
        Some([2.5, 97.5].map(|percent| percentile(&values, percent)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::method::blocks::Block;

    /// Alternating blocks with one run of each side.
    fn timings(pairs: &[(f64, f64)]) -> Timings {
        let orders = [Order::AB, Order::BA].into_iter().cycle();
        let block = |(&(a, b), order)| Block { order, seconds: vec![vec![a], vec![b]] };
        Timings { blocks: pairs.iter().zip(orders).map(block).collect() }
    }

    fn ratio(timings: &Timings) -> f64 {
        timings.percentile(0, 50.0) / timings.percentile(1, 50.0)
    }

    #[test]
    fn percentiles_interpolate_between_ranks() {
        let values = [40.0, 15.0, 50.0, 35.0, 20.0];
        for (percent, expected) in [(0.0, 15.0), (40.0, 29.0), (50.0, 35.0), (95.0, 48.0), (100.0, 50.0)] {
            assert!((percentile(&values, percent) - expected).abs() < 1e-12, "p{percent}");
        }
        assert_eq!(percentile(&[4.0, 1.0, 2.0, 3.0], 50.0), 2.5);
        assert_eq!(percentile(&[7.0], 95.0), 7.0);
    }

    #[test]
    fn the_interval_is_that_of_all_possible_draws() {
        let pairs = [(10.0, 5.1), (13.0, 6.0), (11.5, 4.2), (12.2, 7.3), (9.1, 5.6), (15.0, 6.6)];
        let median = |mut values: Vec<f64>| {
            values.sort_by(f64::total_cmp);
            (values[2] + values[3]) / 2.0
        };
        // Each of six draws picks one of the three blocks of its order.
        let mut all: Vec<f64> = (0..3_usize.pow(6))
            .map(|code| {
                let (a, b) = (0..6).map(|draw| pairs[code / 3_usize.pow(draw) % 3 * 2 + draw as usize % 2]).unzip();
                median(a) / median(b)
            })
            .collect();
        all.sort_by(f64::total_cmp);
        let at = |share: f64| all[(share * all.len() as f64) as usize];

        let [low, high] = BOOTSTRAP.over_blocks(&timings(&pairs), ratio).unwrap();
        assert!((at(0.015)..=at(0.035)).contains(&low), "{low}");
        assert!((at(0.965)..=at(0.985)).contains(&high), "{high}");
        assert_eq!(BOOTSTRAP.over_blocks(&timings(&pairs), ratio), Some([low, high]));
    }

    #[test]
    fn drift_that_both_sides_share_does_not_widen_the_interval() {
        let drifting = timings(&[(2.0, 1.0), (8.0, 4.0), (32.0, 16.0), (4.0, 2.0), (16.0, 8.0), (1.0, 0.5)]);
        assert_eq!(BOOTSTRAP.over_blocks(&drifting, ratio), Some([2.0, 2.0]));
    }

    #[test]
    fn every_draw_keeps_the_balance_of_orders() {
        let by_order = timings(&[(1.0, 1.0), (5.0, 1.0), (1.0, 1.0), (5.0, 1.0)]);
        assert_eq!(BOOTSTRAP.over_blocks(&by_order, ratio), Some([3.0, 3.0]));
    }

    #[test]
    fn one_block_of_each_order_gives_no_interval() {
        assert_eq!(BOOTSTRAP.over_blocks(&timings(&[(2.0, 1.0), (3.0, 1.0)]), ratio), None);
    }
}
