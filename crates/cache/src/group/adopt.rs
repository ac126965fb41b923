//! Stores a page again when a sequence reuses it from another owner. In a store that owner's entry serves only that
//! owner, and goes when it is erased.

use super::PageGroup;
use crate::PageTable;
use crate::pool::SlabPool;
use crate::tiers::Reason;

impl PageGroup {
    /// Stores the table's full page at `depth` under the table's own name, unless that has been done.
    pub(super) fn adopt(&mut self, pool: &mut SlabPool, table: &PageTable, depth: usize) {
        if self.share_ownership(table, depth) {
            self.save_listed(pool, table, depth, Reason::Computed);
        }
    }

    /// Makes the page at `depth` the table's too, and returns whether it was only other owners'.
    pub(super) fn share_ownership(&mut self, table: &PageTable, depth: usize) -> bool {
        let is_foreign = self.index.is_foreign(table.pages[depth], table.owner_id()) && table.may_leave_device();
        if is_foreign {
            self.index.add_owner(table.pages[depth], table.owner_id());
        }
        is_foreign
    }

    /// Whether the table's `tail` is the start of a page that only other owners have stored.
    pub(super) fn starts_foreign_page(&self, table: &PageTable, tail: &[u32]) -> bool {
        let longer = self.closest(table.parent, tail).filter(|longer| longer.shared == tail.len());
        longer.is_some_and(|longer| self.index.is_foreign(longer.page, table.owner_id()))
    }
}
