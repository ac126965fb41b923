//! Takes a task's queries through its segments.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use super::super::buffers::{Floats, Operand, OperandRow};
use super::super::kernel::Kernel;
use super::super::kv_tile::Extent;
use super::super::memory::Scratch;
use super::super::panel_layout::LINE;
use super::super::prefetch::{Lookahead, Prefetch};
use super::context::Context;
use super::partials::{Partials, States};
use super::plan::{Merge, TASK_QUERIES, pieces};
use super::products::{SEGMENT_PAGES, SEGMENT_TOKENS, SegmentProduct};
use super::sharing::OrderedSpan;
use super::softmax::{SegmentSoftmax, Softmax, softmax_grain};
use super::task::{Output, Run, Task, covering};

const LINE_FLOATS: usize = LINE / size_of::<f32>();

/// One call of attention.
pub struct Call<'a> {
    pub kernel: &'a dyn Kernel,
    pub context: &'a Context<'a>,
    pub qkv: &'a Floats,
    pub out: &'a Operand,
    pub partials: &'a Partials,
}

/// A task's queries, and working memory for one tile of them over one segment.
struct TaskScratch<'a> {
    /// Blocks of inputs, each with a line for every query, so that any neighbouring queries can form a tile.
    queries: &'a mut [f32],
    query_stride: usize,
    /// The slots that each query sees.
    visible: &'a [Range<usize>],
    scores: &'a mut [f32],
    weights: &'a mut [f32],
}

