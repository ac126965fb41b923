//! Tiled attention, the same for prefill and decode.
//!
//! A query takes the softmax of each segment of keys by itself, and merges the segments in order. Whether one thread
//! does that as it goes, or several compute the segments and one merges them afterwards, the arithmetic is the same.
//! Keys that a query does not see get a weight of exactly zero, so it does not matter which queries share a tile.

mod plan;
mod probe;

use std::f32::consts::LOG2_E;
use std::ops::Range;

pub use plan::Context;
use plan::{MAX_PARTIALS, Plan, SEGMENT_TOKENS, Segment, Task, covering};
pub use probe::weigh;

use super::buffers::{Floats, Operand, OperandRow};
use super::kernel::Kernel;
use super::kv_tile::KvTileLayout;
use super::memory::{Region, Scratch};
use super::panel_layout::{LINE, PanelLayout};
use super::prefetch::Lookahead;
use super::thread_pool::ThreadPool;
use super::tile::Tile;
use super::vector_ops::{Softmax, softmax_grain};
use crate::{PAGE_TOKENS, Result};

/// What attention keeps between calls, so that it allocates nothing.
#[derive(Default)]
pub struct Attention {
    plan: Plan,
    partials: Option<Region>,
}

impl Attention {
    pub fn run(
        &mut self,
        kernel: &dyn Kernel,
        pool: &mut ThreadPool,
        context: &Context,
        qkv: &Floats,
        out: &mut Operand,
    ) -> Result<()> {
        let (shape, kv_tile) = (context.pages.shape, context.pages.kv_tile);
        assert!(kv_tile.layout == kernel.layout(), "the pages belong to another back end");
        assert_eq!(qkv.width, context.width, "the rows have another width");
        out.reset(context.rows, shape.query_width());
        let call = Call {
            kernel,
            context,
            qkv,
            out,
            kv_tile,
            layout: kv_tile.layout,
            scale: LOG2_E / context.score_divisor,
            value_width: kv_tile.values.panels * kv_tile.layout.panel_width(),
        };

        let (stride, bytes) = (call.state_width(), MAX_PARTIALS * call.state_width() * size_of::<f32>());
        let partials = match self.partials.take().filter(|partials| partials.len() >= bytes) {
            Some(partials) => partials,
            None => Region::new(bytes, "attention")?,
        };
        let partials = &*self.partials.insert(partials);
        self.plan.make(context, pool.threads());
        let Plan { tasks, split, .. } = &self.plan;

        pool.run(tasks.len(), |index, scratch| {
            let (task, queries) = (&tasks[index], tasks[index].queries(context));
            let (states, mut scratch) = call.scratch(queries, scratch);
            if let Some(first) = task.partials {
                // SAFETY: the plan gives each part of a split task its own partial results.
                let states = unsafe { partials.claim(first * stride..(first + queries) * stride) };
                call.start(task, None, states);
                call.attend(task, tasks.get(index + 1), states, &mut scratch);
            } else {
                call.start(task, context.sinks, states);
                call.attend(task, tasks.get(index + 1), states, &mut scratch);
                call.finish(task, states);
            }
        });
        pool.run(split.len(), |index, scratch| {
            let (task, queries) = (&split[index], split[index].queries(context));
            let [states] = scratch.split([queries * stride]);
            call.start(task, context.sinks, states);
            let first = task.partials.expect("a split task has partial results");
            let parts: &[f32] = partials.get(first * stride..(first + queries * task.segments.len()) * stride);
            for segment in parts.chunks_exact(queries * stride) {
                for (state, part) in states.chunks_exact_mut(stride).zip(segment.chunks_exact(stride)) {
                    let (values, softmax) = part.split_at(call.value_width);
                    kernel.merge(call.scale, call.parts_of(state), (bytemuck::cast_slice(softmax)[0], values));
                }
            }
            call.finish(task, states);
        });
        Ok(())
    }
}

/// One call of attention. A query's *state* is its weighted sum of values so far, followed by its [`Softmax`].
struct Call<'a> {
    kernel: &'a dyn Kernel,
    context: &'a Context<'a>,
    qkv: &'a Floats,
    out: &'a Operand,
    kv_tile: KvTileLayout,
    layout: PanelLayout,
    /// Turns a score into a power of two.
    scale: f32,
    /// A head's values, padded to whole panels.
    value_width: usize,
}

/// A task's working memory. All but the queries is for one tile over one segment.
struct TaskScratch<'a> {
    queries: &'a mut [f32],
    scores: &'a mut [f32],
    weights: &'a mut [f32],
    softmaxes: &'a mut [Softmax],
    values: &'a mut [f32],
}

