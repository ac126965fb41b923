//! One sequence's pages in one group.

use std::collections::BTreeSet;

use rekindle_kernels::PageId;

use crate::pending::Pending;
use crate::tier::Stamp;
use crate::{GroupKind, Hits, Key, Owner, OwnerId, Tier};

/// For each page that arrived, in order: its tier, and how many of the sequence's tokens are there with it.
pub(crate) type Arrivals = Vec<(Tier, usize)>;

pub(crate) type Loading = Pending<Arrivals>;

pub struct PageTable {
    pub(crate) group: usize,
    pub(crate) kind: GroupKind,
    pub(crate) pages: Vec<PageId>,
    /// The depth of the first page that it holds.
    pub(crate) first: usize,
    /// The tokens that were loaded or committed, and those after them that the cache is not to know of.
    pub(crate) public: usize,
    pub(crate) private: usize,
    pub(crate) root: Key,
    /// The key of its last full page, or its root.
    pub(crate) parent: Key,
    /// In a window group, the depths of the pages that stay cached when the window has passed them.
    pub(crate) kept: BTreeSet<usize>,
    pub(crate) owner: Option<Owner>,
    pub(crate) hits: Hits,
    pub(crate) opened: Stamp,
    pub(crate) loading: Option<Loading>,
}

impl PageTable {
    pub fn kind(&self) -> GroupKind {
        self.kind
    }

    /// By depth, with [`NO_PAGE`](rekindle_kernels::NO_PAGE) before the first that it needs.
    pub fn pages(&self) -> &[PageId] {
        &self.pages
    }

    /// The pages that it holds.
    pub fn held(&self) -> &[PageId] {
        &self.pages[self.first..]
    }

    /// How many of the sequence's tokens this group is done with.
    pub fn computed(&self) -> usize {
        self.public + self.private
    }

    pub(crate) fn keep_window(&mut self, position: usize) {
        if self.kind != GroupKind::Full {
            self.kept.extend(self.kind.pages_before(position));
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
        self.owner.as_ref().is_none_or(Owner::may_leave_device)
    }
}
