//! Reads the probabilities of labels that may be several tokens long, and may begin alike.
//!
//! The labels' tokens form a tree. The model is asked only where it forks, and each fork shares out what reaches it.

use std::collections::BTreeMap;

use crate::listing::LabelLogits;

/// The least that is left for a label that others continue. Log-probabilities in f32 cannot resolve less.
const LEAST_REMAINDER: f64 = 1e-7;

#[derive(Debug, PartialEq)]
pub struct Fork {
    /// The tokens that its labels share.
    pub path: Vec<u32>,
    /// The tokens that follow in any of them.
    pub tokens: Vec<u32>,
    /// The labels that go on with each of `tokens`.
    branches: Vec<Vec<usize>>,
    /// The labels that end here. They get whatever does not go on.
    ending: Vec<usize>,
}

pub struct Tree {
    /// The first is the root. There is none if all labels are the same.
    pub forks: Vec<Fork>,
    /// For each label, how many are spelled as it is, and share its probability.
    twins: Vec<usize>,
}

impl Tree {
    pub fn new(labels: &[Vec<u32>]) -> Self {
        let (mut forks, mut groups) = (Vec::new(), vec![Vec::from_iter(0..labels.len())]);
        while let Some(group) = groups.pop() {
            let first = &labels[group[0]];
            let shared = |&label: &usize| first.iter().zip(&labels[label]).take_while(|(a, b)| a == b).count();
            let depth = group.iter().map(shared).min().unwrap_or_default();
            let (mut branches, mut ending) = (BTreeMap::<u32, Vec<usize>>::new(), Vec::new());
            for label in group {
                labels[label].get(depth).map_or(&mut ending, |&token| branches.entry(token).or_default()).push(label);
            }
            if !branches.is_empty() {
                groups.extend(branches.values().cloned());
                let (tokens, branches) = branches.into_iter().unzip();
                forks.push(Fork { path: first[..depth].to_vec(), tokens, branches, ending });
            }
        }
        Self {
            forks,
            twins: labels.iter().map(|label| labels.iter().filter(|other| *other == label).count()).collect(),
        }
    }

    /// The longest path to a fork.
    pub fn depth(&self) -> usize {
        self.forks.iter().map(|fork| fork.path.len()).max().unwrap_or_default()
    }

    /// Takes the log-probabilities of each fork's tokens, and gives those of the labels.
    pub fn read(&self, logprobs: &[Vec<f32>]) -> LabelLogits {
        let mut logits: Vec<f64> = self.twins.iter().map(|&twins| -(twins as f64).ln()).collect();
        let mut label_mass = None;
        for (Fork { branches, ending, .. }, logprobs) in self.forks.iter().zip(logprobs) {
            // A model may rule a token out with −∞, which no temperature or prior could be applied to.
            let mut shares: Vec<f64> = logprobs.iter().map(|&logprob| f64::from(logprob).max(-500.0)).collect();
            let mass: f64 = shares.iter().map(|share| share.exp()).sum();
            // Where a label ends, any token is a candidate's.
            label_mass.get_or_insert(ending.is_empty().then_some(mass.min(1.0)));
            let total = if ending.is_empty() { mass } else { mass.max(1.0) };
            shares.push((1.0 - mass).max(LEAST_REMAINDER).ln());
            for (labels, share) in branches.iter().chain([ending]).zip(shares) {
                labels.iter().for_each(|&label| logits[label] += share - total.ln());
            }
        }
        LabelLogits { logits, label_mass: label_mass.flatten() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn labels_that_begin_alike_share_out_what_reaches_their_fork() {
        let labels = [&[1, 2, 3, 4][..], &[1, 2, 3, 5, 9], &[1, 2], &[1, 6, 7], &[1, 6, 7]].map(<[u32]>::to_vec);
        let tree = Tree::new(&labels);
        let asked: Vec<_> = tree.forks.iter().map(|fork| (&fork.path[..], &fork.tokens[..])).collect();
        assert_eq!(asked, [(&[1][..], &[2, 6][..]), (&[1, 2], &[3]), (&[1, 2, 3], &[4, 5])]);

        let found = tree.read(&[vec![0.4f32.ln(), 0.1f32.ln()], vec![0.25f32.ln()], vec![-3.0, -3.0]]);
        for (logit, expected) in found.logits.iter().zip([0.1, 0.1, 0.6, 0.1, 0.1]) {
            assert!((logit.exp() - expected).abs() < 1e-6, "{:?}", found.logits);
        }
        assert!((found.label_mass.unwrap() - 0.5).abs() < 1e-6);
    }

    #[test]
    fn a_single_label_needs_no_model() {
        let tree = Tree::new(&[vec![1, 2]]);
        assert!(tree.forks.is_empty() && tree.read(&[]).logits == [0.0]);
    }
}
