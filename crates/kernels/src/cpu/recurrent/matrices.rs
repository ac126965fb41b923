//! The layers that have matrices: DeltaNet and Mamba-2.
//!
//! A task takes a few neighbouring tiles of one sequence from their base to the span's end. It convolves what they need
//! itself, a block of tokens at a time, so that queries, keys and values never leave its core's cache.

use std::iter::successors;
use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};

use super::layer::RecurrentLayer;
use super::sequence::{BLOCK_TOKENS, LayerStep, Sequence};
use crate::cpu::buffers::{Floats, OperandRow};
use crate::cpu::convolution::TILE;
use crate::cpu::groups::part;
use crate::cpu::memory::Scratch;
use crate::cpu::prefetch::prefetch_range;
use crate::cpu::scan::{HeadTokens, Rule};
use crate::cpu::thread_pool::ThreadPool;
use crate::state::{InputColumns, MAX_UNCONFIRMED, Recurrence, RecurrentShape};

// The unconfirmed tokens are one block, so that they need a copy of only one tile at a time.
const _: () = assert!(MAX_UNCONFIRMED <= BLOCK_TOKENS);

/// Updates the matrices and those of the snapshots, and writes what each row's queries read to `reads`.
pub fn update(pool: &mut ThreadPool, step: &LayerStep, sequences: &mut [Sequence], reads: &mut Floats) {
    let tiles = step.layer.shape.value_width() / TILE;
    let tokens = sequences.iter().map(|sequence| sequence.positions.end - sequence.base);
    let task_tiles = tiles_in_a_task(tiles, tokens, pool.threads());
    let tasks_each = tiles.div_ceil(task_tiles);
    let task = |index: usize| {
        let first = index % tasks_each * task_tiles;
        Some((sequences.get(index / tasks_each)?, first..tiles.min(first + task_tiles)))
    };
    pool.run(sequences.len() * tasks_each, |index, scratch| {
        // The next task is probably this thread's too.
        (index..=index + 1).filter_map(task).for_each(|(sequence, tiles)| prefetch_start(sequence, &tiles));
        let (sequence, tiles) = task(index).expect("each task has a sequence");
        // SAFETY: each task has its own tiles of a sequence, and the sequences and `reads` are borrowed exclusively.
        unsafe { update_tiles(sequence, tiles, reads, scratch) };
    });
}

/// The size that ends the job soonest, for sequences of so many `tokens`. Small tasks keep more threads busy, but each
/// task prepares the queries and keys for itself, which takes about as long as one more tile.
fn tiles_in_a_task(tiles: usize, tokens: impl Iterator<Item = usize> + Clone, threads: usize) -> usize {
    let longest = tokens.clone().max().unwrap_or(1);
    let sequences = tokens.sum::<usize>() / longest;
    let duration = |&size: &usize| (sequences * tiles.div_ceil(size)).div_ceil(threads) * (size + 1);
    [8, 4, 2, 1].into_iter().min_by_key(duration).expect("there are sizes")
}

/// The runs of tokens from the base on. One ends at each snapshot, and at the last confirmed token.
fn blocks(sequence: &Sequence) -> impl Iterator<Item = Range<usize>> {
    let block_from = |start: usize| {
        let stops = sequence.snapshots().map(|(position, _)| position);
        let stop = stops.chain([sequence.confirmed, sequence.positions.end]).filter(|&stop| stop > start).min()?;
        Some(start..stop.min(start + BLOCK_TOKENS))
    };
    successors(block_from(sequence.base), move |last| block_from(last.end))
}

/// The convolution's channels that `tiles` read, unless they reach into a second key head.
fn task_channels(layer: &RecurrentLayer, tiles: &Range<usize>) -> [Range<usize>; 3] {
    let (RecurrentShape { key_dim, value_dim, .. }, InputColumns { q, k, v, .. }) = (layer.shape, &layer.columns);
    let first_key = layer.heads[tiles.start * TILE / value_dim].key_head * key_dim;
    let values = layer.channels(v, tiles.start * TILE, tiles.len() * TILE);
    [values, layer.channels(q, first_key, key_dim), layer.channels(k, first_key, key_dim)]
}

/// A task's inputs are short pieces of rows, which the processor cannot foresee.
fn prefetch_inputs(sequence: &Sequence, tiles: &Range<usize>, positions: Range<usize>) {
    let layer = sequence.step.layer;
    for position in positions.start..positions.end.min(sequence.positions.end) {
        task_channels(layer, tiles).iter().for_each(|channels| sequence.prefetch_inputs(position, channels));
        sequence.prefetch_inputs(position, &(layer.shape.conv_channels()..layer.logged_width));
    }
}

/// Fetches what a task needs for its first block.
fn prefetch_start(sequence: &Sequence, tiles: &Range<usize>) {
    let (layer, base) = (sequence.step.layer, sequence.base);
    prefetch_inputs(sequence, tiles, base.saturating_sub(layer.shape.taps - 1)..base + BLOCK_TOKENS);
    for channels in task_channels(layer, tiles) {
        prefetch_range(cast_slice(layer.convolution(&channels).weights), 0..usize::MAX);
    }
}

