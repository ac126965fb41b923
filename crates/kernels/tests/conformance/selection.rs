//! The selector, which must equal the plain reference with no tolerance.

use proptest::prelude::*;
use rekindle_kernels::reference::{Reference, selector_edge_cases};
use rekindle_kernels::sampling::NoiseKey;
use rekindle_kernels::selection::{Blocks, CANDIDATES, Chain, Draw, MAX_CHAINS, Selection, Vocabulary};
use rekindle_kernels::{Backend, Format, Tensor};

use super::{floats, for_all, random};

fn select<B: Backend>(
    backend: &mut B,
    vocabulary: Vocabulary,
    logits: &[f32],
    blocks: &Blocks,
    chains: &[Chain],
) -> Vec<Selection> {
    let (logits, mut selector) =
        (floats(backend, logits, vocabulary.tokens.len()), backend.selector(vocabulary).unwrap());
    let first = backend.select(&mut selector, &logits, blocks, chains).unwrap();
    assert_eq!(backend.select(&mut selector, &logits, blocks, chains).unwrap(), first, "a second call differs");
    first
}

#[derive(Debug, Clone, Copy)]
struct Case {
    columns: usize,
    rank: usize,
    chains: usize,
    depth: usize,
    /// The rows of a block before its first position.
    skipped: usize,
    seed: u64,
}

/// Returns the selections, in which all ways of sharding agree with the reference.
fn assert_equals_the_reference<B: Backend>(backend: &mut B, case: Case) -> Vec<Selection> {
    let Case { columns, rank, chains, depth, skipped, seed } = case;
    let rng = &mut fastrand::Rng::with_seed(seed);
    let token_count = columns + rng.usize(..40);
    let mut tokens = rng.choose_multiple(0..token_count as u32, columns);
    tokens.sort_unstable();
    let [w1, w2] = [token_count, columns].map(|rows| random(rng, rows * rank, 0.4));
    let markov = (rank > 0).then(|| [&w1, &w2].map(|values| Tensor::from_f32(values, rank)));
    let blocks = Blocks { rows: skipped + depth, positions: skipped..skipped + depth };
    // Sixteenths are exact in every format, and tie often.
    let logits: Vec<f32> = random(rng, chains * blocks.rows * columns, 64.0).iter().map(|x| x.round() / 16.0).collect();
    let chain = |_| Chain {
        anchor: rng.u32(..token_count as u32),
        temperature: rng.choice([0.0, 0.01, 0.7, 1.5]).unwrap(),
        noise: NoiseKey { seed: rng.u64(..), choice: rng.u32(..4), position: rng.u32(..100_000) },
        draw: if rng.bool() { Draw::SharedNoise } else { Draw::Ticket { round: rng.u64(..) } },
    };
    let chains: Vec<Chain> = (0..chains).map(chain).collect();

    let whole = Vocabulary { tokens: &tokens, shard_starts: &[], markov };
    let expected = select(&mut Reference::new(Format::F32), whole, &logits, &blocks, &chains);
    for shard_starts in [&[][..], &[columns / 2 + 3], &[7, columns - 11]] {
        let actual = select(backend, Vocabulary { shard_starts, ..whole }, &logits, &blocks, &chains);
        assert_eq!(actual, expected, "with shards from {shard_starts:?}");
    }
    expected
}

pub fn selection_equals_the_reference_in_any_shards<B: Backend>(backend: &mut B) {
    let columns = prop_oneof![1 => CANDIDATES..70, 3 => 70..4200usize];
    let ranks = prop::sample::select(vec![0, 5, 64, 130]);
    let cases = (columns, ranks, 1..=MAX_CHAINS, 1..4usize, 0..2usize, any::<u64>());
    for_all(backend, 10, cases, |backend, (columns, rank, chains, depth, skipped, seed)| {
        assert_equals_the_reference(backend, Case { columns, rank, chains, depth, skipped, seed });
    });
}

/// A GPU merges the candidates of 64 tiles at a time, so its second round starts at the column 65,536.
pub fn selection_equals_the_reference_on_a_large_vocabulary<B: Backend>(backend: &mut B) {
    let case = Case { columns: 70_001, rank: 16, chains: MAX_CHAINS, depth: 2, skipped: 0, seed: 0 };
    let selections = assert_equals_the_reference(backend, case);
    let reaches_far = |selection: &Selection| selection.unwrap().candidates[CANDIDATES - 1] > 66_000;
    assert!(selections.iter().any(reaches_far), "no candidate comes from the last tiles");
}

pub fn selection_handles_edge_cases<B: Backend>(backend: &mut B) {
    let cases = selector_edge_cases(backend).unwrap();
    assert!(cases.values().all(|&passed| passed), "{cases:?}");
}
