//! What steps cost, learnt from those that have run, and so how many drafted tokens are worth verifying.

use std::time::Duration;

use rekindle_executor::DraftVocabulary;

/// How far each step moves the estimates.
const RATE: f32 = 0.15;
/// The first steps may also load kernels and plan products, so each of them only sets the scale anew.
const COLD_STEPS: usize = 6;
/// A less likely token is never verified: the estimates are too rough to promise a gain from it.
const LEAST_SURVIVAL: f32 = 0.12;

/// A draft, as far as its length is decided by it.
#[derive(Clone)]
pub(crate) struct Prospect {
    /// Falling. For each token, the chance that it is right and all before it too.
    pub survivals: Vec<f32>,
    /// It is verified whether or not that pays.
    pub forced: bool,
}

impl Prospect {
    /// That of the draft's first `count` tokens.
    pub fn first(&self, count: usize) -> Self {
        Self { survivals: self.survivals.iter().copied().take(count).collect(), forced: self.forced }
    }

    /// The tokens that verifying all of the draft is expected to gain.
    pub fn gain(&self) -> f32 {
        self.survivals.iter().sum()
    }
}

/// A step reads weights and computes its rows, and the two overlap, so it takes the hypotenuse of their times.
pub(crate) struct Costs {
    /// Seconds to read the weights of one row.
    weights: f32,
    /// For 1, 2 and more rows, how many times those weights a step reads. Further rows choose further experts.
    weights_read: Vec<f32>,
    /// Seconds to compute a row.
    row: f32,
    steps_seen: usize,
    /// Seconds for a pass of the drafter, by [`DraftVocabulary`].
    drafter: [f32; 2],
}

impl Costs {
    /// `weights_read` gives the weights that a step of so many rows is expected to read. It is taken to stop rising at
    /// `most_rows`.
    pub fn new(free_rows: usize, most_rows: usize, weights_read: impl Fn(usize) -> f64) -> Self {
        let weights_read = (1..=most_rows).map(|rows| (weights_read(rows) / weights_read(1)) as f32).collect();
        Self { weights: 1.0, weights_read, row: 1.0 / free_rows as f32, steps_seen: 0, drafter: [0.0; 2] }
    }

    pub fn step(&self, rows: usize) -> f32 {
        self.time_for_weights(rows).hypot(rows as f32 * self.row)
    }

    fn time_for_weights(&self, rows: usize) -> f32 {
        self.weights * self.weights_read[rows.clamp(1, self.weights_read.len()) - 1]
    }

    pub fn drafter_pass(&self, vocabulary: DraftVocabulary) -> f32 {
        self.drafter[vocabulary as usize]
    }

    /// Each term takes the blame for the error in proportion to its part in the estimate.
    pub fn record_step(&mut self, rows: usize, time: Duration) {
        let error = time.as_secs_f32().max(1e-7) / self.step(rows);
        let weights_part = (self.time_for_weights(rows) / self.step(rows)).powi(2);
        let [weights, row] = match self.steps_seen >= COLD_STEPS {
            true => [weights_part, 1.0 - weights_part].map(|part| error.clamp(0.5, 2.0).powf(RATE * part)),
            false => [error; 2],
        };
        self.steps_seen += 1;
        (self.weights, self.row) = (self.weights * weights, self.row * row);
    }

    pub fn record_drafter_pass(&mut self, vocabulary: DraftVocabulary, time: Duration) {
        let estimate = &mut self.drafter[vocabulary as usize];
        // A first pass may also compile and record kernels, so the estimate rises slowly and falls fast.
        let time = time.as_secs_f32().min(estimate.max(self.weights / 8.0) * 2.0);
        *estimate += RATE * (time - *estimate);
    }

    /// For each decoding sequence, how many tokens to verify. Together they are at most `spare`.
    pub fn grant(&self, prospects: Vec<Prospect>, mut spare: usize) -> Vec<usize> {
        let split = |Prospect { survivals, forced }| {
            let count = if forced { survivals.len().min(spare) } else { 0 };
            spare -= count;
            (count, if forced { Vec::new() } else { survivals })
        };
        let (forced, optional): (Vec<_>, Vec<_>) = prospects.into_iter().map(split).unzip();
        forced.into_iter().zip(self.share_out(&optional, spare)).map(|(forced, earned)| forced + earned).collect()
    }

