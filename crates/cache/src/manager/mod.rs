//! The one owner of all groups of pages.
//!
//! A sequence is [`open`](CacheManager::open)ed and loaded. Each step then [`reserve`](CacheManager::reserve)s pages
//! for its rows, and [`commit`](CacheManager::commit)s the tokens that count. Rows beyond those, such as a rejected
//! draft's, are rolled back by leaving them out: nothing can find them, no window has moved for them, and the next step
//! overwrites them. With recurrent layers, each step also [plans its state](CacheManager::plan_state).

mod resume;
mod sequence;
mod state;

use std::collections::HashSet;
use std::ops::Range;

use rekindle_kernels::{PAGE_TOKENS, PageCopy, PageId};
pub use resume::LoadState;
pub use sequence::{Lookup, Retry, SequencePages};

use crate::group::PageGroup;
use crate::pool::{SlabPool, Taken};
use crate::{
    Change, Erasure, GroupKind, GroupSpec, Key, LowerTiers, Owner, PageTable, SequenceState, SlabLayout, TextKeys,
};

pub struct CacheManager {
    layout: SlabLayout,
    pool: SlabPool,
    groups: Vec<PageGroup>,
    roots: Vec<Key>,
    ops: Vec<PageOp>,
}

/// Where one group's pages are found and stored.
pub struct GroupStorage {
    /// Where its pages' keys start.
    pub root: Key,
    pub tiers: Option<LowerTiers>,
}

/// Work on the device that must be done, in order, before any page is next written or loaded.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum PageOp {
    Copy {
        group: usize,
        copy: PageCopy,
    },
    /// They are to hold a new state or snapshot, or their slab has come from another group, whose bytes may read as NaN.
    Zero {
        group: usize,
        pages: Range<PageId>,
    },
}

/// In units of [`SlabLayout::page_bytes`].
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Usage {
    pub total: usize,
    /// In use by sequences.
    pub held: usize,
    /// Kept for reuse until the memory is needed.
    pub idle: usize,
}

impl CacheManager {
    /// `storage` has an entry for each of the layout's groups.
    pub fn new(layout: SlabLayout, storage: Vec<GroupStorage>) -> Self {
        let order = |group: &GroupSpec| (group.kind.state_layers().is_some(), group.optional);
        assert!(storage.len() == layout.groups.len() && layout.groups.is_sorted_by_key(order));
        let roots = storage.iter().map(|storage| storage.root).collect();
        let group = |(id, storage): (usize, GroupStorage)| PageGroup::new(id, layout.groups[id].kind, storage.tiers);
        let groups = storage.into_iter().enumerate().map(group).collect();
        Self { pool: SlabPool::new(&layout), layout, groups, roots, ops: Vec::new() }
    }

    pub fn tiers(&self) -> impl Iterator<Item = &LowerTiers> {
        self.groups.iter().filter_map(|group| group.tiers.as_ref())
    }

    /// Reports every later change to `watcher`, except those that find it full. A router follows one chain of pages, so
    /// it hears of one group.
    pub fn watch(&mut self, watcher: flume::Sender<Change>) {
        let group = self.first_full_group().unwrap_or(0);
        self.groups[group].watcher = Some(watcher);
    }

    pub fn usage(&self) -> Usage {
        let total = self.layout.pages();
        let units = |pages: &dyn Fn(usize) -> usize| {
            let bytes = self.layout.groups.iter().enumerate().map(|(index, group)| pages(index) * group.page_bytes);
            bytes.sum::<usize>().div_ceil(self.layout.page_bytes()).min(total)
        };
        let held = units(&|group| self.pool.held(group));
        Usage { total, held, idle: units(&|group| self.pool.held(group) + self.pool.idle(group)) - held }
    }

    /// The work that the calls since the last one have left for the device.
    pub fn take_ops(&mut self) -> Vec<PageOp> {
        std::mem::take(&mut self.ops)
    }

    /// Whether the sequence could be opened even with nothing cached. It looks at no token.
    pub fn surely_fits(&self, tokens: usize) -> bool {
        let pages = tokens.div_ceil(PAGE_TOKENS);
        self.pool.fits(&Vec::from_iter(self.groups.iter().map(|group| group.kind.pages_held(pages))))
    }

    /// Whether a sequence of so many `tokens` would fit if only the sequences that `stay` were open, with which it has
    /// so many tokens in common.
    pub fn would_fit_beside(&self, stay: &[&SequencePages], tokens: usize, shared: usize) -> bool {
        let pages = tokens.div_ceil(PAGE_TOKENS);
        let slabs = |(index, group): (usize, &PageGroup)| {
            let tables = stay.iter().filter_map(|sequence| sequence.tables.get(index));
            let states =
                stay.iter().filter_map(|sequence| sequence.state()).filter(|_| self.state_group() == Some(index));
            let held: HashSet<_> =
                tables.flat_map(PageTable::held).chain(states.flat_map(SequenceState::held_pages)).collect();
            let shared = if group.kind == GroupKind::Full { shared / PAGE_TOKENS } else { 0 };
            (held.len() + group.kind.pages_held(pages) - shared).div_ceil(self.layout.pages_per_slab(index))
        };
        self.groups.iter().enumerate().map(slabs).sum::<usize>() <= self.layout.slabs.count
    }