/// # Safety
/// Nothing else uses these `tiles` in the sequence's pages meanwhile, nor their columns in its rows of `reads`.
unsafe fn update_tiles(sequence: &Sequence, tiles: Range<usize>, reads: &Floats, scratch: &mut Scratch) {
    let &LayerStep { kernel, layer, layout, pages, .. } = sequence.step;
    let RecurrentShape { key_dim, value_dim, taps, .. } = layer.shape;
    let (columns, head_tiles) = (tiles.start * TILE..tiles.end * TILE, value_dim / TILE);
    let [window, queries, keys, values, decays, strengths, copy] = scratch.split([
        (taps - 1 + BLOCK_TOKENS) * key_dim.max(columns.len()),
        BLOCK_TOKENS * key_dim,
        BLOCK_TOKENS * key_dim,
        BLOCK_TOKENS * columns.len(),
        BLOCK_TOKENS,
        BLOCK_TOKENS,
        key_dim * TILE,
    ]);
    let bytes = |tiles: Range<usize>| {
        let offset = |tile: usize| layout.matrices().start + tile * key_dim * TILE * size_of::<f32>();
        offset(tiles.start)..offset(tiles.end)
    };
    let take_snapshots = |at: usize| {
        for (_, page) in sequence.snapshots().filter(|&(position, _)| position == at) {
            let bytes = bytes(tiles.clone());
            // SAFETY: the caller's promise, and the pages differ.
            unsafe { pages.claim(page, bytes.clone()).copy_from_slice(pages.get(sequence.page, bytes)) };
        }
    };

    take_snapshots(sequence.base);
    for block in blocks(sequence) {
        let (count, mut prepared) = (block.len(), None);
        sequence.convolve(&block, layer.channels(&layer.columns.v, columns.start, columns.len()), window, values);
        for index in tiles.start / head_tiles..tiles.end.div_ceil(head_tiles) {
            let head = &layer.heads[index];
            if prepared.replace(head.key_head) != Some(head.key_head) {
                let query_length = (key_dim as f32).sqrt().recip();
                for (part, rows, length) in
                    [(&layer.columns.q, &mut *queries, query_length), (&layer.columns.k, &mut *keys, 1.0)]
                {
                    sequence.convolve(&block, layer.channels(part, head.key_head * key_dim, key_dim), window, rows);
                    if head.rule == Rule::Delta {
                        kernel.set_lengths(&mut rows[..count * key_dim], key_dim, length);
                    }
                }
            }
            gates(sequence, index, &block, decays, strengths);
            let tokens = HeadTokens { rule: head.rule, queries, keys, decays: &decays[..count], strengths };
            for tile in tiles.start.max(index * head_tiles)..tiles.end.min((index + 1) * head_tiles) {
                // SAFETY: the caller's promise.
                let mut state = cast_slice_mut(unsafe { pages.claim(sequence.page, bytes(tile..tile + 1)) });
                if block.end > sequence.confirmed {
                    copy.copy_from_slice(state);
                    state = copy;
                }
                // Each tile fetches its share of the next block's inputs.
                let (next, share) = (block.start + BLOCK_TOKENS, part(count, tiles.len(), tile - tiles.start));
                prefetch_inputs(sequence, &tiles, next + share.start..next + share.end);
                kernel.scan(&tokens, state, &mut values[(tile - tiles.start) * TILE..], columns.len());
            }
        }
        for (position, read) in block.clone().zip(values.chunks_exact(columns.len())) {
            if let Some(row) = sequence.row(position) {
                // SAFETY: the caller's promise.
                unsafe { reads.claim(row, columns.clone()) }.copy_from_slice(read);
            }
        }
        take_snapshots(block.end);
    }
}

/// Writes the [`HeadTokens::decays`] and strengths of the value head at `index`.
fn gates(sequence: &Sequence, index: usize, block: &Range<usize>, decays: &mut [f32], strengths: &mut [f32]) {
    let (layer, padded) = (sequence.step.layer, block.len().next_multiple_of(TILE));
    let (head, b_column) = (&layer.heads[index], layer.shape.conv_channels() + index);
    let (decays, strengths) = (&mut decays[..padded], &mut strengths[..padded]);
    decays.fill(0.0);
    strengths.fill(0.0);
    for (token, position) in block.clone().enumerate() {
        sequence.logged_inputs(position, b_column + layer.columns.b.len(), &mut decays[token..=token]);
        if head.rule == Rule::Delta {
            sequence.logged_inputs(position, b_column, &mut strengths[token..=token]);
        }
    }
    sequence.step.kernel.head_gates(head.rule, [head.decay_rate, head.step_bias], decays, strengths);
}

/// Normalizes and gates what a row's queries have read, and writes it to `out`.
pub fn finish_row(step: &LayerStep, row: usize, read: &mut [f32], out: OperandRow) {
    let &LayerStep { kernel, layer, rows, .. } = step;
    let gates = &rows.row(row)[layer.columns.z.clone()];
    if layer.shape.kind == Recurrence::Mamba2 {
        kernel.scale_by_silu(read, gates);
    }
    for (run, gain) in read.chunks_mut(layer.norm_width).zip(layer.norm_gain.chunks(layer.norm_width)) {
        kernel.rms_norm(run, gain, layer.norm_epsilon);
    }
    if layer.shape.kind == Recurrence::DeltaNet {
        kernel.scale_by_silu(read, gates);
    }
    kernel.write_inputs(read, 0, out);
}
