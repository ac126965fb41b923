//! Which pages of a window group outlast the window.
//!
//! Any sequence can find a page while another holds it. Once the last window has passed it, it is freed and reaches no
//! lower tier, unless it lies in a window that is kept: before a position at which some sequence resumed, ended or was
//! told that others will resume, or before one of the intervals.

use rekindle_kernels::NO_PAGE;

use super::PageGroup;
use crate::pool::SlabPool;
use crate::tiers::Reason;
use crate::{GroupKind, PageTable};

impl PageGroup {
    /// Releases the pages that lie wholly behind the window of the table's next token.
    pub(super) fn slide(&mut self, pool: &mut SlabPool, table: &mut PageTable) {
        while table.first < self.kind.pages_before(table.computed()).start {
            self.keep_if_wanted(pool, table, table.first, Reason::Computed);
            self.release(pool, std::mem::replace(&mut table.pages[table.first], NO_PAGE));
            table.first += 1;
        }
    }

    /// Keeps the window of a table that is closing, whose last page holds `tail`: a reply is continued, and a preempted
    /// sequence returns.
    pub(super) fn keep_last_window(&mut self, pool: &mut SlabPool, table: &mut PageTable, tail: &[u32]) {
        if self.kind == GroupKind::Full {
            return;
        }
        if table.private == 0 {
            table.keep_window(table.public);
        }
        (table.first..table.pages.len()).for_each(|depth| self.keep_if_wanted(pool, table, depth, Reason::Computed));
        // The tail may be listed only as the start of another sequence's page.
        let with_tail = self.closest(table.parent, tail).filter(|found| found.shared == tail.len());
        with_tail.into_iter().for_each(|found| self.kept.insert(found.page));
    }

    /// Keeps the table's page at `depth` if it lies in a window that is kept, and stores it once it is full.
    pub(super) fn keep_if_wanted(&mut self, pool: &mut SlabPool, table: &PageTable, depth: usize, reason: Reason) {
        let page = table.pages[depth];
        let Some(is_full) = self.index.content(page).map(|content| content.tokens.is_full()) else { return };
        // Few come back to an interval, so its window takes the device's memory only if it has nowhere else to go.
        let at_interval = self.kind.is_in_interval_window(depth);
        if table.kept.contains(&depth) || (at_interval && self.tiers.is_none()) {
            self.kept.insert(page);
        }
        if is_full
            && (at_interval || self.kept.contains(page))
            && table.may_leave_device()
            && self.kept.record_stored(page, table.owner_id())
        {
            self.share_ownership(table, depth);
            self.save_listed(pool, table, depth, reason);
        }
    }
}
