//! Multi-step decode, against one sequence at a time in the plain reference.

use proptest::prelude::*;
use rekindle_kernels::multi_step::{DecodeSequence, OPEN, SequenceChain};
use rekindle_kernels::reference::{Reference, sample_row};
use rekindle_kernels::sampling::{SampleBatch, SampleResult};
use rekindle_kernels::selection::{Blocks, Chain, Draw, Vocabulary};
use rekindle_kernels::{AttentionShape, Backend, Batch, Format, KvGroup, Limits, SamplingOps, Slots, Tensor};

use super::sampling::{assert_agree, push_random_row};
use super::{for_all, matrix, random};

const WIDTH: usize = 40;
const DEPTH: usize = 5;
const LIMITS: Limits = Limits { rows: 64, outputs: 64, context: 128 };
/// Its logits are NaN.
const DAMAGED: usize = 3;

/// A model whose logits are its last token's row of a table. The first few tokens are the likeliest, so drafts come true.
fn table(rng: &mut fastrand::Rng) -> Vec<f32> {
    let logit = |(at, x): (usize, &f32)| x.round() / 16.0 + [5.0, 4.0, 4.0, 3.0].get(at % WIDTH).unwrap_or(&-2.0);
    let mut table: Vec<f32> = random(rng, WIDTH * WIDTH, 24.0).iter().enumerate().map(logit).collect();
    table[DAMAGED * WIDTH + 1] = f32::NAN;
    table
}

fn token_of(sample: &SampleResult) -> u32 {
    sample.as_ref().map_or(0, |sampled| sampled.token)
}

pub fn a_multi_step_decode_equals_single_steps<B: Backend>(backend: &mut B) {
    let rows = prop::collection::vec(prop_oneof![Just(1), 2..=1 + DEPTH], 1..7);
    for_all(backend, 32, (rows, 1..13usize, any::<bool>(), any::<u64>()), |backend, (rows, steps, in_passes, seed)| {
        let (rng, mut requests) = (&mut fastrand::Rng::with_seed(seed), SampleBatch::default());
        rows.iter().for_each(|_| push_random_row(rng, WIDTH as u32, &mut requests));
        requests.rows.iter_mut().for_each(|row| (row.mask, row.draft, row.forced) = (None, None, None));
        let sequences: Vec<_> =
            rows.iter().map(|&rows| DecodeSequence { anchor: rng.u32(..WIDTH as u32), rows }).collect();
        let chain = |id: usize| {
            let (row, draw) =
                (&requests.rows[id], rng.choice([Draw::SharedNoise, Draw::Ticket { round: 0xffff_fffd }]));
            let chain = Chain {
                anchor: sequences[id].anchor,
                temperature: row.temperature,
                noise: row.noise,
                draw: draw.unwrap(),
            };
            SequenceChain { sequence_id: id, chain }
        };
        let chains: Vec<_> = (0..sequences.len()).filter(|&id| rows[id] > 1).map(chain).collect();
        let (logits, tokens) = (table(rng), Vec::from_iter(0..WIDTH as u32));
        let markov = random(rng, WIDTH * 4, 0.7);
        let vocabulary =
            Vocabulary { tokens: &tokens, shard_starts: &[], markov: Some([Tensor::from_f32(&markov, 4); 2]) };
        let block = [OPEN, 0, 1, rng.u32(..5), 2];

        let (table, mut out) = (matrix(backend, &logits, WIDTH), backend.floats(LIMITS.rows, WIDTH).unwrap());
        let shape = AttentionShape { layers: 1, query_heads: 1, kv_heads: 1, head_dim: 64 };
        let (mut loaded, mut selector) =
            (backend.batch(LIMITS, &[KvGroup::full(shape)]).unwrap(), backend.selector(vocabulary).unwrap());
        backend.start_multi_step(&sequences, &requests).unwrap();
        for step in 0..steps {
            let mut embed = |backend: &mut B, out: &mut B::Floats, skipped_tokens, spans: Vec<(usize, &[u32])>| {
                let mut batch = Batch { skipped_tokens, ..Batch::default() };
                for (id, tokens) in spans {
                    let table = [2 * id as u32, 2 * id as u32 + 1];
                    let rows = batch.push(tokens, [Slots::new(step * rows[id] + skipped_tokens, &table)]);
                    batch.outputs.extend(rows);
                    batch.sequence_ids.push(id);
                }
                backend.run(&batch, &mut loaded, |backend, batch| backend.embed(batch, &table, 1.0, out)).unwrap();
            };
            let block = if in_passes { &block[..1] } else { &block };
            let blocks = Blocks { rows: block.len(), positions: 0..block.len() };
            for drafted in (0..DEPTH).step_by(block.len()) {
                let chains = Vec::from_iter(chains.iter().copied().filter(|own| rows[own.sequence_id] > 1 + drafted));
                if !chains.is_empty() {
                    embed(backend, &mut out, drafted, chains.iter().map(|own| (own.sequence_id, block)).collect());
                    backend.queue_drafts(&mut selector, &out, &blocks, &chains, drafted).unwrap();
                }
            }
            embed(backend, &mut out, 0, rows.iter().map(|&rows| &[OPEN; 1 + DEPTH][..rows]).enumerate().collect());
            backend.queue_sampling(&out).unwrap();
        }
        let accepted = backend.finish_multi_step().unwrap();

        let oracle = Reference::new(Format::F32).selector(vocabulary).unwrap();
        let logits_of = |token: u32| logits[token as usize * WIDTH..][..WIDTH].to_vec();
        for (id, accepted) in accepted.iter().enumerate() {
            let (mut last, mut request, mut seen) = (sequences[id].anchor, requests.rows[id].clone(), 0);
            let chain = chains.iter().find(|own| own.sequence_id == id).map(|own| own.chain);
            for _ in 0..steps {
                let mut block = block.map(|token| logits_of(if token == OPEN { last } else { token }));
                let draw = |block: &[Vec<f32>]| {
                    chain.map_or(Vec::new(), |chain| oracle.chain(&chain.moved_on(seen as u32, last), block))
                };
                // In passes, each position has the logits of the token that was drawn before it.
                for position in (1..rows[id] - 1).filter(|_| in_passes) {
                    block[position] = logits_of(draw(&block)[position - 1].map_or(0, |drawn| drawn.token));
                }
                let draft = draw(&block);
                for row in 0..rows[id] {
                    let drafted = draft[..rows[id] - 1].get(row);
                    let tested =
                        drafted.and_then(|drawn| drawn.ok()).filter(|_| chain.unwrap().draw != Draw::SharedNoise);
                    (request.draft, requests.drafts) = (tested.map(|_| 0), Vec::from_iter(tested));
                    let expected = sample_row(&logits_of(last), &request, &requests);
                    assert_eq!(accepted[seen].row, row);
                    assert_agree(&accepted[seen].sample, &expected, &request);
                    (last, seen) = (token_of(&expected), seen + 1);
                    request = requests.row_after(&request, last);
                    if drafted.map(|drawn| drawn.map_or(0, |drawn| drawn.token)) != Some(last) {
                        break;
                    }
                }
            }
            assert_eq!(accepted.len(), seen);
        }
    });
}
