//! Recurrent layers, in their sequential form: prefill, decode and verification take each token through one formula.
//!
//! A step is two jobs. The first computes every span, and the second writes the logs that the first has read.

mod layer;
mod matrices;
mod sequence;

use std::ops::Range;

pub use layer::RecurrentLayer;
pub use sequence::LayerStep;
use sequence::{BLOCK_TOKENS, Sequence};

use super::batch::LoadedBatch;
use super::buffers::{Floats, Operand};
use super::convolution::TILE;
use super::memory::Scratch;
use super::tasks::rows_per_task;
use super::thread_pool::ThreadPool;
use crate::state::Recurrence;

/// The channels in a task of a layer without matrices.
const TASK_CHANNELS: usize = 512;

/// `reads` is working memory of the output's shape.
pub fn recur(pool: &mut ThreadPool, step: &LayerStep, batch: &LoadedBatch, reads: &mut Floats, out: &mut Operand) {
    let (layer, rows, width) = (step.layer, batch.tokens.len(), step.layer.shape.value_width());
    assert_eq!(batch.spans().len(), batch.states.len(), "each span has a state");
    assert!(step.rows.rows == rows && step.per_head.rows == rows, "the inputs have other rows than the batch");
    out.reset(rows, width);
    let out = &*out;

    let snapshots = batch.states.iter().flat_map(|state| &state.snapshots).map(|snapshot| &snapshot.pages);
    let pages = batch.states.iter().map(|state| &state.pages).chain(snapshots).map(|pages| pages[layer.index]);
    let mut pages = Vec::from_iter(pages);
    pages.sort_unstable();
    assert!(pages.is_sorted_by(|a, b| a < b), "a state page is written twice in one step");
    let _owned = step.pages.own(pages);
    // SAFETY: the pages are owned until the function ends, and none is named twice.
    let sequence = |(span, state)| unsafe { Sequence::new(step, span, state) };
    let mut sequences = Vec::from_iter(batch.spans().iter().zip(&batch.states).map(sequence));

    let norm_rows = rows_per_task(2 * width);
    let norm_tasks = if layer.heads.is_empty() {
        let blocks = sequences.iter().flat_map(|sequence| {
            let Range { start, end } = sequence.positions;
            (start..end).step_by(BLOCK_TOKENS).map(move |first| (sequence, first..end.min(first + BLOCK_TOKENS)))
        });
        let (blocks, tasks_each) = (Vec::from_iter(blocks), width.div_ceil(TASK_CHANNELS));
        pool.run(blocks.len() * tasks_each, |task, scratch| {
            let ((sequence, block), first) = (&blocks[task / tasks_each], task % tasks_each * TASK_CHANNELS);
            // SAFETY: each task has its own rows and columns.
            unsafe { mix_tokens(sequence, block, first..width.min(first + TASK_CHANNELS), out, scratch) };
        });
        0
    } else {
        reads.reset(rows, width);
        matrices::update(pool, step, &mut sequences, reads);
        rows.div_ceil(norm_rows)
    };
    pool.run(norm_tasks + sequences.len(), |task, scratch| match task.checked_sub(norm_tasks) {
        // SAFETY: each sequence has one such task, and the other tasks read no log.
        Some(index) => unsafe { sequences[index].write_logs(scratch) },
        None => (task * norm_rows..rows.min((task + 1) * norm_rows)).for_each(|row| {
            // SAFETY: each row is visited once.
            unsafe { matrices::finish_row(step, row, reads.claim(row, 0..width), out.claim(row)) }
        }),
    });
}

/// Computes a `block` of a span in a layer without matrices.
///
/// # Safety
/// Nothing else uses these `channels` of the block's rows in `out` meanwhile.
unsafe fn mix_tokens(
    sequence: &Sequence,
    block: &Range<usize>,
    channels: Range<usize>,
    out: &Operand,
    scratch: &mut Scratch,
) {
    let &LayerStep { kernel, layer, rows, .. } = sequence.step;
    let stride = channels.len().next_multiple_of(TILE);
    let [window, mixed] = scratch.split([(layer.shape.taps - 1 + block.len()) * stride, block.len() * stride]);
    if layer.shape.kind == Recurrence::ShortConv {
        sequence.convolve(block, channels.clone(), window, mixed);
    }
    for (position, mixed) in block.clone().zip(mixed.chunks_exact_mut(stride)) {
        let (row, mixed) = (sequence.row(position).expect("the block is in the span"), &mut mixed[..channels.len()]);
        match (layer.shape.kind, position.checked_sub(1)) {
            (Recurrence::ShortConv, _) => {
                let gates = &rows.row(row)[layer.columns.z.start + channels.start..];
                mixed.iter_mut().zip(gates).for_each(|(mixed, gate)| *mixed *= gate);
            }
            (_, Some(before)) => sequence.logged_inputs(before, channels.start, mixed),
            (_, None) => mixed.fill(0.0),
        }
        // SAFETY: the caller's promise.
        kernel.write_inputs(mixed, channels.start, unsafe { out.claim(row) });
    }
}
