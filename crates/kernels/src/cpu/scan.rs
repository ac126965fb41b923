//! The inner loop of a recurrence, which takes tokens through one tile of a head's matrix.
//! [`Kernel`](super::kernel::Kernel) documents the entry points.
//!
//! A lane is one value column, so nothing is summed across lanes. One pass over the tile updates it for a token, reads
//! it with that token's query, and reads it with the next token's key. A read adds the same terms in the same order
//! whether or not an update is fused with it, so where a run of tokens starts and ends changes no bit.

use std::f32::consts::LOG2_E;

use super::activations::times_sigmoid;
use super::convolution::TILE;
use super::simd::{Simd, prefetch};

/// The vectors in one turn of a pass. Each has its own sums, which hides the latency of adding to them.
const CHAINS: usize = 4;
/// How far ahead a state is prefetched. A decode step only waits for its tiles to come from memory.
const TILES_AHEAD: usize = 2;
/// Every update adds this to every element, at no cost, so that one which only decays stops far above the denormal
/// numbers. They take some processors a hundred times as long. It is 2⁻⁷⁰, which the output norm's epsilon drowns.
const FLOOR: f32 = f32::from_bits((127 - 70) << 23);
/// A smaller decay counts as zero, for the same reason. It is 2⁻⁵⁰.
const LEAST_DECAY: f32 = f32::from_bits((127 - 50) << 23);

/// How a token's value enters a matrix.
#[derive(Clone, Copy, PartialEq)]
pub enum Rule {
    /// Less what the matrix already has for its key.
    Delta,
    /// As it is. The output also gets `skip` times the value.
    Additive { skip: f32 },
}

/// Consecutive tokens, as one value head sees them.
pub struct HeadTokens<'a> {
    pub rule: Rule,
    /// These two have a row for each token.
    pub queries: &'a [f32],
    pub keys: &'a [f32],
    /// These two have a value for each token: the factors of the old matrix, and of the update.
    pub decays: &'a [f32],
    pub strengths: &'a [f32],
}

/// `max(x, 0) + ln(1 + y)` with `y = exp(−|x|)`. The logarithm is the series of `2 artanh(y / (2 + y))`, which keeps its
/// relative precision for the small steps of slowly decaying heads.
#[inline(always)]
fn softplus<S: Simd>(simd: S, x: S::Vector) -> S::Vector {
    let zero = simd.splat(0.0);
    let y = simd.exp2(simd.mul(simd.max(simd.sub(zero, x), x), simd.splat(-LOG2_E)));
    let ratio = simd.div(y, simd.add(y, simd.splat(2.0)));
    let (square, mut series) = (simd.mul(ratio, ratio), simd.splat(2.0 / 15.0));
    for power in [13.0, 11.0, 9.0, 7.0, 5.0, 3.0, 1.0] {
        series = simd.mul_add(series, square, simd.splat(2.0 / power));
    }
    simd.mul_add(series, ratio, simd.max(zero, x))
}

#[inline(always)]
pub fn head_gates<S: Simd>(simd: S, rule: Rule, [rate, bias]: [f32; 2], decays: &mut [f32], strengths: &mut [f32]) {
    for (decays, strengths) in decays.chunks_exact_mut(S::LANES).zip(strengths.chunks_exact_mut(S::LANES)) {
        let step = softplus(simd, simd.add(simd.load(decays), simd.splat(bias)));
        simd.store(simd.exp2(simd.mul(step, simd.splat(rate * LOG2_E))), decays);
        let strength = match rule {
            Rule::Delta => times_sigmoid(simd, simd.splat(1.0), simd.mul(simd.load(strengths), simd.splat(-LOG2_E))),
            Rule::Additive { .. } => step,
        };
        simd.store(strength, strengths);
    }
    decays.iter_mut().for_each(|decay| *decay = if *decay < LEAST_DECAY { 0.0 } else { *decay });
}

/// A value for each of a tile's columns, repeated to fill one turn.
type Columns<S> = [<S as Simd>::Vector; CHAINS];

/// A token's change to a tile, `S = decay × S + key ⊗ values`, and the query that then reads it.
struct Update<'a, S: Simd> {
    decay: S::Vector,
    key: &'a [f32],
    values: Columns<S>,
    query: &'a [f32],
}