impl Call<'_> {
    /// Runs `task`. The task that probably comes `after` it is prefetched at its end.
    ///
    /// # Safety
    /// The task is one of a plan for this context, and no task of that plan runs twice.
    pub unsafe fn attend(&self, task: &Task, after: Option<&Task>, scratch: &mut Scratch) {
        let (context, count) = (self.context, task.queries.len());
        let (kv_tile, layout) = (&context.pages.kv_tile, &context.pages.kv_tile.layout);
        let tile_length = |blocks| layout.tile_bytes(blocks) / size_of::<f32>();
        let [values, softmaxes, queries, scores, weights] = scratch.split([
            count * kv_tile.value_width(),
            count * size_of::<Softmax>() / size_of::<f32>(),
            // The last query is written as the first row of a tile.
            kv_tile.keys.blocks * count * LINE_FLOATS + tile_length(1),
            layout.tile_rows * SEGMENT_TOKENS,
            tile_length(layout.blocks(SEGMENT_TOKENS)),
        ]);
        // SAFETY: the plan gives each part of a split task its own partial results.
        let partials = |first: usize, segments: usize| unsafe { self.partials.claim(first..first + segments * count) };
        let mut states = match task.output {
            Output::Whole => States::new(values, bytemuck::cast_slice_mut(softmaxes)),
            Output::Merged(first) => partials(first, 1),
            Output::BySegment(first) => partials(first, task.segments.len()),
        };
        self.start(task, &mut states);

        let mut visible = [const { 0..0 }; TASK_QUERIES];
        for ((span, query), visible) in task.each_query(context).zip(&mut visible) {
            *visible = context.visible(span, query..query + 1);
        }
        let mut scratch =
            TaskScratch { queries, query_stride: count * LINE_FLOATS, visible: &visible, scores, weights };
        self.write_queries(task, &mut scratch);

        let mut runs = task.runs(context);
        let mut next = runs.next();
        while let Some(run) = next {
            next = runs.next();
            let first_of_next_task = || after.and_then(|after| after.runs(context).next());
            let upcoming =
                next.as_ref().map_or_else(|| first_of_next_task().unwrap_or_default().kv_tiles, |next| next.kv_tiles);
            let first_state = if matches!(task.output, Output::BySegment(_)) { run.segment * count } else { 0 };
            // Tiles of equal height, since a short one cannot keep the multipliers busy.
            let tile_rows = run.queries.len().div_ceil(run.queries.len().div_ceil(layout.tile_rows));
            for queries in pieces(run.queries.clone(), tile_rows) {
                let prefetches = &mut self.prefetches(&run, &queries, &upcoming);
                let states = states.part(first_state + queries.start..first_state + queries.end);
                self.pass(&run, queries, prefetches, states, &mut scratch);
            }
        }
        if matches!(task.output, Output::Whole) {
            // SAFETY: the caller's promise.
            unsafe { self.finish(task, 0, states) };
        }
    }

    /// Merges some queries' partial results in order, and writes them out.
    ///
    /// # Safety
    /// The merge and its `task` are of a plan for this context whose tasks are done, and no merge runs twice.
    pub unsafe fn merge(&self, merge: &Merge, task: &Task) {
        let part = |first: usize| first + merge.queries.start..first + merge.queries.end;
        // SAFETY: each query of a split task is in one merge.
        let mut parts =
            merge.partials.clone().step_by(task.queries.len()).map(|first| unsafe { self.partials.claim(part(first)) });
        let mut whole = parts.next().expect("a split task has a first part");
        for mut part in parts {
            for (whole, (softmax, values)) in whole.each().zip(part.each()) {
                self.kernel.merge(self.scale(), whole, (*softmax, values));
            }
        }
        // SAFETY: the caller's promise.
        unsafe { self.finish(task, merge.queries.start, whole) };
    }

    /// Turns a score into a power of two.
    fn scale(&self) -> f32 {
        LOG2_E / self.context.score_divisor
    }

    fn query_head(&self, task: &Task, query: usize) -> usize {
        task.head * self.context.queries_per_row + query % self.context.queries_per_row
    }

    /// The row of a task's query, and its columns there.
    fn locate(&self, task: &Task, (span, query): (&OrderedSpan, usize)) -> (usize, Range<usize>) {
        let head_dim = self.context.pages.shape.head_dim;
        let column = self.query_head(task, query) * head_dim;
        (self.context.row(span, query), column..column + head_dim)
    }

    /// Empties the states. Before the first segment comes any sink, as a key that has no value.
    fn start(&self, task: &Task, states: &mut States) {
        states.values.fill(0.0);
        states.softmaxes.fill(Softmax::EMPTY);
        if let Some(sinks) = self.context.sinks.filter(|_| task.segments.start == 0) {
            for (query, softmax) in task.queries.clone().zip(&mut *states.softmaxes) {
                *softmax = Softmax { max: sinks[self.query_head(task, query)] * self.context.score_divisor, sum: 1.0 };
            }
        }
    }

    fn write_queries(&self, task: &Task, scratch: &mut TaskScratch) {
        let layout = &self.context.pages.kv_tile.layout;
        if !self.context.pages.shape.head_dim.is_multiple_of(layout.block_inputs()) {
            scratch.queries.fill(0.0);
        }
        for (index, query) in task.each_query(self.context).enumerate() {
            let (row, columns) = self.locate(task, query);
            for (block, values) in self.qkv.row(row)[columns].chunks(layout.block_inputs()).enumerate() {
                let line = &mut scratch.queries[block * scratch.query_stride + index * LINE_FLOATS..];
                self.kernel.write_inputs(values, 0, OperandRow::in_tile(layout, line, 0, values.len()));
            }
        }
    }

    /// What the tile of these `queries` fetches while it reads each page's keys, and its values.
    ///
    /// A run of one tile fetches what it needs next: its own values, and then the `upcoming` keys. In a longer run, the
    /// first tile has read everything, so all tiles share the fetching of the upcoming keys and values.
    fn prefetches(&self, run: &Run, queries: &Range<usize>, upcoming: &[&[u8]]) -> [[Prefetch; SEGMENT_PAGES]; 2] {
        let kv_tile = &self.context.pages.kv_tile;
        let (keys, values) = (&kv_tile.keys, &kv_tile.values);
        let rows = queries.start - run.queries.start..queries.end - run.queries.start;
        let during = |read: &Extent, kv_tiles: &[&[u8]], fetched: &Extent| {
            let stream_bytes = fetched.bytes / read.panels;
            let all_rows = [run.queries.len(), kv_tile.layout.tile_rows];
            let lookahead = Lookahead::new(all_rows, read.panels, stream_bytes, stream_bytes.div_ceil(read.blocks));
            let fetched = |page: usize| kv_tiles[page].get(fetched.start..fetched.start + fetched.bytes);
            std::array::from_fn(|page| lookahead.share(&rows, fetched(page), read.blocks))
        };
        if *queries == run.queries {
            [during(keys, &run.kv_tiles, values), during(values, upcoming, keys)]
        } else {
            [during(keys, upcoming, keys), during(values, upcoming, values)]
        }
    }

    /// Adds the run's segment to the `states` of one tile of its queries.
    fn pass(
        &self,
        run: &Run,
        queries: Range<usize>,
        [during_keys, during_values]: &mut [[Prefetch; SEGMENT_PAGES]; 2],
        states: States,
        scratch: &mut TaskScratch,
    ) {
        let (kv_tile, rows) = (&self.context.pages.kv_tile, queries.len());
        // For each query, the keys that it sees, counted from the segment's first.
        let seen = scratch.visible[queries.clone()].iter().map(|slots| {
            let keys = run.packed.map_or(slots.clone(), |length| 0..length);
            let within = |key: usize| key.saturating_sub(run.first_key).min(SEGMENT_TOKENS);
            within(keys.start)..within(keys.end)
        });
        let seen_by_any = seen.clone().filter(|keys| !keys.is_empty());
        let Some(keys) = seen_by_any.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end)) else { return };
        let grain = softmax_grain(&kv_tile.layout);
        let grains = covering(&keys, grain);
        let keys = grains.start * grain..grains.end * grain;

        self.kernel.score(&mut SegmentProduct {
            kv_tile,
            kv_tiles: &run.kv_tiles,
            keys: keys.clone(),
            rows,
            inputs: &scratch.queries[queries.start * LINE_FLOATS..],
            input_stride: scratch.query_stride,
            out: scratch.scores,
            out_stride: SEGMENT_TOKENS,
            prefetches: during_keys,
        });
        for (seen, scores) in
            seen.zip(scratch.scores.chunks_exact_mut(SEGMENT_TOKENS)).filter(|(seen, _)| *seen != keys)
        {
            let [first, end] = [seen.start, seen.end].map(|key| key.clamp(keys.start, keys.end) - keys.start);
            scores[..first].fill(f32::NEG_INFINITY);
            scores[end..keys.len()].fill(f32::NEG_INFINITY);
        }
        let factors = self.kernel.softmax(&mut SegmentSoftmax {
            scores: scratch.scores,
            keys: keys.len(),
            scale: self.scale(),
            weights: scratch.weights,
            softmaxes: states.softmaxes,
        });
        let mut weighted_values = SegmentProduct {
            kv_tile,
            kv_tiles: &run.kv_tiles,
            keys,
            rows,
            inputs: scratch.weights,
            input_stride: kv_tile.layout.tile_rows * LINE_FLOATS,
            out: states.values,
            out_stride: kv_tile.value_width(),
            prefetches: during_values,
        };
        self.kernel.mix(&mut weighted_values, &factors);
    }

    /// Normalizes the states of a task's queries from the `first` on, and writes them out.
    ///
    /// # Safety
    /// Nothing else writes the output of these queries.
    unsafe fn finish(&self, task: &Task, first: usize, mut states: States) {
        for (query, (softmax, values)) in task.each_query(self.context).skip(first).zip(states.each()) {
            let ((row, columns), scale) = (self.locate(task, query), softmax.sum.recip());
            // Adding zero removes the one trace that unseen values can leave: the sign of a zero.
            values.iter_mut().for_each(|value| *value = *value * scale + 0.0);
            // SAFETY: the caller's promise. A query is one head of one row, since a loaded batch's spans do not overlap.
            self.kernel.write_inputs(&values[..columns.len()], columns.start, unsafe { self.out.claim(row) });
        }
    }
}
