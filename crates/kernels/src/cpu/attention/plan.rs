//! Cuts attention into tasks. How it is cut changes no bit of the result.

use std::ops::Range;

use super::context::Context;
use super::products::SEGMENT_TOKENS;
use super::sharing::OrderedSpan;
use super::task::{Output, Task, covering, overlap};

/// The most queries that pass over a segment while it is in cache. Whole tiles for every instruction set.
pub const TASK_QUERIES: usize = 96;
/// Reading a key costs about as much as multiplying it with so many queries. A *cost* counts such multiplications, for
/// the keys of a whole segment.
const READ_QUERIES: usize = 4;
/// A task is split if it alone is more than one part in this many of a thread's work.
const TASKS_PER_THREAD: usize = 4;
/// The most partial results that may wait to be merged.
pub const MAX_PARTIALS: usize = 1 << 16;

/// Queries that go through the segments together, in each KV head.
struct Band {
    spans: Range<usize>,
    queries: Range<usize>,
    paged_segments: Range<usize>,
    cost: usize,
}

/// Merges the partial results of some queries of a split task.
pub struct Merge {
    /// The split task's first part, as an index of [`Plan::tasks`].
    pub task: usize,
    /// Counted from the task's first.
    pub queries: Range<usize>,
    /// The task's partial results: for all its queries those of its first part, and then those of each later segment.
    pub partials: Range<usize>,
}

#[derive(Default)]
pub struct Plan {
    bands: Vec<Band>,
    /// Whole tasks, and the parts of those that were split.
    pub tasks: Vec<Task>,
    split: Vec<Merge>,
    /// They run once the tasks are done.
    pub merges: Vec<Merge>,
}

impl Plan {
    pub fn make(&mut self, context: &Context, threads: usize) {
        let heads = context.pages.shape.kv_heads;
        let total = heads * context.order().iter().map(|span| Work::of(context, span).cost_if_joined()).sum::<usize>();
        let largest = if threads == 1 { usize::MAX } else { (total / (TASKS_PER_THREAD * threads)).max(1) };
        // A segment is never split, so with few segments for the threads, the queries have to be.
        let band_queries = (total / threads).clamp(READ_QUERIES, TASK_QUERIES);
        self.form_bands(context, band_queries, largest);

        self.tasks.clear();
        self.split.clear();
        // By head first, so that the shares of the threads are alike.
        for head in 0..heads {
            (0..self.bands.len()).for_each(|band| self.add_tasks(context, head, band, largest));
        }

        let merged_queries: usize = self.split.iter().map(|split| split.queries.len()).sum();
        let grain = (merged_queries / (TASKS_PER_THREAD * threads)).max(1);
        self.merges.clear();
        for Merge { task, queries, partials } in &self.split {
            let merge = |queries| Merge { task: *task, queries, partials: partials.clone() };
            self.merges.extend(pieces(queries.clone(), grain).map(merge));
        }
    }

    /// Joins neighbouring spans that share segments, and cuts long ones.
    fn form_bands(&mut self, context: &Context, band_queries: usize, largest: usize) {
        self.bands.clear();
        for (index, span) in context.order().iter().enumerate() {
            let work = Work::of(context, span);
            // Spans that are mostly their own make better tasks apart than split by segment.
            let gains = |band: &Band| 2 * work.shared >= work.segments || band.cost + work.cost_if_joined() <= largest;
            let takes_span = |band: &&mut Band| band.queries.len() + work.queries.len() <= band_queries && gains(band);
            if let Some(band) = self.bands.last_mut().filter(|_| work.shared > 0).filter(takes_span) {
                let (earlier, own) = (&band.paged_segments, &work.paged_segments);
                band.paged_segments = earlier.start.min(own.start)..earlier.end.max(own.end);
                (band.spans.end, band.queries.end) = (index + 1, work.queries.end);
                band.cost += work.cost_if_joined();
                continue;
            }
            self.bands.extend(pieces(work.queries.clone(), band_queries).map(|queries| {
                let paged_segments = covering(&context.visible(span, queries.clone()), SEGMENT_TOKENS);
                let cost = (work.packed_segments + paged_segments.len()) * queries.len().max(READ_QUERIES);
                Band { spans: index..index + 1, queries, paged_segments, cost }
            }));
        }
    }

    /// Adds a band's task for `head`, in parts if it costs more than `largest`.
    fn add_tasks(&mut self, context: &Context, head: usize, band: usize, largest: usize) {
        let Band { spans, queries, paged_segments, cost } = &self.bands[band];
        let packed_segments = context.packed_length(&context.order()[spans.start], head).div_ceil(SEGMENT_TOKENS);
        let segments = packed_segments + paged_segments.len();
        let task = |segments, output| Task {
            head,
            spans: spans.clone(),
            queries: queries.clone(),
            segments,
            packed_segments,
            first_paged_segment: paged_segments.start,
            output,
        };
        let part_segments = segments.div_ceil(cost.div_ceil(largest));
        let first = self.split.last().map_or(0, |split| split.partials.end);
        let partials_before = |segment: usize| first + (1 + segment - part_segments) * queries.len();
        if part_segments == segments || partials_before(segments) > MAX_PARTIALS {
            return self.tasks.push(task(0..segments, Output::Whole));
        }
        let partials = first..partials_before(segments);
        self.split.push(Merge { task: self.tasks.len(), queries: 0..queries.len(), partials });
        self.tasks.push(task(0..part_segments, Output::Merged(first)));
        let later = |part: Range<usize>| task(part.clone(), Output::BySegment(partials_before(part.start)));
        self.tasks.extend(pieces(part_segments..segments, part_segments).map(later));
    }
}

/// What a span asks of an average KV head.
struct Work {
    queries: Range<usize>,
    packed_segments: usize,
    paged_segments: Range<usize>,
    /// Of both kinds.
    segments: usize,
    /// How many of them the span before it reads too.
    shared: usize,
}

impl Work {
    fn of(context: &Context, span: &OrderedSpan) -> Self {
        let (queries, heads) = (context.queries(span), context.pages.shape.kv_heads);
        let packed_keys: usize = (0..heads).map(|head| context.packed_length(span, head)).sum();
        let packed_segments = packed_keys.div_ceil(heads * SEGMENT_TOKENS);
        let paged_segments = covering(&context.visible(span, queries.clone()), SEGMENT_TOKENS);
        let shared = span.shared.as_ref().map_or(0, |shared| packed_segments + overlap(shared, &paged_segments).len());
        Self { queries, packed_segments, segments: packed_segments + paged_segments.len(), paged_segments, shared }
    }

    fn cost_if_joined(&self) -> usize {
        self.shared * self.queries.len() + (self.segments - self.shared) * self.queries.len().max(READ_QUERIES)
    }
}

/// `range` in pieces of `length`, of which the last may be shorter.
pub fn pieces(range: Range<usize>, length: usize) -> impl Iterator<Item = Range<usize>> {
    range.clone().step_by(length).map(move |start| start..range.end.min(start + length))
}
