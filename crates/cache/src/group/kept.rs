//! The pages of a window group that outlast the window.

use std::collections::{BTreeMap, BTreeSet};

use rekindle_kernels::PageId;

use crate::OwnerId;

#[derive(Default)]
pub(super) struct KeptPages {
    on_device: BTreeSet<PageId>,
    /// Under whose names each full page has gone to the lower tiers.
    stored: BTreeMap<PageId, Vec<Option<OwnerId>>>,
}

impl KeptPages {
    pub fn contains(&self, page: PageId) -> bool {
        self.on_device.contains(&page)
    }

    pub fn insert(&mut self, page: PageId) {
        self.on_device.insert(page);
    }

    /// For when the page `to` takes over the tokens of the page `from`.
    pub fn pass_on(&mut self, from: PageId, to: PageId) {
        if self.on_device.remove(&from) {
            self.on_device.insert(to);
        }
    }

    pub fn forget(&mut self, page: PageId) {
        self.on_device.remove(&page);
        self.stored.remove(&page);
    }

    /// Returns whether `owner`'s sequences could not yet find the page in a store.
    pub fn record_stored(&mut self, page: PageId, owner: Option<OwnerId>) -> bool {
        let names = self.stored.entry(page).or_default();
        let is_new = !names.contains(&None) && !names.contains(&owner);
        names.extend(is_new.then_some(owner));
        is_new
    }
}
