//! Checks of any back end that both the tests and the benchmarks make.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::sampling::{Fault, NoiseKey};
use crate::selection::{Blocks, CANDIDATES, Chain, Draw, TICKETS, Vocabulary};
use crate::{AttentionShape, Backend, Batch, KvGroup, Limits, Result, Slots, Tensor};

const WIDTH: usize = 2100;
const DEPTH: usize = 5;

/// Puts rows on the device, by looking each of them up as an embedding. They must be exact in the back end's format.
pub fn upload<B: Backend>(backend: &mut B, values: &[f32], width: usize) -> Result<B::Floats> {
    let (rows, mut batch) = (values.len() / width, Batch::default());
    let (table, mut floats) = (backend.matrix(&[Tensor::from_f32(values, width)], None)?, backend.floats(rows, width)?);
    let numbers = Vec::from_iter(0..rows as u32);
    batch.push(&numbers, [Slots::new(0, &numbers)]);
    let shape = AttentionShape { layers: 1, query_heads: 1, kv_heads: 1, head_dim: 64 };
    let mut loaded = backend.batch(Limits { rows, outputs: rows, context: rows }, &[KvGroup::full(shape)])?;
    backend.run(&batch, &mut loaded, |backend, batch| backend.embed(batch, &table, 1.0, &mut floats))?;
    backend.wait()?;
    Ok(floats)
}

/// Whether the selector passes each edge case, by its name. A sampled and a greedy chain start from logits and biases
/// that are all zero.
pub fn selector_edge_cases<B: Backend>(backend: &mut B) -> Result<BTreeMap<&'static str, bool>> {
    let (tokens, zeros) = (Vec::from_iter(0..WIDTH as u32), vec![0.0; WIDTH * 8]);
    let markov = Some([Tensor::from_f32(&zeros, 8); 2]);
    let mut selector = backend.selector(Vocabulary { tokens: &tokens, shard_starts: &[20, 1100], markov })?;
    let noise = NoiseKey { seed: 4104, choice: 0, position: 100 };
    let chains = [0.7, 0.0].map(|temperature| Chain { anchor: 0, temperature, noise, draw: Draw::Ticket { round: 7 } });
    let mut starting_with = |columns: Range<usize>, value: f32| {
        let mut values = vec![0.0; 2 * DEPTH * WIDTH];
        values.chunks_mut(DEPTH * WIDTH).for_each(|block| block[columns.clone()].fill(value));
        let logits = upload(backend, &values, WIDTH)?;
        backend.select(&mut selector, &logits, &Blocks { rows: DEPTH, positions: 0..DEPTH }, &chains)
    };
    let (tied, negative_zero) = (starting_with(0..0, 0.0)?, starting_with(1..2, -0.0)?);
    let lone = starting_with(1..WIDTH, f32::NEG_INFINITY)?;
    let damaged = [
        (starting_with(WIDTH - 1..WIDTH, f32::NAN)?, Fault::NotFinite),
        (starting_with(500..501, f32::INFINITY)?, Fault::NotFinite),
        (starting_with(0..WIDTH, f32::NEG_INFINITY)?, Fault::NothingAllowed),
    ];

    let (sampled, greedy) = tied.split_at(DEPTH);
    let lowest_ids = tied.iter().all(|drawn| drawn.is_ok_and(|drawn| drawn.candidates == tokens[..CANDIDATES]));
    let even = sampled.iter().flatten().all(|drawn| drawn.tickets == [TICKETS / CANDIDATES as u32; CANDIDATES]);
    // Philox gives this seed, round and position the ticket 12,177,602, which lies in the 24th of 32 equal shares.
    let by_ticket = sampled[0].is_ok_and(|drawn| drawn.token == 23);
    let undrawn =
        greedy.iter().all(|drawn| drawn.is_ok_and(|drawn| drawn.token == 0 && drawn.tickets == [0; CANDIDATES]));
    let goes_on = damaged.iter().all(|(own, _)| (0..2 * DEPTH).all(|at| at % DEPTH == 0 || own[at] == tied[at]));
    let refused = damaged.iter().all(|(own, fault)| [own[0], own[DEPTH]] == [Err(*fault); 2]);
    let one_is_enough = lone[0].is_ok_and(|drawn| (drawn.token, drawn.tickets[0]) == (0, TICKETS));
    Ok(BTreeMap::from([
        ("lower_id_ties", lowest_ids && even && by_ticket),
        ("signed_zero", negative_zero == tied),
        ("mixed_t0_no_draw", undrawn),
        ("invalid_intermediate_safe_continuation", goes_on),
        ("nan_inf_all_masked_refused", refused && one_is_enough),
    ]))
}
