//! Probabilities, and the answers that System One makes of them.

use serde_json::{Map, Value, json};

use crate::{Question, QuestionType};

/// The answers about one state.
#[derive(Debug, Clone, PartialEq)]
pub struct Decision {
    /// In the order of the questions.
    pub answers: Vec<Answer>,
    /// A chat model counts the state once. An encoder reads it with every question, and counts it so.
    pub input_tokens: usize,
}

/// The lists follow the question's candidates.
#[derive(Debug, Clone, PartialEq)]
pub struct Answer {
    /// Before any temperature.
    pub logits: Vec<f64>,
    pub probabilities: Vec<f64>,
    /// The likeliest candidate. An exact tie goes to the first by name.
    pub best: usize,
    /// How much of a chat model's probability went to any of the candidates.
    pub label_mass: Option<f64>,
}

/// The sum of `terms`, with the same bits in whatever order they come.
pub(crate) fn ordered_sum(terms: impl Iterator<Item = f64>) -> f64 {
    let mut terms = Vec::from_iter(terms);
    terms.sort_by(f64::total_cmp);
    terms.iter().sum()
}

pub(crate) fn log_sum_exp(logits: &[f64]) -> f64 {
    let top = logits.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    top + ordered_sum(logits.iter().map(|logit| (logit - top).exp())).ln()
}

pub(crate) fn softmax(logits: &[f64], temperature: f64) -> Vec<f64> {
    let top = logits.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    let weights = logits.iter().map(|logit| ((logit - top) / temperature).exp());
    let total = ordered_sum(weights.clone());
    weights.map(|weight| weight / total).collect()
}

impl Decision {
    /// The `answers` object of a response.
    pub fn to_json(&self, questions: &[Question]) -> Value {
        questions.iter().zip(&self.answers).map(|(question, answer)| (&question.id, answer.to_json(question))).collect()
    }
}

impl Answer {
    pub(crate) fn new(question: &Question, logits: Vec<f64>, temperature: f64, label_mass: Option<f64>) -> Self {
        let (probabilities, name) = (softmax(&logits, temperature), |index: usize| &question.candidates[index].name);
        let best = (0..logits.len())
            .max_by(|&a, &b| probabilities[a].total_cmp(&probabilities[b]).then_with(|| name(b).cmp(name(a))))
            .expect("a question has a candidate");
        Self { logits, probabilities, best, label_mass }
    }

    /// The expected level of a score, or the probability of yes.
    pub fn mean(&self) -> f64 {
        self.probabilities.iter().enumerate().map(|(level, probability)| level as f64 * probability).sum()
    }

    /// TypeSafe's: 0 for even probabilities and 1 for certainty. For a score, it falls with the distance of the other
    /// levels from the likeliest.
    pub fn confidence(&self, kind: QuestionType) -> f64 {
        let (count, best) = (self.probabilities.len() as f64, self.best as f64);
        let levels = self.probabilities.iter().enumerate().map(|(level, probability)| (level as f64, probability));
        let confidence = match kind {
            _ if self.probabilities.len() == 1 => 1.0,
            QuestionType::Choice | QuestionType::Noul => (count * self.probabilities[self.best] - 1.0) / (count - 1.0),
            QuestionType::Score => {
                let spread: f64 = levels.clone().map(|(level, probability)| probability * (level - best).abs()).sum();
                let even_spread: f64 = levels.map(|(level, _)| (level - (count - 1.0) / 2.0).abs() / count).sum();
                1.0 - spread / even_spread
            }
        };
        confidence.max(0.0)
    }

    pub fn to_json(&self, question: &Question) -> Value {
        let Question { kind, candidates, .. } = question;
        let by_name = |value: &dyn Fn(usize) -> Value| -> Map<_, _> {
            candidates.iter().enumerate().map(|(index, candidate)| (candidate.name.clone(), value(index))).collect()
        };
        let mut answer = json!({"type": kind.name()});
        answer[kind.name()] = match kind {
            QuestionType::Choice => candidates[self.best].name.as_str().into(),
            QuestionType::Noul | QuestionType::Score => self.mean().into(),
        };
        if *kind != QuestionType::Noul {
            answer["confidence"] = self.confidence(*kind).into();
            answer["probabilities"] = by_name(&|index| self.probabilities[index].into()).into();
        }
        if *kind == QuestionType::Score {
            answer["legend"] = by_name(&|index| candidates[index].description.clone().into()).into();
        }
        if let Some(mass) = self.label_mass {
            answer["label_mass"] = mass.into();
        }
        answer
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Questions;

    fn answer(question: &str, probabilities: &[f64]) -> Value {
        let question = &Questions::parse(&format!(r#"{{"q": {question}}}"#)).unwrap()[0];
        Answer::new(question, probabilities.iter().map(|p| p.ln()).collect(), 1.0, None).to_json(question)
    }

    #[track_caller]
    fn assert_near(actual: &Value, expected: f64) {
        assert!((actual.as_f64().unwrap() - expected).abs() < 2e-5, "{actual}, not {expected}");
    }

    #[test]
    fn confidences_are_those_of_typesafes_adapter() {
        let options = r#"{"type": "choice", "criteria": {"c": null, "b": null, "a": null}}"#;
        assert_near(&answer(options, &[0.66863, 0.10999, 0.22138])["confidence"], 0.50295);
        assert_eq!(answer(options, &[0.4, 0.4, 0.2])["choice"], "b");

        let score = answer(r#"{"type": "score", "criteria": ["low", ["mid"], "high"]}"#, &[0.28613, 0.48872, 0.22516]);
        assert_near(&score["confidence"], 0.23307);
        assert_near(&score["score"], 0.93903);
        assert_eq!(score["legend"], json!({"0": "low", "1": ["mid"], "2": "high"}));
        assert_eq!(answer(r#"{"type": "score", "criteria": ["only"]}"#, &[1.0])["confidence"], 1.0);
        assert_near(&answer(r#"{"type": "noul", "instructions": "?"}"#, &[0.25, 0.75])["noul"], 0.75);
    }
}
