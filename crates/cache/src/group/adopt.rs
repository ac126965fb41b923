//! Stores a page again when a sequence reuses it from another owner. In a store that owner's entry serves only that
//! owner, and goes when it is erased.

use super::PageGroup;
use crate::PageTable;
use crate::tiers::{Reason, Save};

impl PageGroup {
    /// Stores the table's full page at `depth` under the table's own name, unless that has been done.
    pub(super) fn adopt(&mut self, table: &PageTable, depth: usize) {
        let page = table.pages[depth];
        if self.index.is_foreign(page, table.owner_id())
            && table.may_leave_device()
            && let Some(content) = self.index.content(page).cloned()
        {
            self.index.add_owner(page, table.owner_id());
            let (owner, stamp) = (table.owner.clone(), table.opened.at_depth(depth));
            self.queue(Save { page, content, owner, stamp, reason: Reason::Computed });
        }
    }

    /// Whether the table's `tail` is the start of a page that only other owners have stored.
    pub(super) fn starts_foreign_page(&self, table: &PageTable, tail: &[u32]) -> bool {
        let longer = self.index.closest(table.parent, tail).filter(|longer| longer.shared == tail.len());
        longer.is_some_and(|longer| self.index.is_foreign(longer.page, table.owner_id()))
    }
}