    /// Gives every group pages up to the position `end`, or none if pages are short.
    #[must_use]
    pub fn reserve(&mut self, sequence: &mut SequencePages, end: usize) -> bool {
        if end <= sequence.reserved() {
            return true;
        }
        let lengths = vec![end.div_ceil(PAGE_TOKENS); sequence.tables.len()];
        self.promise(&sequence.tables, &lengths, 0) && self.extend(&mut sequence.tables, &lengths)
    }

    /// Gives every group pages as far towards `end` as there are any, and returns how far that is.
    pub fn reserve_towards(&mut self, sequence: &mut SequencePages, end: usize) -> usize {
        while sequence.reserved() < end && self.reserve(sequence, sequence.reserved() + 1) {}
        end.min(sequence.reserved())
    }

    /// Records that the sequence has the KV of its first `end` tokens, and releases what lies behind its windows.
    /// Those tokens that are also in `public` are offered for reuse. No public token can follow one that is not.
    pub fn commit(&mut self, sequence: &mut SequencePages, public: &[u32], end: usize) {
        for table in sequence.tables.iter_mut().filter(|table| table.computed() < end) {
            self.groups[table.group].commit(&mut self.pool, table, &public[..end.min(public.len())], end);
        }
        sequence.state.iter_mut().for_each(|state| self.commit_state(state, public, end));
    }

    /// Releases the pages of a sequence of `tokens`, whose load has ended. What it computed stays cached.
    pub fn close(&mut self, mut sequence: SequencePages, tokens: &[u32]) {
        // What is released first is evicted first, and a window or a snapshot is of no use without the full pages.
        sequence.state.into_iter().for_each(|state| self.close_state(state, tokens));
        sequence.tables.sort_by_key(|table| table.kind == GroupKind::Full);
        sequence.tables.into_iter().for_each(|table| self.groups[table.group].close(&mut self.pool, table, tokens));
    }

    /// Forgets everything on the device, and with `lower_tiers` what they hold for these groups too, unless a sequence
    /// is open. Returns whether it did. It waits for the writes that are under way.
    pub fn clear(&mut self, lower_tiers: bool) -> bool {
        if self.pool.is_in_use() {
            return false;
        }
        self.groups.iter_mut().for_each(|group| group.clear(&mut self.pool));
        !lower_tiers || self.tiers().filter(|tiers| !tiers.clear()).count() == 0
    }

    /// Erases from the device the pages that only `owner` has, and those of the `texts` that have no owner. A sequence
    /// that holds one keeps it until it closes, but nothing finds it again. Returns what is left to do in the lower
    /// tiers, which may take long.
    pub fn erase(&mut self, owner: &Owner, texts: &[TextKeys]) -> Vec<Erasure> {
        owner.mark_erased();
        self.groups.iter_mut().filter_map(|group| group.erase(&mut self.pool, owner, texts)).collect()
    }

    /// The KV groups that are not optional.
    fn required(&self) -> &[PageGroup] {
        &self.groups[..self.kv_groups() - self.layout.groups.iter().filter(|group| group.optional).count()]
    }

    /// How many groups have page tables.
    fn kv_groups(&self) -> usize {
        self.state_group().unwrap_or(self.groups.len())
    }

    fn first_full_group(&self) -> Option<usize> {
        self.required().iter().position(|group| group.kind == GroupKind::Full)
    }

    /// Whether the `tables` can be extended to these `lengths`, and so many `state_pages` taken. That must be done next.
    fn promise(&mut self, tables: &[PageTable], lengths: &[usize], state_pages: usize) -> bool {
        let needs = tables.iter().zip(lengths).map(|(table, length)| length.saturating_sub(table.pages.len()));
        let mut needs = Vec::from_iter(needs);
        needs.resize(self.kv_groups(), 0);
        needs.push(state_pages);
        self.pool.promise(&needs)
    }

    fn extend(&mut self, tables: &mut [PageTable], lengths: &[usize]) -> bool {
        for (table, &length) in tables.iter_mut().zip(lengths) {
            while table.pages.len() < length {
                let Some(page) = self.take_page(table.group) else { return false };
                table.pages.push(page);
            }
        }
        true
    }

    /// One of the promised pages. It fails only if a thread of the lower tiers has died.
    fn take_page(&mut self, group: usize) -> Option<PageId> {
        self.groups.iter().for_each(|group| group.unpin_saved(&mut self.pool));
        let Taken { page, moved_from } = loop {
            if let Some(taken) = self.pool.take(group) {
                break taken;
            }
            // Waiting for a copy costs far less than preempting a sequence.
            let pinning = [group].into_iter().chain(0..self.groups.len()).find(|&group| self.pool.has_pins(group))?;
            self.pool.unpin(pinning, self.groups[pinning].tiers.as_ref()?.next_copied()?);
        };
        if let Some((former, pages)) = moved_from {
            pages.for_each(|page| self.groups[former].evict(page));
            self.ops.push(PageOp::Zero { group, pages: self.pool.slab_of(group, page) });
        }
        self.groups[group].evict(page);
        Some(page)
    }
}
