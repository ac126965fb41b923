//! The steps of [`crate::selection`], one row at a time and with a full sort.

use crate::Format;
use crate::selection::{Chain, Selection, Vocabulary};

pub struct Selector {
    tokens: Vec<u32>,
    rank: usize,
    markov: [Vec<f32>; 2],
}

fn round(x: f32) -> f32 {
    Format::Bf16.round(x)
}

impl Selector {
    pub fn new(vocabulary: Vocabulary) -> Self {
        let markov = vocabulary.markov.map(|both| both.map(|matrix| matrix.values().map(round).collect()));
        Self { tokens: vocabulary.tokens.to_vec(), rank: vocabulary.rank(), markov: markov.unwrap_or_default() }
    }

    /// `logits` has a row for each position.
    pub fn chain(&self, chain: &Chain, logits: &[Vec<f32>]) -> Vec<Selection> {
        let (Self { tokens, rank, markov: [w1, w2] }, mut previous) = (self, chain.anchor as usize);
        let position = |(index, logits): (usize, &Vec<f32>)| {
            let biased = |column: usize| {
                let bias = (0..*rank).fold(0.0, |sum, k| sum + w1[previous * rank + k] * w2[column * rank + k]);
                let x = round(round(logits[column]) + round(bias));
                (tokens[column], if x.is_nan() { f32::INFINITY } else { x + 0.0 })
            };
            let mut ranked: Vec<_> = (0..tokens.len()).map(biased).collect();
            // The sort is stable, so ties keep their rising ids.
            ranked.sort_by(|a, b| b.1.total_cmp(&a.1));
            let selection = chain.draw(index, std::array::from_fn(|rank| ranked[rank]));
            previous = selection.map_or(0, |drawn| drawn.token as usize);
            selection
        };
        logits.iter().enumerate().map(position).collect()
    }
}