    /// For each of the decoding sequences' `drafts`, given as falling survivals, how many tokens to verify.
    ///
    /// It takes tokens by falling survival, and stops at the first that lowers the expected tokens a second. So whether
    /// a token is verified never depends on the tokens after it, which would bias the ratio test.
    fn share_out(&self, drafts: &[Vec<f32>], spare: usize) -> Vec<usize> {
        let mut offers: Vec<_> = drafts
            .iter()
            .enumerate()
            .flat_map(|(owner, draft)| draft.iter().map(move |&survival| (survival, owner)))
            .collect();
        offers.sort_by(|a, b| b.0.total_cmp(&a.0));
        let (mut granted, mut expected) = (vec![0; drafts.len()], drafts.len() as f32);
        for ((survival, owner), rows) in offers.into_iter().take(spare).zip(drafts.len()..) {
            if survival < LEAST_SURVIVAL || (expected + survival) / self.step(rows + 1) < expected / self.step(rows) {
                break;
            }
            (granted[owner], expected) = (granted[owner] + 1, expected + survival);
        }
        granted
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// After steps on a device that reads its weights in 80 ms and computes a row in `row_ms`.
    fn learnt(row_ms: f32) -> Costs {
        let mut costs = Costs::new(20, 64, |_| 1.0);
        for rows in [1, 512, 8, 1].into_iter().cycle().take(400) {
            costs.record_step(rows, Duration::from_secs_f32(80f32.hypot(rows as f32 * row_ms) / 1e3));
        }
        costs
    }

    #[test]
    fn rows_that_read_further_experts_must_be_likelier() {
        // Half of one row's weights are 4 of 32 experts, and computing is almost free.
        let read = |rows: usize| 4.0 + 32.0 * (1.0 - 0.875f64.powi(rows as i32));
        let (dense, mut experts) = (Costs::new(100, 64, |_| 1.0), Costs::new(100, 64, read));
        let verified = |costs: &Costs, chance: f32| {
            costs.share_out(&[Vec::from_iter((1..=30).map(|count| chance.powi(count)))], 1000)[0]
        };
        assert_eq!([verified(&dense, 0.4), verified(&experts, 0.4), verified(&experts, 0.99)], [2, 0, 30]);

        let time = |rows| 0.01 * read(rows) / read(1);
        for rows in [1, 8, 2, 1].into_iter().cycle().take(400) {
            experts.record_step(rows, Duration::from_secs_f64(time(rows)));
        }
        assert!([1, 4, 16].iter().all(|&rows| (f64::from(experts.step(rows)) / time(rows) - 1.0).abs() < 0.02));
    }

    #[test]
    fn drafts_shrink_with_their_odds_with_the_load_and_with_the_price_of_a_row() {
        let draft = |chance: f32| Vec::from_iter((1..=30).map(|count| chance.powi(count)));
        let first = |costs: &Costs, chance, streams| costs.share_out(&vec![draft(chance); streams], 1000)[0];
        let (dear, cheap) = (learnt(16.0), learnt(0.5));
        assert!((dear.step(1) - 0.0816).abs() < 0.002 && (dear.step(100) - 1.6).abs() < 0.04);
        for (chance, streams) in [(0.99, 1), (0.9, 1), (0.6, 1), (0.6, 8)] {
            let rate =
                |count: usize| (1.0 + draft(chance)[..count].iter().sum::<f32>()) / dear.step(streams * (count + 1));
            assert_eq!(Some(first(&dear, chance, streams)), (0..=30).max_by(|&a, &b| rate(a).total_cmp(&rate(b))));
        }
        assert!(first(&dear, 0.6, 1) > 1 && first(&dear, 0.6, 8) == 0);
        assert_eq!([first(&cheap, 0.99, 1), first(&cheap, 0.6, 8)], [30, 4]);
        assert_eq!(cheap.share_out(&[draft(0.5), draft(0.99)], 10), [0, 10]);
    }
}
