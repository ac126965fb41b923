//! The selector's edge cases, on a sampled and a greedy chain whose logits and biases are all zero.

use std::collections::BTreeMap;

use anyhow::Result;
use rekindle_kernels::selection::{Blocks, CANDIDATES, TICKETS, Vocabulary};
use rekindle_kernels::{Backend, Tensor};

use super::{BLOCK_ROWS, chain, upload};

const WIDTH: usize = 2100;

/// Whether each case passed, by its name.
pub(super) fn check<B: Backend>(backend: &mut B) -> Result<BTreeMap<&'static str, bool>> {
    let (tokens, zeros) = (Vec::from_iter(0..WIDTH as u32), vec![0.0; WIDTH * 8]);
    let markov = Some([Tensor::from_f32(&zeros, 8); 2]);
    let mut selector = backend.selector(Vocabulary { tokens: &tokens, shard_starts: &[20], markov })?;
    let (blocks, chains) =
        (Blocks { rows: BLOCK_ROWS, positions: 0..BLOCK_ROWS }, [true, false].map(|sampled| chain(0, sampled, 0, 7)));
    let mut starting_with = |columns: std::ops::Range<usize>, value: f32| -> Result<_> {
        let mut values = vec![0.0; 2 * BLOCK_ROWS * WIDTH];
        values.chunks_mut(BLOCK_ROWS * WIDTH).for_each(|block| block[columns.clone()].fill(value));
        let logits = upload(backend, &values, WIDTH)?;
        Ok(backend.select(&mut selector, &logits, &blocks, &chains)?)
    };
    let (tied, negative_zero) = (starting_with(0..0, 0.0)?, starting_with(1..2, -0.0)?);
    let damaged = [
        starting_with(9..10, f32::NAN)?,
        starting_with(2000..2001, f32::INFINITY)?,
        starting_with(0..WIDTH, f32::NEG_INFINITY)?,
    ];

    let (sampled, greedy) = tied.split_at(BLOCK_ROWS);
    let lowest_ids = tied.iter().all(|drawn| drawn.is_ok_and(|drawn| drawn.candidates == tokens[..CANDIDATES]));
    let even = sampled.iter().flatten().all(|drawn| drawn.tickets == [TICKETS / CANDIDATES as u32; CANDIDATES]);
    let undrawn =
        greedy.iter().all(|drawn| drawn.is_ok_and(|drawn| drawn.token == 0 && drawn.tickets == [0; CANDIDATES]));
    let positions = || damaged.iter().flat_map(|selections| selections.iter().zip(&tied).enumerate());
    Ok(BTreeMap::from([
        ("lower_id_ties", lowest_ids && even),
        ("signed_zero", negative_zero == tied),
        ("mixed_t0_no_draw", undrawn),
        (
            "invalid_intermediate_safe_continuation",
            positions().all(|(at, (own, tied))| at % BLOCK_ROWS == 0 || own == tied),
        ),
        ("nan_inf_all_masked_refused", positions().all(|(at, (own, _))| at % BLOCK_ROWS > 0 || own.is_err())),
    ]))
}
