//! Erases a text's pages from the device, and hands the rest of the work to the lower tiers.

use rekindle_kernels::PageId;

use super::{Change, PageGroup};
use crate::{Erasure, Owner, TextKeys};

impl PageGroup {
    /// Erases from the device the pages that only `owner` has, and those of the `texts` that have no owner. A sequence
    /// that holds one keeps it until it closes, but nothing finds it again. Returns what is left to do in the lower
    /// tiers, which may take long.
    pub fn erase(&mut self, owner: &Owner, texts: &[TextKeys]) -> Option<Erasure> {
        owner.mark_erased();
        self.unpin_saved();
        self.index.remove_owner(owner.id()).into_iter().for_each(|page| self.unlist(page));
        for text in texts {
            self.index.unowned(text).into_iter().for_each(|page| self.unlist(page));
        }
        let tiers = self.tiers.as_ref().filter(|_| !owner.is_device_only())?;
        Some(tiers.erasure(owner.id(), texts.to_vec()))
    }

    fn unlist(&mut self, page: PageId) {
        self.pool.hold(page);
        if let Some(content) = self.index.remove(page).filter(|content| content.tokens.is_full()) {
            self.report(|| Change::Removed(content.key()));
        }
        self.release(page);
    }
}
