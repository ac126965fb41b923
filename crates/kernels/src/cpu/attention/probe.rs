//! The weights that a probe's rows give to its keys.

use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use super::super::buffers::{Floats, OperandRow};
use super::super::kernel::Kernel;
use super::super::memory::Scratch;
use super::super::prefetch::Prefetch;
use super::super::thread_pool::ThreadPool;
use super::Context;
use super::products::{SEGMENT_PAGES, SegmentProduct};
use crate::{PAGE_TOKENS, Probe};

/// Enough queries to make merging a task's weights cheap, and so few that their sums fit 32 bits.
const TASK_QUERIES: usize = 96;

/// Appends the weights of each KV head to `out`.
pub fn weigh(
    kernel: &dyn Kernel,
    pool: &mut ThreadPool,
    context: &Context,
    probe: &Probe,
    qkv: &Floats,
    out: &mut Vec<u64>,
) {
    let span = context.span(probe.span);
    assert!(span.packed.is_none() && span.rows.start <= probe.rows.start && probe.rows.end <= span.rows.end);
    let call = Call { kernel, context, probe, qkv, seen: probe.seen(span.pages.len()).collect() };
    let (start, queries) = (out.len(), probe.rows.len() * context.queries_per_row);
    out.resize(start + context.pages.shape.kv_heads * probe.slots(), 0);
    let heads: Vec<_> = out[start..].chunks_exact_mut(probe.slots()).map(Mutex::new).collect();
    let parts = queries.div_ceil(TASK_QUERIES);
    pool.run(heads.len() * parts, |task, scratch| {
        let (head, first) = (task / parts, task % parts * TASK_QUERIES);
        let weights = call.weigh(head, first..queries.min(first + TASK_QUERIES), scratch);
        let mut totals = heads[head].lock().unwrap_or_else(PoisonError::into_inner);
        totals.iter_mut().zip(weights).for_each(|(total, weight)| *total += u64::from(weight));
    });
}

struct Call<'a> {
    kernel: &'a dyn Kernel,
    context: &'a Context<'a>,
    probe: &'a Probe,
    qkv: &'a Floats,
    seen: Vec<usize>,
}

impl Call<'_> {
    fn weigh(&self, head: usize, queries: Range<usize>, scratch: &mut Scratch) -> Vec<u32> {
        let (kv_tile, head_dim) = (self.context.pages.kv_tile, self.context.pages.shape.head_dim);
        let (tile_rows, width) = (kv_tile.layout.tile_rows, self.seen.len() * PAGE_TOKENS);
        let [tile, scaled, scores] = scratch.split([
            kv_tile.layout.tile_bytes(kv_tile.keys.blocks) / size_of::<f32>(),
            head_dim,
            tile_rows * width,
        ]);
        let mut sums = vec![0; self.probe.slots()];
        let first_scored = self.seen.partition_point(|&depth| depth < self.probe.scored.start) * PAGE_TOKENS;

        for first in queries.clone().step_by(tile_rows) {
            let queries = first..queries.end.min(first + tile_rows);
            self.score(head, queries.clone(), tile, scaled, scores);
            for (query, scores) in queries.zip(scores.chunks_exact_mut(width)) {
                let (visible, scored) = (self.visible(query), first_scored..first_scored + sums.len());
                let scores = &mut scores[..visible.next_multiple_of(PAGE_TOKENS)];
                scores[visible..].fill(f32::NEG_INFINITY);
                let scale = Probe::UNITS / self.kernel.exponentiate(scores);
                let weights = scores.get(scored.start..scored.end.min(visible)).unwrap_or_default();
                sums.iter_mut().zip(weights).for_each(|(sum, weight)| *sum += (weight * scale) as i32 as u32);
            }
        }
        sums
    }

    fn row(&self, query: usize) -> usize {
        self.probe.rows.start + query / self.context.queries_per_row
    }

    /// How many of the seen pages' slots do not lie after this query's own.
    fn visible(&self, query: usize) -> usize {
        let span = self.context.span(self.probe.span);
        let slot = span.first_slot + self.row(query) - span.rows.start;
        match self.seen.binary_search(&(slot / PAGE_TOKENS)) {
            Ok(index) => index * PAGE_TOKENS + slot % PAGE_TOKENS + 1,
            Err(index) => index * PAGE_TOKENS,
        }
    }

    /// Multiplies one tile of queries with the keys that they see.
    fn score(&self, head: usize, queries: Range<usize>, tile: &mut [f32], scaled: &mut [f32], scores: &mut [f32]) {
        let (kv_tile, group, head_dim) = (self.context.pages.kv_tile, self.context.queries_per_row, scaled.len());
        let scale = self.context.score_divisor.recip();
        tile.fill(0.0);
        for (index, query) in queries.clone().enumerate() {
            let values = &self.qkv.row(self.row(query))[(head * group + query % group) * head_dim..];
            scaled.iter_mut().zip(values).for_each(|(scaled, value)| *scaled = value * scale);
            self.kernel.write_inputs(scaled, 0, OperandRow::in_tile(&kv_tile.layout, tile, index, head_dim));
        }
        let pages = &self.seen[..self.visible(queries.end - 1).div_ceil(PAGE_TOKENS)];
        let span = self.context.span(self.probe.span);
        for (index, depths) in pages.chunks(SEGMENT_PAGES).enumerate() {
            let page = |offset: usize| depths.get(offset).map(|&depth| self.context.kv_tile(span, depth, head));
            self.kernel.score(&mut SegmentProduct {
                kv_tile: &kv_tile,
                kv_tiles: &std::array::from_fn(|offset| page(offset).unwrap_or_default()),
                keys: 0..depths.len() * PAGE_TOKENS,
                rows: queries.len(),
                inputs: tile,
                input_stride: kv_tile.layout.tile_bytes(1) / size_of::<f32>(),
                out: &mut scores[index * SEGMENT_PAGES * PAGE_TOKENS..],
                out_stride: self.seen.len() * PAGE_TOKENS,
                prefetches: &mut [Prefetch::NONE; SEGMENT_PAGES],
            });
        }
    }
}
