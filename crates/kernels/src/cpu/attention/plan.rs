//! Cuts attention into tasks. How it is cut changes no bit of the result.

use std::ops::Range;
use std::sync::RwLockReadGuard;

use super::super::batch::LoadedBatch;
use super::super::pages::Pages;
use crate::{AttentionLayer, DeviceOps, GroupTables, Mask, PAGE_TOKENS, Span};

/// The pages in a *segment*: the keys that share one softmax maximum. Segments are fixed by position.
pub const SEGMENT_PAGES: usize = 4;
pub const SEGMENT_TOKENS: usize = SEGMENT_PAGES * PAGE_TOKENS;

/// About how many queries pass over a segment while it is in cache. Whole tiles for every instruction set.
const TASK_QUERIES: usize = 96;
/// A task is split if it alone is more than one part in this many of a thread's work.
const TASKS_PER_THREAD: usize = 6;
/// The most results of one query over one segment that may wait to be merged.
pub const MAX_PARTIALS: usize = 1 << 16;

/// What one call of attention reads.
pub struct Context<'a> {
    pub rows: usize,
    /// Those of the layer's group.
    pub tables: &'a GroupTables,
    pub pages: &'a Pages,
    pub layer: usize,
    pub mask: Mask,
    pub score_divisor: f32,
    pub sinks: Option<&'a [f32]>,
    /// That of the rows that hold the queries.
    pub width: usize,
    _held: Vec<RwLockReadGuard<'a, ()>>,
}

impl<'a> Context<'a> {
    /// It locks only the pages within the group's window, and `mask` is cut to that.
    pub fn new<B: DeviceOps<Vector = Vec<f32>>>(
        batch: &'a LoadedBatch,
        pages: &'a Pages,
        layer: &'a AttentionLayer<B>,
        mask: Mask,
    ) -> Self {
        let group = &batch.groups[layer.group];
        Self {
            rows: batch.tokens.len(),
            tables: &group.tables,
            pages,
            layer: layer.layer,
            mask: group.within_window(mask),
            score_divisor: layer.score_divisor,
            sinks: layer.sinks.as_deref(),
            width: layer.row_width(pages.shape),
            _held: pages.store.slabs.share(group.visible_pages.iter().copied()),
        }
    }

    /// The KV tile of `head` in the page at `index` of the span's table.
    pub(super) fn kv_tile(&self, span: &Span, index: usize, head: usize) -> &[u8] {
        assert!(index >= self.mask.visible(span.first_slot, 0).start / PAGE_TOKENS, "a page lies behind the window");
        // SAFETY: `self` holds every page that the mask lets a row see, and attention writes none.
        unsafe { self.pages.store.kv_tiles(self.tables.table(span)[index], self.layer, head..head + 1) }
    }

    /// The query heads that read one KV head.
    pub fn group(&self) -> usize {
        self.pages.shape.query_heads / self.pages.shape.kv_heads
    }

    /// The slots that any of these rows of `span` sees.
    pub fn visible(&self, span: &Span, rows: Range<usize>) -> Range<usize> {
        let seen_by = |row: usize| self.mask.visible(span.first_slot + row - span.rows.start, span.slots().end);
        seen_by(rows.start).start..seen_by(rows.end - 1).end
    }
}

/// Some rows of a span, with all their query heads that read one KV head, over some segments.
#[derive(Clone)]
pub struct Task {
    pub span: usize,
    pub head: usize,
    pub rows: Range<usize>,
    /// Counted from the first segment that the rows see. Those of the packed prefix come first.
    pub segments: Range<usize>,
    packed_segments: usize,
    /// For a split task and its parts, the index of the first partial result.
    pub partials: Option<usize>,
}

/// The keys and values of one segment.
#[derive(Default)]
pub struct Segment<'a> {
    /// `None` where the task sees nothing.
    pub kv_tiles: [Option<&'a [u8]>; SEGMENT_PAGES],
    /// The slot of its first key, or in a packed prefix that key's index.
    pub first: usize,
    /// The length of the packed prefix, if it lies in one.
    pub packed: Option<usize>,
}

