//! A step's batch, as the operations read it.

use std::ops::Range;

use super::attention::Sharing;
use crate::state::StateSpan;
use crate::{Batch, GroupTables, KvGroup, Mask, PAGE_TOKENS, PageId, Probe, Span};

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
    pub(super) tokens: Vec<u32>,
    pub(super) positions: Vec<usize>,
    pub(super) outputs: Vec<usize>,
    pub(super) probes: Vec<Probe>,
    pub(super) groups: Vec<LoadedGroup>,
    pub(super) states: Vec<StateSpan>,
}

#[derive(Default)]
pub(super) struct LoadedGroup {
    pub tables: GroupTables,
    pub window: Option<usize>,
    /// Every row is in exactly one. Their pages rise.
    pub by_page: Vec<PageRows>,
    /// The pages that any row may see, rising.
    pub visible_pages: Vec<PageId>,
    pub sharing: Sharing,
}

impl LoadedBatch {
    pub(super) fn new(groups: &[KvGroup]) -> Self {
        let groups = groups.iter().map(|group| LoadedGroup { window: group.window, ..LoadedGroup::default() });
        Self { groups: groups.collect(), ..Self::default() }
    }

    pub(super) fn load(&mut self, batch: &Batch) {
        self.tokens.clone_from(&batch.tokens);
        self.outputs.clone_from(&batch.outputs);
        self.probes.clone_from(&batch.probes);
        self.states.clone_from(&batch.states);
        self.positions.clear();
        self.positions.extend(batch.spans().iter().flat_map(|span| span.positions()));
        for (index, group) in self.groups.iter_mut().enumerate() {
            group.load(batch.groups.get(index).unwrap_or(&GroupTables::default()), batch.tokens.len());
        }
    }

    /// The first group's spans, which cover the rows in order.
    pub(super) fn spans(&self) -> &[Span] {
        self.groups.first().map_or(&[], |group| &group.tables.spans)
    }
}

impl LoadedGroup {
    /// `mask`, cut to the group's window.
    pub fn within_window(&self, mask: Mask) -> Mask {
        Mask { behind: mask.behind.min(Mask::causal_within(self.window).behind), ..mask }
    }

    /// The first slot that any row of `span` may see.
    pub fn first_visible_slot(&self, span: &Span) -> usize {
        self.within_window(Mask::CAUSAL).visible(span.first_slot, span.slots().end).start
    }

    /// Also checks what keeps threads from writing to the same place.
    fn load(&mut self, tables: &GroupTables, tokens: usize) {
        self.tables.spans.clone_from(&tables.spans);
        self.tables.pages.clone_from(&tables.pages);
        self.by_page.clear();
        self.visible_pages.clear();
        let mut row = 0;
        for span in &tables.spans {
            assert_eq!(span.rows.start, row, "the spans do not follow each other");
            let first_seen = self.first_visible_slot(span);
            self.visible_pages.extend(&tables.table(span)[first_seen / PAGE_TOKENS..]);
            while row < span.rows.end {
                let slot = span.first_slot + row - span.rows.start;
                let (page, first_token) = (tables.table(span)[slot / PAGE_TOKENS], slot % PAGE_TOKENS);
                let end = span.rows.end.min(row + PAGE_TOKENS - first_token);
                self.by_page.push(PageRows { rows: row..end, page, first_token });
                row = end;
            }
        }
        assert_eq!(row, tokens, "the spans do not cover the tokens");
        self.visible_pages.sort_unstable();
        self.visible_pages.dedup();
        self.by_page.sort_unstable_by_key(|rows| rows.page);
        assert!(self.by_page.is_sorted_by(|a, b| a.page < b.page), "a page is written twice in one step");
        let mut sharing = std::mem::take(&mut self.sharing);
        sharing.find(tables, |span| self.first_visible_slot(span));
        self.sharing = sharing;
    }
}
