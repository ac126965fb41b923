//! How deep to draft with a drafter whose every token takes a pass.

use super::cost::{Costs, Prospect};

/// What a decoding reply could have verified.
pub(crate) struct Choice {
    pub suffix: Prospect,
    /// What the drafter's longest draft promises, if the reply may ask for one.
    pub model: Option<Prospect>,
}

/// The passes to run, and for each reply whether they draft for it.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Passes {
    pub count: usize,
    pub asking: Vec<bool>,
}

impl Choice {
    /// The better of the two if the drafter runs so many `passes`, and whether that is the drafter's.
    fn within(&self, passes: usize) -> (Prospect, bool) {
        let model = self.model.as_ref().map(|model| model.first(passes));
        match model.filter(|model| model.forced || model.gain() > self.suffix.gain()) {
            Some(model) => (model, true),
            None => (self.suffix.clone(), false),
        }
    }
}

/// The passes, of `pass_seconds` each, that promise the most tokens a second. A step has `spare` rows for drafts.
pub(crate) fn best_passes(costs: &Costs, pass_seconds: f32, choices: &[Choice], spare: usize) -> Passes {
    let rate = |count: usize| {
        let (prospects, prefer_model): (Vec<_>, Vec<_>) = choices.iter().map(|choice| choice.within(count)).unzip();
        let granted = costs.grant(prospects.clone(), spare);
        let gains = prospects.iter().zip(&granted).flat_map(|(prospect, &granted)| &prospect.survivals[..granted]);
        let (tokens, rows) = (choices.len() as f32 + gains.sum::<f32>(), choices.len() + granted.iter().sum::<usize>());
        let asking = prefer_model.iter().zip(granted).map(|(&prefers, granted)| prefers && granted > 0).collect();
        (tokens / (costs.step(rows) + count as f32 * pass_seconds), Passes { count, asking })
    };
    let depths =
        || choices.iter().filter_map(|choice| choice.model.as_ref()).map(|model| (model.survivals.len(), model.forced));
    let most = depths().map(|(depth, _)| depth).max().unwrap_or(0);
    let least = depths().filter(|&(_, forced)| forced).map(|(depth, _)| depth).max().unwrap_or(0);
    // Of equal rates the last is taken, which has the fewest passes.
    (least..=most).rev().map(rate).max_by(|a, b| a.0.total_cmp(&b.0)).expect("the range is not empty").1
}

#[cfg(test)]
mod tests {
    use super::*;

    fn prospect(chance: f32, depth: i32) -> Prospect {
        Prospect { survivals: (1..=depth).map(|count| chance.powi(count)).collect(), forced: false }
    }

    fn reply(chance: f32) -> Choice {
        Choice { suffix: prospect(0.0, 0), model: Some(prospect(chance, 7)) }
    }

    #[test]
    fn drafts_deepen_with_their_odds_and_shrink_with_the_price_of_a_pass_and_the_load() {
        // A step of a few rows takes one second.
        let (cheap_rows, dear_rows) = (Costs::new(1000, 64, |_| 1.0), Costs::new(6, 64, |_| 1.0));
        let count = |costs, pass, chance, replies| {
            best_passes(costs, pass, &Vec::from_iter((0..replies).map(|_| reply(chance))), 1000).count
        };
        // At 0.8, rounds of 2, 3 and 4 passes of a third give 1.46, 1.48 and 1.44 tokens a second.
        assert_eq!([0.3, 0.5, 0.8, 0.99].map(|chance| count(&cheap_rows, 1.0 / 3.0, chance, 1)), [0, 1, 3, 7]);
        assert_eq!([0.02, 0.9].map(|pass| count(&cheap_rows, pass, 0.8, 1)), [7, 0]);
        // Rounds of 3, 4 and 5 give 1.966, 1.975 and 1.927, and 16 replies leave no row to spare.
        assert_eq!([1, 16].map(|replies| count(&dear_rows, 0.1, 0.8, replies)), [4, 0]);
    }

    #[test]
    fn passes_draft_only_for_the_replies_that_gain_from_them() {
        let costs = Costs::new(1000, 64, |_| 1.0);
        let quoting = Choice { suffix: prospect(0.95, 20), ..reply(0.8) };
        let passes =
            best_passes(&costs, 0.01, &[reply(0.8), quoting, reply(0.05), Choice { model: None, ..reply(0.8) }], 1000);
        assert_eq!(passes.asking, [true, false, false, false]);

        let forced = Choice { model: Some(Prospect { forced: true, ..prospect(0.01, 5) }), ..reply(0.0) };
        assert_eq!(best_passes(&costs, 9.0, &[forced], 1000), Passes { count: 5, asking: vec![true] });
    }
}
