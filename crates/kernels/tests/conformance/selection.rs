//! The selector, which must equal the plain reference with no tolerance.

use proptest::prelude::*;
use rekindle_kernels::reference::Reference;
use rekindle_kernels::sampling::{Fault, NoiseKey};
use rekindle_kernels::selection::{Blocks, CANDIDATES, Chain, Draw, MAX_CHAINS, Selection, TICKETS, Vocabulary};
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

pub fn selection_equals_the_reference_in_any_shards<B: Backend>(backend: &mut B) {
    let columns = prop_oneof![1 => CANDIDATES..70, 3 => 70..4200usize];
    let ranks = prop::sample::select(vec![0, 5, 64, 130]);
    let cases = (columns, ranks, 1..=MAX_CHAINS, 1..4usize, 0..2usize, any::<u64>());
    for_all(backend, 10, cases, |backend, (columns, rank, count, depth, skipped, seed)| {
        let rng = &mut fastrand::Rng::with_seed(seed);
        let token_count = columns + rng.usize(..40);
        let mut tokens = rng.choose_multiple(0..token_count as u32, columns);
        tokens.sort_unstable();
        let [w1, w2] = [token_count, columns].map(|rows| random(rng, rows * rank, 0.4));
        let markov = (rank > 0).then(|| [&w1, &w2].map(|values| Tensor::from_f32(values, rank)));
        let blocks = Blocks { rows: skipped + depth, positions: skipped..skipped + depth };
        // Sixteenths are exact in every format, and tie often.
        let logits: Vec<f32> =
            random(rng, count * blocks.rows * columns, 64.0).iter().map(|x| x.round() / 16.0).collect();
        let chain = |_| Chain {
            anchor: rng.u32(..token_count as u32),
            temperature: rng.choice([0.0, 0.01, 0.7, 1.5]).unwrap(),
            noise: NoiseKey { seed: rng.u64(..), choice: rng.u32(..4), position: rng.u32(..100_000) },
            draw: if rng.bool() { Draw::SharedNoise } else { Draw::Ticket { round: rng.u64(..) } },
        };
        let chains: Vec<Chain> = (0..count).map(chain).collect();

        let whole = Vocabulary { tokens: &tokens, shard_starts: &[], markov };
        let expected = select(&mut Reference::new(Format::F32), whole, &logits, &blocks, &chains);
        for shard_starts in [&[][..], &[columns / 2 + 3], &[7, columns - 11]] {
            let actual = select(backend, Vocabulary { shard_starts, ..whole }, &logits, &blocks, &chains);
            assert_eq!(actual, expected, "with shards from {shard_starts:?}");
        }
    });
}

pub fn selection_handles_edge_cases<B: Backend>(backend: &mut B) {
    const COLUMNS: usize = 2100;
    const DEPTH: usize = 3;
    let (tokens, zeros) = (Vec::from_iter(0..COLUMNS as u32), vec![0.0; COLUMNS * 8]);
    let markov = Some([Tensor::from_f32(&zeros, 8); 2]);
    let vocabulary = Vocabulary { tokens: &tokens, shard_starts: &[20, 1100], markov };
    let noise = NoiseKey { seed: 4104, choice: 0, position: 100 };
    let sampled = Chain { anchor: 0, temperature: 0.7, noise, draw: Draw::Ticket { round: 7 } };
    let chains = [sampled, Chain { temperature: 0.0, ..sampled }];
    let mut with_first_row = |edit: &dyn Fn(&mut [f32])| {
        let mut logits = vec![0.0; 2 * DEPTH * COLUMNS];
        logits.chunks_mut(DEPTH * COLUMNS).for_each(|block| edit(&mut block[..COLUMNS]));
        select(backend, vocabulary, &logits, &Blocks { rows: DEPTH, positions: 0..DEPTH }, &chains)
    };

    let tied = with_first_row(&|_| ());
    let [drawn, greedy] = [tied[0].unwrap(), tied[DEPTH].unwrap()];
    assert_eq!([drawn.candidates, greedy.candidates], [std::array::from_fn(|id| id as u32); 2]);
    // Philox gives this seed, round and position the ticket 12,177,602, which lies in the 24th of 32 equal shares.
    assert_eq!((drawn.token, drawn.tickets), (23, [TICKETS / 32; 32]));
    assert_eq!((greedy.token, greedy.tickets), (0, [0; 32]));
    assert_eq!(with_first_row(&|row| row[1] = -0.0), tied);

    type Damage = fn(&mut [f32]);
    let damages: [(Damage, _); 3] = [
        (|row| row[COLUMNS - 1] = f32::NAN, Fault::NotFinite),
        (|row| row[500] = f32::INFINITY, Fault::NotFinite),
        (|row| row.fill(f32::NEG_INFINITY), Fault::NothingAllowed),
    ];
    for (damage, fault) in damages {
        let mut expected = tied.clone();
        (expected[0], expected[DEPTH]) = (Err(fault), Err(fault));
        assert_eq!(with_first_row(&damage), expected);
    }
    let lone = with_first_row(&|row| row.iter_mut().skip(1).for_each(|logit| *logit = f32::NEG_INFINITY));
    assert_eq!((lone[0].unwrap().token, lone[0].unwrap().tickets[0]), (0, TICKETS));
}
