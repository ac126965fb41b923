//! Routing and experts, one row at a time.

use super::math::{Matrix, gated, softmax};
use crate::{Expert, ExpertLayer, Format, Gating};

pub struct Experts {
    /// The gate, up and down matrices of each.
    experts: Vec<[Matrix; 3]>,
    top_k: usize,
    gating: Gating,
    renormalize: bool,
    scales: Vec<f32>,
}

impl Experts {
    pub(super) fn new(
        format: Format,
        ExpertLayer { shape, experts, gating, renormalize, scales }: ExpertLayer,
    ) -> Self {
        let matrices = |&Expert { gate, up, down, biases }: &Expert| {
            let biases = biases.map_or([None; 3], |biases| [biases.gate, biases.up, biases.down].map(Some));
            [(gate, biases[0]), (up, biases[1]), (down, biases[2])]
                .map(|(weights, bias)| Matrix::new(format, &[weights], bias))
        };
        let scales = scales.map_or(vec![1.0; shape.count], <[f32]>::to_vec);
        Self { experts: experts.iter().map(matrices).collect(), top_k: shape.top_k, gating, renormalize, scales }
    }

    /// The chosen experts and their weights.
    pub(super) fn route(&self, logits: &[f32]) -> Vec<(usize, f32)> {
        let probabilities = softmax(&Vec::from_iter(logits.iter().map(|&logit| f64::from(logit))));
        let mut chosen = Vec::from_iter(0..logits.len());
        // The sort is stable, so ties go to the lower expert. Adding zero makes −0 tie with 0.
        chosen.sort_by(|&a, &b| (logits[b] + 0.0).total_cmp(&(logits[a] + 0.0)));
        chosen.truncate(self.top_k);
        let total = if self.renormalize { chosen.iter().map(|&expert| probabilities[expert]).sum() } else { 1.0 };
        chosen
            .into_iter()
            .map(|expert| (expert, (probabilities[expert] / total) as f32 * self.scales[expert]))
            .collect()
    }

    pub(super) fn output(&self, expert: usize, x: &[f32]) -> Vec<f32> {
        let [gate, up, down] = &self.experts[expert];
        down.times(&gated(&gate.times(x), &up.times(x), self.gating))
    }
}
