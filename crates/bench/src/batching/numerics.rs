//! How far some answers are from others.

use std::collections::BTreeMap;

use rekindle_decide::{Answer, QuestionType};
use serde::Serialize;

#[derive(Debug, Clone, Copy, Default, Serialize)]
pub struct OfType {
    pub rows: usize,
    pub flips: usize,
    pub max_logit_error: f64,
    pub max_probability_error: f64,
}

#[derive(Debug, Default, Serialize)]
pub struct Numerics {
    pub rows: usize,
    /// Those that differ in any bit.
    pub changed_rows: usize,
    /// Those with another likeliest candidate.
    pub hard_flips: usize,
    pub full_rank_changes: usize,
    pub max_logit_error: f64,
    pub max_probability_error: f64,
    pub by_type: BTreeMap<&'static str, OfType>,
}

pub fn largest_difference(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| (a - b).abs()).fold(0.0, f64::max)
}

fn ranking(answer: &Answer) -> Vec<usize> {
    let mut candidates = Vec::from_iter(0..answer.logits.len());
    candidates.sort_by(|&a, &b| answer.logits[b].total_cmp(&answer.logits[a]));
    candidates
}

impl Numerics {
    pub fn describe(&self, other: &str) -> String {
        let Self { rows, changed_rows, max_logit_error, max_probability_error, by_type, .. } = self;
        let flips: Vec<_> = by_type.iter().map(|(name, of)| format!("{name} {} of {}", of.flips, of.rows)).collect();
        format!(
            "Against {other}: {changed_rows} of {rows} answers differ, logits by at most {max_logit_error:.1e} and \
             probabilities by {max_probability_error:.1e}. Flips: {}.",
            flips.join(", ")
        )
    }

    pub fn compare(&mut self, kind: QuestionType, answers: &[Answer], expected: &[Answer]) {
        assert_eq!(answers.len(), expected.len(), "both answer the same questions");
        let of_type = self.by_type.entry(kind.name()).or_default();
        for (answer, expected) in answers.iter().zip(expected) {
            let flip = usize::from(answer.best != expected.best);
            (self.rows, of_type.rows) = (self.rows + 1, of_type.rows + 1);
            (self.hard_flips, of_type.flips) = (self.hard_flips + flip, of_type.flips + flip);
            self.changed_rows += usize::from(answer != expected);
            self.full_rank_changes += usize::from(ranking(answer) != ranking(expected));
            let (logit, probability) = (&mut of_type.max_logit_error, &mut of_type.max_probability_error);
            *logit = logit.max(largest_difference(&answer.logits, &expected.logits));
            *probability = probability.max(largest_difference(&answer.probabilities, &expected.probabilities));
        }
        self.max_logit_error = self.max_logit_error.max(of_type.max_logit_error);
        self.max_probability_error = self.max_probability_error.max(of_type.max_probability_error);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_changed_bit_a_changed_rank_and_a_flip_are_told_apart() {
        let answer = |logits: [f64; 3], best| Answer {
            logits: logits.into(),
            probabilities: logits.map(|logit| logit / 8.0).into(),
            best,
            label_mass: None,
        };
        let expected = vec![answer([4.0, 2.0, 1.0], 0); 4];
        let answers =
            [([4.0, 2.0, 1.0], 0), ([4f64.next_up(), 2.0, 1.0], 0), ([4.0, 1.0, 2.0], 0), ([2.0, 4.0, 1.0], 1)];
        let mut numerics = Numerics::default();
        numerics.compare(QuestionType::Score, &answers.map(|(logits, best)| answer(logits, best)), &expected);
        assert_eq!((numerics.changed_rows, numerics.full_rank_changes, numerics.by_type["score"].flips), (3, 2, 1));
        assert_eq!((numerics.max_logit_error, numerics.max_probability_error), (2.0, 0.25));
    }
}
