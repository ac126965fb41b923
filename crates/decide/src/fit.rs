//! Fits temperatures on labelled answers, and measures how well probabilities match outcomes.

use std::collections::BTreeSet;

use serde::Serialize;

use crate::answer::softmax;
use crate::calibration::TEMPERATURES;
use crate::{Answer, Calibration};

/// Equally wide, over the probability of the likeliest candidate (Guo et al., 2017).
const BINS: usize = 15;
const FOLDS: usize = 5;

/// An answer, and the candidate that was right.
#[derive(Debug, Clone)]
pub struct Example {
    /// Answers about one state have one row, and are never on both sides of a split.
    pub row: usize,
    pub question: usize,
    pub bucket: String,
    pub answer: Answer,
    pub label: usize,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
pub struct Quality {
    pub rows: usize,
    pub accuracy: f64,
    /// The expected calibration error: how far the likeliest candidate's probability is from how often it is right.
    pub calibration_error: f64,
    pub log_loss: f64,
}

impl Example {
    /// The same with the probabilities that `calibration` gives.
    pub fn under(&self, calibration: &Calibration) -> Self {
        let mut example = self.clone();
        example.answer.probabilities = softmax(&self.answer.logits, calibration.temperature(&self.bucket));
        example
    }
}

impl Quality {
    /// `None` without examples.
    pub fn of<'a>(examples: impl IntoIterator<Item = &'a Example>) -> Option<Self> {
        let (mut rows, mut right, mut loss, mut gaps) = (0, 0.0, 0.0, [0.0; BINS]);
        for Example { answer: Answer { probabilities, best, .. }, label, .. } in examples {
            let (top, is_right) = (probabilities[*best], f64::from(best == label));
            gaps[((top * BINS as f64) as usize).min(BINS - 1)] += top - is_right;
            (rows, right, loss) =
                (rows + 1, right + is_right, loss - probabilities[*label].max(f64::MIN_POSITIVE).ln());
        }
        let (count, gap) = (rows as f64, gaps.iter().map(|gap| gap.abs()).sum::<f64>());
        (rows > 0).then(|| Self {
            rows,
            accuracy: right / count,
            calibration_error: gap / count,
            log_loss: loss / count,
        })
    }
}

/// The temperatures with the least log loss, for the buckets that have examples.
pub fn fit<'a>(examples: impl Iterator<Item = &'a Example> + Clone) -> Calibration {
    let buckets: BTreeSet<&String> = examples.clone().map(|example| &example.bucket).collect();
    let fitted = |bucket: &String| {
        let examples: Vec<_> = examples.clone().filter(|example| example.bucket == *bucket).collect();
        (bucket.clone(), fit_temperature(&examples))
    };
    Calibration { temperatures: buckets.into_iter().map(fitted).collect(), ..Calibration::default() }
}

/// Each example under temperatures that were fitted without its fifth of the rows.
pub fn cross_validate(examples: &[Example]) -> Vec<Example> {
    let without = |fold| fit(examples.iter().filter(move |example| example.row % FOLDS != fold));
    let calibrations: Vec<_> = (0..FOLDS).map(without).collect();
    examples.iter().map(|example| example.under(&calibrations[example.row % FOLDS])).collect()
}

/// The loss is convex in the inverse temperature, so bisection on its slope finds the least.
fn fit_temperature(examples: &[&Example]) -> f64 {
    // As in Platt scaling, labels are not quite certain, or a few rows without a mistake would fit a temperature of 0.
    let doubt = 1.0 / (examples.len() + 2) as f64;
    let slope = |temperature: f64| -> f64 {
        let of_example = |Example { answer: Answer { logits, .. }, label, .. }: &Example| {
            let expected: f64 = softmax(logits, temperature).iter().zip(logits).map(|(p, logit)| p * logit).sum();
            expected - (1.0 - doubt) * logits[*label] - doubt * logits.iter().sum::<f64>() / logits.len() as f64
        };
        examples.iter().copied().map(of_example).sum()
    };
    let (mut cold, mut hot) = TEMPERATURES.into_inner();
    for _ in 0..40 {
        let middle = (cold * hot).sqrt();
        *(if slope(middle) > 0.0 { &mut cold } else { &mut hot }) = middle;
    }
    hot
}

#[cfg(test)]
mod tests {
    use super::*;

    fn example(row: usize, logits: Vec<f64>, label: usize) -> Example {
        let best = (0..logits.len()).max_by(|&a, &b| logits[a].total_cmp(&logits[b])).unwrap();
        let answer = Answer { probabilities: softmax(&logits, 1.0), logits, best, label_mass: None };
        Example { row, question: 0, bucket: "choice:3-5".into(), answer, label }
    }

    #[test]
    fn the_temperature_that_drew_the_labels_is_found_again() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut draw = |row| {
            let logits: Vec<f64> = (0..4).map(|_| 12.0 * rng.f64()).collect();
            let mut left = rng.f64();
            let label = softmax(&logits, 3.0).iter().position(|p| (left -= p, left < 0.0).1).unwrap_or(3);
            example(row, logits, label)
        };
        let examples: Vec<_> = (0..4000).map(&mut draw).collect();
        let temperature = fit(examples.iter()).temperature("choice:3-5");
        assert!((2.8..3.2).contains(&temperature), "{temperature}");

        let (before, after) = (Quality::of(&examples).unwrap(), Quality::of(&cross_validate(&examples)).unwrap());
        assert!(before.calibration_error > 0.15 && after.calibration_error < 0.03, "{before:?} {after:?}");
        assert_eq!(before.accuracy, after.accuracy);
    }

    #[test]
    fn a_row_has_no_say_in_its_own_temperature() {
        let mut examples: Vec<_> = (0..20).map(|row| example(row, vec![2.0, 0.0], usize::from(row % 4 == 3))).collect();
        let before = cross_validate(&examples);
        examples[0].label = 1;
        let after = cross_validate(&examples);
        assert!(before[0].answer == after[0].answer && before[1].answer != after[1].answer);
    }

    #[test]
    fn ten_right_answers_do_not_make_certainty() {
        let examples: Vec<_> = (0..10).map(|row| example(row, vec![1.0, 0.0], 0)).collect();
        let sure = examples[0].under(&fit(examples.iter())).answer.probabilities[0];
        assert!((0.9..0.97).contains(&sure), "{sure}");
    }

    #[test]
    fn quality_is_what_a_count_by_hand_gives() {
        let rows = [(0.9, 0), (0.9, 1), (0.62, 0), (0.38, 1)];
        let examples = rows.map(|(p, label): (f64, _)| example(0, vec![p.ln(), (1.0 - p).ln()], label));
        let quality = Quality::of(&examples).unwrap();
        assert_eq!((quality.rows, quality.accuracy), (4, 0.75));
        assert!((quality.calibration_error - (0.4 + 0.38) / 2.0).abs() < 1e-12);
        assert!((quality.log_loss + (0.9f64 * 0.1 * 0.62 * 0.62).ln() / 4.0).abs() < 1e-12);
    }
}