/// Applies any `update`, and returns what its query and any `next_key` then read. With `ahead`, it prefetches a tile
/// that comes later in memory.
#[inline(always)]
fn pass<S: Simd>(
    simd: S,
    tile: &mut [f32],
    update: Option<&Update<S>>,
    next_key: Option<&[f32]>,
    ahead: bool,
) -> [Columns<S>; 2] {
    let (rows, tile_bytes) = (CHAINS * S::LANES / TILE, size_of_val(tile));
    let [mut by_query, mut by_key] = [[simd.splat(0.0); CHAINS]; 2];
    // A part that is absent borrows the other's slices, so that one loop without bounds checks serves every pass.
    let [key, query] = update.map_or([next_key.unwrap_or_default(); 2], |update| [update.key, update.query]);
    let turns = tile.chunks_exact_mut(CHAINS * S::LANES).zip(next_key.unwrap_or(key).chunks_exact(rows));
    for ((turn, next), (key, query)) in turns.zip(key.chunks_exact(rows).zip(query.chunks_exact(rows))) {
        for chain in 0..CHAINS {
            let (row, elements) = (chain * S::LANES / TILE, &mut turn[chain * S::LANES..]);
            let mut state = simd.load(elements);
            if ahead && (chain * S::LANES).is_multiple_of(TILE) {
                prefetch(elements.as_ptr().cast::<u8>().wrapping_add(TILES_AHEAD * tile_bytes));
            }
            if let Some(update) = update {
                let added = simd.mul_add(simd.splat(key[row]), update.values[chain], simd.splat(FLOOR));
                state = simd.mul_add(state, update.decay, added);
                simd.store(state, elements);
                by_query[chain] = simd.mul_add(state, simd.splat(query[row]), by_query[chain]);
            }
            if next_key.is_some() {
                by_key[chain] = simd.mul_add(state, simd.splat(next[row]), by_key[chain]);
            }
        }
    }
    [total(simd, by_query), total(simd, by_key)]
}

/// Adds the chains that have the same columns.
#[inline(always)]
fn total<S: Simd>(simd: S, [a, b, c, d]: Columns<S>) -> Columns<S> {
    match TILE / S::LANES {
        1 => [simd.add(simd.add(a, b), simd.add(c, d)); CHAINS],
        2 => [simd.add(a, c), simd.add(b, d), simd.add(a, c), simd.add(b, d)],
        _ => [a, b, c, d],
    }
}

#[inline(always)]
pub fn scan<S: Simd>(simd: S, tokens: &HeadTokens, tile: &mut [f32], values: &mut [f32], stride: usize) {
    let &HeadTokens { rule, queries, keys, decays, strengths } = tokens;
    let key_dim = tile.len() / TILE;
    let key = |token: usize| &keys[token * key_dim..][..key_dim];
    let mut known = [simd.splat(0.0); CHAINS];
    if rule == Rule::Delta {
        [_, known] = pass(simd, tile, None, Some(key(0)), false);
    }
    for (token, (&decay, &strength)) in decays.iter().zip(strengths).enumerate() {
        let (values, query) = (&mut values[token * stride..][..TILE], &queries[token * key_dim..][..key_dim]);
        let mut update = Update::<S> { decay: simd.splat(decay), key: key(token), values: known, query };
        for (chain, entering) in update.values.iter_mut().enumerate() {
            let mut value = simd.load(&values[chain * S::LANES % TILE..]);
            if rule == Rule::Delta {
                value = simd.mul_add(known[chain], simd.splat(-decay), value);
            }
            *entering = simd.mul(value, simd.splat(strength));
        }
        let read;
        [read, known] = match rule {
            _ if token + 1 == decays.len() => pass(simd, tile, Some(&update), None, true),
            Rule::Delta => pass(simd, tile, Some(&update), Some(key(token + 1)), false),
            Rule::Additive { .. } => pass(simd, tile, Some(&update), None, false),
        };
        for (values, read) in values.chunks_exact_mut(S::LANES).zip(read) {
            let output = match rule {
                Rule::Delta => read,
                Rule::Additive { skip } => simd.mul_add(simd.load(values), simd.splat(skip), read),
            };
            simd.store(output, values);
        }
    }
}
