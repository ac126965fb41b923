//! A step's batch, as the operations read it.

use std::ops::Range;

use crate::{Batch, PAGE_TOKENS, PageId};

/// Rows that follow each other within one page.
pub(super) struct PageRows {
    pub rows: Range<usize>,
    pub page: PageId,
    /// The place of the first row in the page.
    pub first_token: usize,
}

/// A [`Batch`], and what follows from it for each row. It grows to the largest batch, and is then reused.
#[derive(Default)]
pub struct LoadedBatch {
    pub(super) batch: Batch,
    pub(super) positions: Vec<usize>,
    /// Every row is in exactly one, and no two have the same page.
    pub(super) by_page: Vec<PageRows>,
    /// The pages of all spans, each once.
    pub(super) distinct_pages: Vec<PageId>,
}

impl LoadedBatch {
    /// Also checks what keeps threads from writing to the same place.
    pub(super) fn load(&mut self, batch: &Batch) {
        self.batch.tokens.clone_from(&batch.tokens);
        self.batch.groups.clone_from(&batch.groups);
        let tables = &batch.groups[0];
        self.batch.outputs.clone_from(&batch.outputs);
        self.batch.probes.clone_from(&batch.probes);
        self.distinct_pages.clone_from(&tables.pages);
        self.distinct_pages.sort_unstable();
        self.distinct_pages.dedup();
        self.positions.clear();
        self.by_page.clear();
        for span in &tables.spans {
            assert_eq!(span.rows.start, self.positions.len(), "the spans do not follow each other");
            self.positions.extend(span.positions());
            let mut row = span.rows.start;
            while row < span.rows.end {
                let slot = span.first_slot + row - span.rows.start;
                let (page, first_token) = (tables.table(span)[slot / PAGE_TOKENS], slot % PAGE_TOKENS);
                let end = span.rows.end.min(row + PAGE_TOKENS - first_token);
                self.by_page.push(PageRows { rows: row..end, page, first_token });
                row = end;
            }
        }
        assert_eq!(self.positions.len(), batch.tokens.len(), "the spans do not cover the tokens");
        self.by_page.sort_unstable_by_key(|rows| rows.page);
        assert!(self.by_page.is_sorted_by(|a, b| a.page < b.page), "a page is written twice in one step");
    }
}
