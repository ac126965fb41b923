//! One sequence's pages.

use rekindle_kernels::PageId;

use crate::tiers::{Loading, Stamp};
use crate::{Hits, Key, Owner, OwnerId};

/// One sequence's pages in one group. Hand it back with [`PageGroup::close`](crate::PageGroup::close).
#[must_use = "a table that is dropped leaks its pages"]
pub struct PageTable {
    pub(crate) pages: Vec<PageId>,
    /// The tokens that were loaded or committed, and those after them that the cache is not to know of.
    pub(crate) public: usize,
    pub(crate) private: usize,
    /// The key of its last full page, or its root.
    pub(crate) parent: Key,
    pub(crate) owner: Option<Owner>,
    pub(crate) hits: Hits,
    pub(crate) opened: Stamp,
    pub(crate) loading: Option<Loading>,
}

impl PageTable {
    pub fn pages(&self) -> &[PageId] {
        &self.pages
    }

    /// Gives `owner` the pages that this table adds to the cache. It must be set before the table's load starts.
    pub fn set_owner(&mut self, owner: Option<Owner>) {
        self.owner = owner;
    }

    /// How many of the sequence's tokens have their KV in these pages.
    pub fn computed(&self) -> usize {
        self.public + self.private
    }

    /// Records that it has computed `tokens` tokens, without offering the new ones for reuse. Nothing can be committed
    /// after a private token.
    pub fn keep_private(&mut self, tokens: usize) {
        self.private = tokens - self.public;
    }

    /// Where the tokens that it did not compute came from.
    pub fn hits(&self) -> Hits {
        self.hits
    }

    /// Lower tiers are writing to its pages. Until that ends it can be neither computed nor closed.
    pub fn is_loading(&self) -> bool {
        self.loading.is_some()
    }

    /// Makes its load end early, with the pages that have arrived.
    pub fn cancel_load(&self) {
        if let Some(loading) = &self.loading {
            loading.cancel();
        }
    }

    pub(crate) fn owner_id(&self) -> Option<OwnerId> {
        self.owner.as_ref().map(Owner::id)
    }

    /// Whether other sequences may find its new pages.
    pub(crate) fn may_publish(&self) -> bool {
        !self.owner.as_ref().is_some_and(Owner::is_erased)
    }

    pub(crate) fn may_leave_device(&self) -> bool {
        self.may_publish() && !self.owner.as_ref().is_some_and(Owner::is_device_only)
    }
}