/// One tile of a task's queries over one segment.
struct Pass<'a> {
    task: &'a Task,
    queries: Range<usize>,
    segment: &'a Segment<'a>,
    next: &'a Segment<'a>,
    /// For the passes over keys, and those over values.
    lookaheads: [Lookahead; 2],
}

impl Call<'_> {
    fn state_width(&self) -> usize {
        self.value_width + LINE / size_of::<f32>()
    }

    fn parts_of<'s>(&self, state: &'s mut [f32]) -> (&'s mut Softmax, &'s mut [f32]) {
        let (values, softmax) = state.split_at_mut(self.value_width);
        (&mut bytemuck::cast_slice_mut(softmax)[0], values)
    }

    /// Empties the states, but for the `sinks`: each is a first key that has no value.
    fn start(&self, task: &Task, sinks: Option<&[f32]>, states: &mut [f32]) {
        states.fill(0.0);
        let group = self.context.group();
        for (query, state) in states.chunks_exact_mut(self.state_width()).enumerate() {
            *self.parts_of(state).0 = sinks.map_or(Softmax::EMPTY, |sinks| Softmax {
                max: sinks[task.head * group + query % group] * self.context.score_divisor,
                sum: 1.0,
            });
        }
    }

    /// The length, in f32, of a tile of inputs that is `blocks` long.
    fn tile_length(&self, blocks: usize) -> usize {
        self.layout.tile_bytes(blocks) / size_of::<f32>()
    }

    /// States and working memory for a task with this many queries.
    fn scratch<'s>(&self, queries: usize, scratch: &'s mut Scratch) -> (&'s mut [f32], TaskScratch<'s>) {
        let rows = self.layout.tile_rows;
        let [states, queries, scores, weights, softmaxes, values] = scratch.split([
            queries * self.state_width(),
            queries.div_ceil(rows) * self.tile_length(self.kv_tile.keys.blocks),
            rows * SEGMENT_TOKENS,
            self.tile_length(self.layout.blocks(SEGMENT_TOKENS)),
            rows * 2,
            rows * self.value_width,
        ]);
        (states, TaskScratch { queries, scores, weights, softmaxes: bytemuck::cast_slice_mut(softmaxes), values })
    }

    /// The row of a task's query, and its columns there.
    fn locate(&self, task: &Task, query: usize) -> (usize, Range<usize>) {
        let (group, head_dim) = (self.context.group(), self.context.pages.shape.head_dim);
        let column = (task.head * group + query % group) * head_dim;
        (task.rows.start + query / group, column..column + head_dim)
    }

    /// Adds the keys of `task` to its states. The task that probably comes `after` it is prefetched at its end.
    fn attend(&self, task: &Task, after: Option<&Task>, states: &mut [f32], scratch: &mut TaskScratch) {
        let (count, tile_rows) = (task.queries(self.context), self.layout.tile_rows);
        scratch.queries.fill(0.0);
        for (index, tile) in scratch.queries.chunks_exact_mut(self.tile_length(self.kv_tile.keys.blocks)).enumerate() {
            for query in index * tile_rows..count.min((index + 1) * tile_rows) {
                let (row, columns) = self.locate(task, query);
                let to = OperandRow::in_tile(&self.layout, tile, query - index * tile_rows, columns.len());
                self.kernel.write_inputs(&self.qkv.row(row)[columns], 0, to);
            }
        }

        let lookaheads = [self.kv_tile.keys, self.kv_tile.values].map(|matrix| {
            Lookahead::new([count, tile_rows], matrix.panels, matrix.panel_stride, self.layout.panel_bytes(1))
        });
        let mut segment = task.segment(self.context, task.segments.start);
        for index in task.segments.clone() {
            let next = if index + 1 < task.segments.end {
                task.segment(self.context, index + 1)
            } else {
                after.map(|after| after.segment(self.context, after.segments.start)).unwrap_or_default()
            };
            for (tile, states) in states.chunks_mut(tile_rows * self.state_width()).enumerate() {
                let queries = tile * tile_rows..count.min((tile + 1) * tile_rows);
                self.pass(&Pass { task, queries, segment: &segment, next: &next, lookaheads }, states, scratch);
            }
            segment = next;
        }
    }

    /// The keys of the segment that any of these queries sees, counted from its first.
    fn visible(&self, pass: &Pass, queries: Range<usize>) -> Range<usize> {
        let keys = match pass.segment.packed {
            Some(length) => 0..length,
            None => {
                let [first, last] = [queries.start, queries.end - 1].map(|query| self.locate(pass.task, query).0);
                self.context.visible(&self.context.tables.spans[pass.task.span], first..last + 1)
            }
        };
        let within = |key: usize| key.saturating_sub(pass.segment.first).min(SEGMENT_TOKENS);
        within(keys.start)..within(keys.end)
    }

    fn pass(&self, pass: &Pass, states: &mut [f32], scratch: &mut TaskScratch) {
        let seen = self.visible(pass, pass.queries.clone());
        if seen.is_empty() {
            return;
        }
        let (grain, rows) = (softmax_grain(&self.layout), pass.queries.len());
        let seen = covering(&seen, grain);
        let seen = seen.start * grain..seen.end * grain;
        let KvTileLayout { keys, values, .. } = self.kv_tile;
        let kv_tile = |page: usize| pass.segment.kv_tiles[page].expect("a task sees what its tiles see");
        // For a page, the tokens that are seen, and how many are seen before them.
        let within = |page: usize| {
            let [start, end] = [seen.start.max(page * PAGE_TOKENS), seen.end.min((page + 1) * PAGE_TOKENS)];
            (start - page * PAGE_TOKENS..end - page * PAGE_TOKENS, start - seen.start)
        };
        let queries = &scratch.queries[pass.queries.start / self.layout.tile_rows * self.tile_length(keys.blocks)..];
        let [per_panel, per_block] = [self.layout.panel_width(), self.layout.block_inputs()].map(usize::ilog2);

        for page in covering(&seen, PAGE_TOKENS) {
            let (tokens, earlier) = within(page);
            self.kernel.multiply(&mut Tile {
                rows,
                panels: tokens.len() >> per_panel,
                blocks: keys.blocks,
                inputs: bytemuck::cast_slice(queries),
                weights: &kv_tile(page)[(tokens.start >> per_panel) * keys.panel_stride..],
                panel_stride: keys.panel_stride,
                sums: &mut scratch.scores[earlier..],
                sum_stride: SEGMENT_TOKENS,
                resume: false,
                prefetch: pass.lookaheads[0].share(&pass.queries, Some(&kv_tile(page)[keys.bytes()..]), keys.blocks),
            });
        }
        self.weigh(pass, seen.clone(), scratch);
        for page in covering(&seen, PAGE_TOKENS) {
            let (tokens, earlier) = within(page);
            self.kernel.multiply(&mut Tile {
                rows,
                panels: values.panels,
                blocks: tokens.len() >> per_block,
                inputs: bytemuck::cast_slice(&scratch.weights[self.tile_length(earlier >> per_block)..]),
                weights: &kv_tile(page)[keys.bytes() + self.layout.panel_bytes(tokens.start >> per_block)..],
                panel_stride: values.panel_stride,
                sums: scratch.values,
                sum_stride: self.value_width,
                resume: earlier > 0,
                prefetch: pass.lookaheads[1].share(&pass.queries, pass.next.kv_tiles[page], values.blocks),
            });
        }
        let parts = scratch.softmaxes.iter().copied().zip(scratch.values.chunks_exact(self.value_width));
        for (state, part) in states.chunks_exact_mut(self.state_width()).zip(parts) {
            self.kernel.merge(self.scale, self.parts_of(state), part);
        }
    }

    /// Turns the scores of these `keys` of the segment into weights.
    fn weigh(&self, pass: &Pass, keys: Range<usize>, scratch: &mut TaskScratch) {
        let Range { start, end } = pass.queries;
        let all_seen = [start, end - 1].iter().all(|&query| self.visible(pass, query..query + 1) == keys);
        for (row, scores) in scratch.scores.chunks_exact_mut(SEGMENT_TOKENS).take(end - start).enumerate() {
            let scores = &mut scores[..keys.len()];
            if !all_seen {
                let seen = self.visible(pass, start + row..start + row + 1);
                let [first, last] = [seen.start, seen.end].map(|key| key.clamp(keys.start, keys.end) - keys.start);
                scores[..first].fill(f32::NEG_INFINITY);
                scores[last..].fill(f32::NEG_INFINITY);
            }
            let weights = OperandRow::in_tile(&self.layout, scratch.weights, row, keys.len());
            scratch.softmaxes[row] = self.kernel.softmax(scores, self.scale, weights);
        }
    }

    /// Normalizes the states of a whole task, and writes them out.
    fn finish(&self, task: &Task, states: &mut [f32]) {
        for (query, state) in states.chunks_exact_mut(self.state_width()).enumerate() {
            let ((softmax, values), (row, columns)) = (self.parts_of(state), self.locate(task, query));
            let scale = softmax.sum.recip();
            // Adding zero removes the one trace that unseen values can leave: the sign of a zero.
            values.iter_mut().for_each(|value| *value = *value * scale + 0.0);
            // SAFETY: each head of each row is in one whole task, since a loaded batch's spans do not overlap.
            self.kernel.write_inputs(&values[..columns.len()], columns.start, unsafe { self.out.claim(row) });
        }
    }
}
