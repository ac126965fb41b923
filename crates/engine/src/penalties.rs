//! One reply's penalties and logit bias, as the short list of tokens that they touch.

use std::collections::HashMap;

use rekindle_kernels::sampling::{Adjustment, Penalty};

use crate::Sampling;

pub(crate) struct Penalties {
    pub penalty: Penalty,
    adjustments: Vec<Adjustment>,
    indices: HashMap<u32, usize>,
}

impl Penalties {
    pub fn new(sampling: &Sampling, prompt: impl IntoIterator<Item = u32>) -> Self {
        let &Sampling {
            repetition_penalty: repetition, frequency_penalty: frequency, presence_penalty: presence, ..
        } = sampling;
        let penalty = Penalty { repetition, frequency, presence };
        let mut penalties = Self { penalty, adjustments: Vec::new(), indices: HashMap::new() };
        for (&token, &bias) in &sampling.logit_bias {
            penalties.entry(token).bias = bias;
        }
        if repetition != 1.0 {
            prompt.into_iter().for_each(|token| penalties.entry(token).penalty = repetition);
        }
        penalties
    }

    /// Rules out `tokens`, whatever their bias. Unlike a mask, this needs no work from the host between steps.
    pub fn suppressing(mut self, tokens: &[u32]) -> Self {
        tokens.iter().for_each(|&token| self.entry(token).bias = f32::NEG_INFINITY);
        self
    }

    pub fn adjustments(&self) -> &[Adjustment] {
        &self.adjustments
    }

    pub fn record(&mut self, generated: u32) {
        if self.penalty != Penalty::NONE {
            self.penalty.record_generated(self.entry(generated));
        }
    }

    fn entry(&mut self, token: u32) -> &mut Adjustment {
        let index = *self.indices.entry(token).or_insert_with(|| {
            self.adjustments.push(Adjustment::neutral(token));
            self.adjustments.len() - 1
        });
        &mut self.adjustments[index]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn repetition_counts_the_prompt_and_the_other_penalties_only_the_reply() {
        let sampling = Sampling {
            repetition_penalty: 2.0,
            frequency_penalty: 0.25,
            presence_penalty: 1.0,
            logit_bias: [(3, 10.0), (4, -5.0)].into(),
            ..Sampling::default()
        };
        let mut penalties = Penalties::new(&sampling, [1, 2, 1]);
        [2, 3, 3].into_iter().for_each(|token| penalties.record(token));
        let mut logits = [8.0, 8.0, -8.0, 8.0, 8.0];
        for adjustment in penalties.adjustments() {
            logits[adjustment.token as usize] = adjustment.apply(logits[adjustment.token as usize]);
        }
        assert_eq!(logits, [8.0, 4.0, -16.0 - 1.25, 4.0 + 10.0 - 1.5, 3.0]);
    }
}
