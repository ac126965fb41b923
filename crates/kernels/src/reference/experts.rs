//! Routing and experts, one row at a time.

use super::math::{Matrix, gated, sigmoid, softmax};
use crate::backend::SigmoidScoring;
use crate::{Expert, ExpertLayer, Format, Gating};

pub struct Experts {
    experts: Vec<Mlp>,
    top_k: usize,
    gating: Gating,
    sigmoid: Option<SigmoidScoring>,
    renormalize: bool,
    scales: Vec<f32>,
    pub(super) shared: Option<usize>,
}

struct Mlp {
    gate: Option<Matrix>,
    up: Matrix,
    down: Matrix,
}

impl Experts {
    pub(super) fn new(format: Format, layer: ExpertLayer) -> Self {
        layer.assert_consistent();
        let mlp = |&Expert { gate, up, down, biases }: &Expert| Mlp {
            gate: gate.map(|gate| Matrix::new(format, &[gate], biases.map(|biases| biases.gate))),
            up: Matrix::new(format, &[up], biases.map(|biases| biases.up)),
            down: Matrix::new(format, &[down], biases.map(|biases| biases.down)),
        };
        Self {
            experts: layer.experts.iter().map(mlp).collect(),
            top_k: layer.shape.top_k,
            gating: layer.gating,
            sigmoid: layer.sigmoid_scoring(),
            renormalize: layer.renormalize,
            scales: layer.scales(),
            shared: layer.last_is_shared.then_some(layer.shape.count - 1),
        }
    }

    /// The chosen experts and their weights.
    pub(super) fn route(&self, logits: &[f32]) -> Vec<(usize, f32)> {
        let mut routes = match self.shared {
            None => self.choose(logits, self.top_k),
            Some(shared) => self.choose(&logits[..shared], self.top_k - 1),
        };
        routes.extend(self.shared.map(|shared| (shared, sigmoid(logits[shared]))));
        routes.into_iter().map(|(expert, weight)| (expert, weight * self.scales[expert])).collect()
    }

    fn choose(&self, logits: &[f32], count: usize) -> Vec<(usize, f32)> {
        let (scores, keys, epsilon) = match &self.sigmoid {
            None => (softmax(&Vec::from_iter(logits.iter().map(|&logit| f64::from(logit)))), logits.to_vec(), 0.0),
            Some(_) if logits.iter().any(|logit| logit.is_nan()) => {
                (vec![f64::NAN; logits.len()], logits.to_vec(), 0.0)
            }
            Some(SigmoidScoring { choice_bias, epsilon }) => {
                let scores = logits.iter().map(|&logit| sigmoid(logit));
                let keys = scores.clone().zip(choice_bias).map(|(score, bias)| score + bias).collect();
                (scores.map(f64::from).collect(), keys, f64::from(*epsilon))
            }
        };
        let mut chosen = Vec::from_iter(0..logits.len());
        // The sort is stable, so ties go to the lower expert. Adding zero makes −0 tie with 0.
        chosen.sort_by(|&a, &b| (keys[b] + 0.0).total_cmp(&(keys[a] + 0.0)));
        chosen.truncate(count);
        let sum: f64 = chosen.iter().map(|&expert| scores[expert]).sum();
        let total = if self.renormalize { sum + epsilon } else { 1.0 };
        chosen.into_iter().map(|expert| (expert, (scores[expert] / total) as f32)).collect()
    }

    pub(super) fn output(&self, expert: usize, x: &[f32]) -> Vec<f32> {
        let Mlp { gate, up, down } = &self.experts[expert];
        let ups = up.times(x);
        let gates = gate.as_ref().map_or(ups.clone(), |gate| gate.times(x));
        down.times(&gated(&gates, &ups, self.gating))
    }
}
