//! What one call of attention reads.

use std::ops::Range;
use std::sync::RwLockReadGuard;

use super::super::batch::{LoadedBatch, LoadedGroup};
use super::super::pages::Pages;
use super::sharing::OrderedSpan;
use crate::{AttentionLayer, DeviceOps, Mask, PAGE_TOKENS, Span};

/// The *queries* of a KV head are numbered through the spans in [`order`](Self::order), then through a span's rows, and
/// then through the query heads that read the KV head.
pub struct Context<'a> {
    pub rows: usize,
    group: &'a LoadedGroup,
    pub pages: &'a Pages,
    pub layer: usize,
    pub mask: Mask,
    pub score_divisor: f32,
    pub sinks: Option<&'a [f32]>,
    /// That of the rows that hold the queries.
    pub width: usize,
    /// The query heads that read one KV head.
    pub queries_per_row: usize,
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
            group,
            pages,
            layer: layer.layer,
            mask: group.within_window(mask),
            score_divisor: layer.score_divisor,
            sinks: layer.sinks.as_deref(),
            width: layer.row_width(pages.shape),
            queries_per_row: pages.shape.query_heads / pages.shape.kv_heads,
            _held: pages.store.slabs.share(group.visible_pages.iter().copied()),
        }
    }

    pub(super) fn span(&self, index: usize) -> &'a Span {
        &self.group.tables.spans[index]
    }

    /// All spans, with those that share pages next to each other.
    pub(super) fn order(&self) -> &'a [OrderedSpan] {
        &self.group.sharing.order
    }

    /// The KV tile of `head` in the page at `index` of the span's table.
    pub(super) fn kv_tile(&self, span: &Span, index: usize, head: usize) -> &[u8] {
        assert!(index >= self.group.first_visible_slot(span) / PAGE_TOKENS, "a page lies behind the window");
        // SAFETY: `self` holds every page within the window, and attention writes none.
        unsafe { self.pages.store.kv_tiles(self.group.tables.table(span)[index], self.layer, head..head + 1) }
    }

    pub(super) fn queries(&self, ordered: &OrderedSpan) -> Range<usize> {
        ordered.rows.start * self.queries_per_row..ordered.rows.end * self.queries_per_row
    }

    /// The row of one of a span's queries.
    pub(super) fn row(&self, ordered: &OrderedSpan, query: usize) -> usize {
        self.span(ordered.span).rows.start + query / self.queries_per_row - ordered.rows.start
    }

    /// The slots that any of these queries of a span sees.
    pub(super) fn visible(&self, ordered: &OrderedSpan, queries: Range<usize>) -> Range<usize> {
        let span = self.span(ordered.span);
        let slot = |query: usize| span.first_slot + self.row(ordered, query) - span.rows.start;
        let seen_by = |query: usize| self.mask.visible(slot(query), span.slots().end);
        seen_by(queries.start).start..seen_by(queries.end - 1).end
    }

    /// How many keys `head` has in the span's packed prefix.
    pub(super) fn packed_length(&self, ordered: &OrderedSpan, head: usize) -> usize {
        self.span(ordered.span).packed.map_or(0, |prefix| self.pages.packed_kv_tiles(prefix.id, self.layer, head).1)
    }
}
