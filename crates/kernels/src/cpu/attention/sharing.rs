//! Puts the spans that read the same segments next to each other, once for each batch.

use std::ops::Range;

use super::products::{SEGMENT_PAGES, SEGMENT_TOKENS};
use crate::shared_prefix::SharedPrefixes;
use crate::{GroupTables, PAGE_TOKENS, Span};

/// A span in the order of attention.
pub struct OrderedSpan {
    pub span: usize,
    /// Its rows, counted through the spans in this order.
    pub rows: Range<usize>,
    /// The segments in which it has the same pages as the span before it. They lie before the rows of both, and wholly
    /// within any window. If it is set, the two also have the same packed prefix, or none.
    pub shared: Option<Range<usize>>,
}

#[derive(Default)]
pub struct Sharing {
    pub order: Vec<OrderedSpan>,
    prefixes: SharedPrefixes,
    /// The page tables without the segments that reach behind a window, whose pages may be gone.
    within_window: GroupTables,
}

impl Sharing {
    pub fn find(&mut self, tables: &GroupTables, first_visible_slot: impl Fn(&Span) -> usize) {
        let first_segment = |span: usize| first_visible_slot(&tables.spans[span]).div_ceil(SEGMENT_TOKENS);
        self.within_window.spans.clone_from(&tables.spans);
        self.within_window.pages.clone_from(&tables.pages);
        for (index, Span { pages, .. }) in self.within_window.spans.iter_mut().enumerate() {
            pages.start = pages.end.min(pages.start + first_segment(index) * SEGMENT_PAGES);
        }
        let pages_before_rows = |span: usize| {
            Some((tables.spans[span].first_slot / PAGE_TOKENS).saturating_sub(first_segment(span) * SEGMENT_PAGES))
        };
        self.prefixes.find(&self.within_window, pages_before_rows, |pages| pages - pages % SEGMENT_PAGES);

        let mut rows = 0..0;
        self.order.clear();
        self.order.extend(self.prefixes.order.iter().map(|&span| {
            rows = rows.end..rows.end + tables.spans[span].rows.len();
            OrderedSpan { span, rows: rows.clone(), shared: None }
        }));
        // A longer prefix comes after the one that it extends, and so overwrites it.
        for prefix in &self.prefixes.prefixes {
            for index in prefix.spans.start + 1..prefix.spans.end {
                let [before, first] = [index - 1, index].map(|index| first_segment(self.order[index].span));
                // The same pages at another depth are other keys.
                let segments = if before == first { prefix.pages / SEGMENT_PAGES } else { 0 };
                self.order[index].shared = Some(first..first + segments);
            }
        }
    }
}
