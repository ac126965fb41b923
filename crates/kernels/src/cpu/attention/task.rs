//! A task of attention, and the runs of its queries that read the same keys.

use std::ops::Range;

use super::context::Context;
use super::products::{SEGMENT_PAGES, SEGMENT_TOKENS};
use super::sharing::OrderedSpan;
use crate::PAGE_TOKENS;

/// Some queries of one KV head, over some segments.
#[derive(Clone)]
pub struct Task {
    pub head: usize,
    /// Its part of [`Context::order`]. All of them have the same packed prefix, or none.
    pub spans: Range<usize>,
    pub queries: Range<usize>,
    /// Those of the packed prefix count first, and then the paged ones from `first_paged_segment` on.
    pub segments: Range<usize>,
    pub packed_segments: usize,
    pub first_paged_segment: usize,
    pub output: Output,
}

/// Where a task leaves its result. *Partial results* are counted in queries.
#[derive(Clone, Copy)]
pub enum Output {
    /// It has all segments, and writes attention's output.
    Whole,
    /// It has the first segments, and merges them into one partial result for each query, from this one on.
    Merged(usize),
    /// It has later segments, which can be merged only after the earlier ones. Each has partial results of its own.
    BySegment(usize),
}

/// Neighbouring queries of a task that read the same KV tiles in one segment.
#[derive(Default)]
pub struct Run<'a> {
    /// Counted from the task's first.
    pub queries: Range<usize>,
    /// Empty where the queries see nothing.
    pub kv_tiles: [&'a [u8]; SEGMENT_PAGES],
    /// The slot of the segment's first key, or in a packed prefix that key's index.
    pub first_key: usize,
    /// The length of the packed prefix, if the segment lies in one.
    pub packed: Option<usize>,
    /// Counted from the task's first.
    pub segment: usize,
}

impl Task {
    /// Each of its queries, with that query's span.
    pub fn each_query<'a>(&self, context: &'a Context) -> impl Iterator<Item = (&'a OrderedSpan, usize)> {
        let spans = context.order()[self.spans.clone()].iter();
        spans.flat_map(|span| overlap(&context.queries(span), &self.queries).map(move |query| (span, query)))
    }

    /// Segment by segment, so that each query meets its segments in order.
    pub fn runs<'a>(&'a self, context: &'a Context) -> impl Iterator<Item = Run<'a>> {
        let spans = &context.order()[self.spans.clone()];
        let runs = self.segments.clone().flat_map(move |index| {
            let paged = index.checked_sub(self.packed_segments).map(|index| self.first_paged_segment + index);
            let joins = move |_: &OrderedSpan, next: &OrderedSpan| {
                paged.is_none_or(|segment| next.shared.as_ref().is_some_and(|shared| shared.contains(&segment)))
            };
            spans.chunk_by(joins).map(move |spans| self.run(context, spans, index, paged))
        });
        runs.filter(|run| run.kv_tiles.iter().any(|kv_tile| !kv_tile.is_empty()))
    }

    /// That of `spans` in the segment at `index`, which is this one of the `paged` ones unless it is packed.
    fn run<'a>(&self, context: &'a Context, spans: &[OrderedSpan], index: usize, paged: Option<usize>) -> Run<'a> {
        let queries = context.queries(&spans[0]).start..context.queries(&spans[spans.len() - 1]).end;
        let (queries, span) = (overlap(&queries, &self.queries), context.span(spans[0].span));
        let (kv_tiles, first_key, packed) = match paged {
            Some(segment) => {
                let seen = match spans {
                    [alone] => covering(&context.visible(alone, queries.clone()), PAGE_TOKENS),
                    _ => 0..usize::MAX,
                };
                let kv_tile = |page| if seen.contains(&page) { context.kv_tile(span, page, self.head) } else { &[] };
                let kv_tiles = std::array::from_fn(|offset| kv_tile(segment * SEGMENT_PAGES + offset));
                (kv_tiles, segment * SEGMENT_TOKENS, None)
            }
            None => {
                let prefix = span.packed.expect("only a packed prefix has packed segments");
                let (bytes, length) = context.pages.packed_kv_tiles(prefix.id, context.layer, self.head);
                let mut kv_tiles = bytes.chunks_exact(context.pages.kv_tile.bytes()).skip(index * SEGMENT_PAGES);
                (std::array::from_fn(|_| kv_tiles.next().unwrap_or_default()), index * SEGMENT_TOKENS, Some(length))
            }
        };
        let queries = queries.start - self.queries.start..queries.end - self.queries.start;
        Run { queries, kv_tiles, first_key, packed, segment: index - self.segments.start }
    }
}

/// The indices of the pieces of length `size` that `range` touches.
pub fn covering(range: &Range<usize>, size: usize) -> Range<usize> {
    range.start / size..range.end.div_ceil(size)
}

pub fn overlap(a: &Range<usize>, b: &Range<usize>) -> Range<usize> {
    a.start.max(b.start)..a.end.min(b.end)
}
