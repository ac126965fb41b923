//! A sequence as the cache sees it: what it asks for, and the pages that it has in all groups.

use std::collections::BTreeSet;

use rekindle_kernels::PAGE_TOKENS;

use crate::kind::Reach;
use crate::pending::Pending;
use crate::state::{Purpose, SequenceState};
use crate::{Hits, Key, Owner, PageTable};

/// A sequence that wants pages, with as much of its start in them as is cached.
#[derive(Clone, Copy)]
pub struct Lookup<'a> {
    /// The first group's root, narrowed by all else that the KV depends on.
    pub root: Key,
    pub tokens: &'a [u32],
    /// So many of them need not be computed if they are cached. It is less than all.
    pub reusable: usize,
    /// Owns the pages that the sequence adds to the cache.
    pub owner: Option<&'a Owner>,
    /// Whether it wants pages in the optional group too.
    pub with_optional: bool,
    /// The KV of so many first tokens is copied in, not computed: in a window group only that of their last window.
    pub imported: usize,
    /// Full groups have no pages for so many of those, since a packed prefix holds them. It is whole pages.
    pub packed: usize,
    /// The positions at which later sequences are expected to resume, so that their windows and snapshots are kept.
    /// For each that the sequence does not compute, it renews the last snapshot before it.
    pub resume_points: &'a BTreeSet<usize>,
    /// The same where other sequences are known to resume. Their snapshots are not evicted while this one runs.
    pub forks: &'a BTreeSet<usize>,
    /// So many first tokens, such as a system prompt's or a document's, have a snapshot that other sequences use too.
    pub common: usize,
    /// Whether a later sequence may go on from where this one ends, so that its last state is worth a snapshot.
    pub is_continued: bool,
    pub retry: Retry,
}

impl<'a> Lookup<'a> {
    /// For `tokens` of which all but the last are reusable.
    pub fn new(root: Key, tokens: &'a [u32]) -> Self {
        static NO_POINTS: BTreeSet<usize> = BTreeSet::new();
        Self {
            root,
            tokens,
            reusable: tokens.len() - 1,
            owner: None,
            with_optional: false,
            imported: 0,
            packed: 0,
            resume_points: &NO_POINTS,
            forks: &NO_POINTS,
            common: 0,
            is_continued: true,
            retry: Retry::default(),
        }
    }

    pub(super) fn limit(&self) -> usize {
        self.retry.limit.map_or(self.reusable, |limit| limit.min(self.reusable))
    }
}

/// What an attempt to load a sequence has learnt for the next. Attempts end, since `limit` only falls, and the lower
/// tiers are searched once for each.
#[derive(Debug, Clone, Copy, Default)]
pub struct Retry {
    /// Some group cannot supply more than so many tokens.
    pub(super) limit: Option<usize>,
    /// What the lower tiers were found to have.
    pub(super) found: Option<Reach>,
}

/// One sequence's pages in all groups. Hand them back with [`CacheManager::close`](crate::CacheManager::close).
#[must_use = "pages that are dropped leak"]
pub struct SequencePages {
    /// By group.
    pub(super) tables: Vec<PageTable>,
    /// How many of them are not optional.
    pub(super) required: usize,
    pub(super) state: Option<SequenceState>,
    /// The position up to which the tables are to be filled from the cache.
    pub(super) goal: usize,
    pub(super) search: Option<Pending<Reach>>,
}

impl SequencePages {
    /// Those of the groups that are not optional.
    pub fn tables(&self) -> &[PageTable] {
        &self.tables[..self.required]
    }

    /// Once loaded, it never has fewer tokens than the others.
    pub fn optional(&self) -> Option<&PageTable> {
        self.tables.get(self.required)
    }

    pub fn state(&self) -> Option<&SequenceState> {
        self.state.as_ref()
    }

    /// The position from which the sequence goes on.
    pub fn computed(&self) -> usize {
        let state = self.state().map(SequenceState::computed);
        self.tables().iter().map(PageTable::computed).chain(state).min().unwrap_or(0)
    }

    /// Whether others have all that it will leave them of its first `tokens`. A state that was loaded or imported becomes
    /// a snapshot only in the next step.
    pub fn has_passed(&self, tokens: usize) -> bool {
        self.computed() >= tokens && self.state().is_none_or(|state| !state.wanted.contains_key(&tokens))
    }

    /// The position up to which every group has pages.
    pub fn reserved(&self) -> usize {
        self.tables.iter().map(|table| table.pages.len()).min().unwrap_or(0) * PAGE_TOKENS
    }

    /// Where the tokens that it did not compute came from, by the group that the device had least of.
    pub fn hits(&self) -> Hits {
        let hits = self.tables().iter().map(|table| table.hits).chain(self.state().and_then(SequenceState::hits));
        hits.min_by_key(|hits| (hits.total(), hits.device, hits.host, hits.disk)).unwrap_or_default()
    }

    /// Adds one of the [`Lookup::resume_points`]. It has no effect on what a window or a state has passed.
    pub fn add_resume_point(&mut self, position: usize) {
        self.keep(position, Purpose::Likely);
    }

    /// The same for one of the [`Lookup::forks`].
    pub fn add_fork(&mut self, position: usize) {
        self.keep(position, Purpose::Fork);
    }

    /// Takes the unconfirmed tokens from `position` on out of the recurrent state, before the sequence is closed.
    pub fn roll_back_state(&mut self, position: usize) {
        if let Some(state) = &mut self.state {
            state.computed = state.computed.min(position.max(state.confirmed));
            state.public = state.public.min(state.computed);
        }
    }

    fn keep(&mut self, position: usize, purpose: Purpose) {
        self.tables.iter_mut().for_each(|table| table.keep_window(position));
        self.state.iter_mut().for_each(|state| state.want(position, purpose));
    }

    pub(super) fn is_loading(&self) -> bool {
        self.tables.iter().any(|table| table.loading.is_some())
            || self.state().is_some_and(|state| state.loading.is_some())
    }

    /// Makes its load end early, with the pages that have arrived.
    pub fn cancel_load(&self) {
        self.search.iter().for_each(Pending::cancel);
        self.tables.iter().filter_map(|table| table.loading.as_ref()).for_each(Pending::cancel);
        self.state.iter().filter_map(|state| state.loading.as_ref()).for_each(Pending::cancel);
    }
}
