//! One reply's penalties and logit bias, as the short list of tokens that they touch.

use std::collections::HashMap;

use rekindle_kernels::sampling::Adjustment;

use crate::Sampling;

pub(crate) struct Penalties {
    repetition: f32,
    frequency: f32,
    presence: f32,
    adjustments: Vec<Adjustment>,
    entries: HashMap<u32, Entry>,
}

struct Entry {
    index: usize,
    generated: bool,
}

impl Penalties {
    pub fn new(sampling: &Sampling, prompt: &[u32]) -> Self {
        let mut penalties = Self {
            repetition: sampling.repetition_penalty,
            frequency: sampling.frequency_penalty,
            presence: sampling.presence_penalty,
            adjustments: Vec::new(),
            entries: HashMap::new(),
        };
        for (&token, &bias) in &sampling.logit_bias {
            penalties.entry(token).0.bias = bias;
        }
        if sampling.repetition_penalty != 1.0 {
            prompt.iter().for_each(|&token| penalties.entry(token).0.penalty = sampling.repetition_penalty);
        }
        penalties
    }

    pub fn adjustments(&self) -> &[Adjustment] {
        &self.adjustments
    }

    pub fn record(&mut self, generated: u32) {
        let Self { repetition, frequency, presence, .. } = *self;
        if (repetition, frequency, presence) == (1.0, 0.0, 0.0) {
            return;
        }
        let (adjustment, seen) = self.entry(generated);
        adjustment.penalty = repetition;
        adjustment.bias -= if *seen { frequency } else { frequency + presence };
        *seen = true;
    }

    /// The token's adjustment, and whether the reply holds the token.
    fn entry(&mut self, token: u32) -> (&mut Adjustment, &mut bool) {
        let entry = self.entries.entry(token).or_insert_with(|| {
            self.adjustments.push(Adjustment { token, penalty: 1.0, bias: 0.0 });
            Entry { index: self.adjustments.len() - 1, generated: false }
        });
        (&mut self.adjustments[entry.index], &mut entry.generated)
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
        let mut penalties = Penalties::new(&sampling, &[1, 2, 1]);
        [2, 3, 3].into_iter().for_each(|token| penalties.record(token));
        let mut logits = [8.0, 8.0, -8.0, 8.0, 8.0];
        for adjustment in penalties.adjustments() {
            logits[adjustment.token as usize] = adjustment.apply(logits[adjustment.token as usize]);
        }
        assert_eq!(logits, [8.0, 4.0, -16.0 - 1.25, 4.0 + 10.0 - 1.5, 3.0]);
    }
}
