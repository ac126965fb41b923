//! The oracle's own checks: its draws follow the distribution that the filters define.

use rekindle_kernels::reference::sample_row;
use rekindle_kernels::sampling::{NoiseKey, SampleBatch, SampleRow};

const PROBABILITIES: [f64; 6] = [0.1, 0.4, 0.05, 0.25, 0.17, 0.03];
const DRAWS: u32 = 20_000;

/// Checks draws under `keys` against `weights`, by a chi-square test at the 0.001 level.
#[track_caller]
fn assert_draws_follow(row: SampleRow, weights: [f64; 6], keys: impl Fn(u32) -> NoiseKey) {
    let logits = PROBABILITIES.map(|p| p.ln() as f32 + 3.0);
    let mut counts = [0.0; 6];
    for draw in 0..DRAWS {
        let row = SampleRow { noise: keys(draw), ..row.clone() };
        counts[sample_row(&logits, &row, &SampleBatch::default()).unwrap().token as usize] += 1.0;
    }
    let mut chi_square = 0.0;
    for (count, weight) in counts.into_iter().zip(weights) {
        let expected = f64::from(DRAWS) * weight / weights.iter().sum::<f64>();
        if weight == 0.0 {
            assert_eq!(count, 0.0, "a filtered token was drawn: {counts:?}");
        } else {
            chi_square += (count - expected).powi(2) / expected;
        }
    }
    assert!(chi_square < 20.5, "chi-square {chi_square} for {counts:?}");
}

fn at(temperature: f32) -> SampleRow {
    SampleRow { temperature, ..SampleRow::default() }
}

fn by_seed(draw: u32) -> NoiseKey {
    NoiseKey { seed: draw.into(), ..NoiseKey::default() }
}

#[test]
fn seeds_positions_and_choices_each_give_independent_draws() {
    assert_draws_follow(at(1.0), PROBABILITIES, by_seed);
    assert_draws_follow(at(1.0), PROBABILITIES, |position| NoiseKey { position, ..NoiseKey::default() });
    assert_draws_follow(at(1.0), PROBABILITIES, |choice| NoiseKey { choice, ..NoiseKey::default() });
}

#[test]
fn temperature_and_filters_shape_the_distribution() {
    assert_draws_follow(at(0.5), PROBABILITIES.map(|p| p * p), by_seed);
    assert_draws_follow(SampleRow { top_k: 2, ..at(1.0) }, [0.0, 0.4, 0.0, 0.25, 0.0, 0.0], by_seed);
    assert_draws_follow(SampleRow { top_p: 0.7, ..at(1.0) }, [0.0, 0.4, 0.0, 0.25, 0.17, 0.0], by_seed);
    assert_draws_follow(SampleRow { min_p: 0.2, ..at(1.0) }, [0.1, 0.4, 0.0, 0.25, 0.17, 0.0], by_seed);
    assert_draws_follow(SampleRow { top_k: 3, top_p: 0.7, ..at(1.0) }, [0.0, 0.4, 0.0, 0.25, 0.0, 0.0], by_seed);
}