impl Task {
    pub fn queries(&self, context: &Context) -> usize {
        self.rows.len() * context.group()
    }

    pub fn segment<'a>(&self, context: &'a Context, index: usize) -> Segment<'a> {
        let (span, pages) = (&context.tables.spans[self.span], context.pages);
        if let Some(prefix) = span.packed.filter(|_| index < self.packed_segments) {
            let (bytes, length) = pages.packed_kv_tiles(prefix.id, context.layer, self.head);
            let mut kv_tiles = bytes.chunks_exact(pages.kv_tile.bytes()).skip(index * SEGMENT_PAGES);
            let kv_tiles = std::array::from_fn(|_| kv_tiles.next());
            return Segment { kv_tiles, first: index * SEGMENT_TOKENS, packed: Some(length) };
        }
        let slots = context.visible(span, self.rows.clone());
        let index = slots.start / SEGMENT_TOKENS + index - self.packed_segments;
        let kv_tiles = std::array::from_fn(|offset| {
            let page = index * SEGMENT_PAGES + offset;
            let seen = covering(&slots, PAGE_TOKENS).contains(&page);
            seen.then(|| context.kv_tile(span, page, self.head))
        });
        Segment { kv_tiles, first: index * SEGMENT_TOKENS, packed: None }
    }
}

/// The indices of the pieces of length `size` that `range` touches.
pub fn covering(range: &Range<usize>, size: usize) -> Range<usize> {
    range.start / size..range.end.div_ceil(size)
}

#[derive(Default)]
pub struct Plan {
    whole: Vec<Task>,
    /// What the threads run: whole tasks, and the single segments of those that were split.
    pub tasks: Vec<Task>,
    /// The tasks that were split, whose parts have to be merged afterwards.
    pub split: Vec<Task>,
}

impl Plan {
    pub fn make(&mut self, context: &Context, threads: usize) {
        self.list_whole_tasks(context);
        self.tasks.clear();
        self.split.clear();
        // Reading a key costs about as much as multiplying it with four queries.
        let cost = |task: &Task| task.segments.len() * task.queries(context).max(4);
        let largest = self.whole.iter().map(cost).sum::<usize>() / (TASKS_PER_THREAD * threads);
        let mut partials = 0;
        for task in self.whole.drain(..) {
            let (queries, segments) = (task.queries(context), task.segments.len());
            if threads == 1 || segments == 1 || cost(&task) <= largest || partials + queries * segments > MAX_PARTIALS {
                self.tasks.push(task);
                continue;
            }
            self.tasks.extend(task.segments.clone().map(|segment| Task {
                segments: segment..segment + 1,
                partials: Some(partials + segment * queries),
                ..task.clone()
            }));
            self.split.push(Task { partials: Some(partials), ..task });
            partials += queries * segments;
        }
    }

    fn list_whole_tasks(&mut self, context: &Context) {
        let task_rows = (TASK_QUERIES / context.group()).max(1);
        self.whole.clear();
        // By head first: the shares of the threads are then alike, and spans that share pages follow each other.
        for head in 0..context.pages.shape.kv_heads {
            for (index, span) in context.tables.spans.iter().enumerate() {
                let packed = span.packed.map(|prefix| context.pages.packed_kv_tiles(prefix.id, context.layer, head).1);
                let packed_segments = packed.unwrap_or(0).div_ceil(SEGMENT_TOKENS);
                for first in span.rows.clone().step_by(task_rows) {
                    let rows = first..span.rows.end.min(first + task_rows);
                    let paged_segments = covering(&context.visible(span, rows.clone()), SEGMENT_TOKENS).len();
                    let segments = 0..packed_segments + paged_segments;
                    self.whole.push(Task { span: index, head, rows, segments, packed_segments, partials: None });
                }
            }
        }
    }
}
