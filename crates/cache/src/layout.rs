//! How the device's KV memory is cut into slabs, which the groups of pages share.

use rekindle_kernels::{PAGE_TOKENS, PageId, Slabs};

use crate::GroupKind;

/// A slab is at most so many times the largest page, since it changes its group only when none of its pages is in use.
const MOST_PAGES_IN_A_SLAB: usize = 4;
/// More pages than any context has.
const UNLIMITED: usize = u32::MAX as usize / PAGE_TOKENS;

/// Layers whose KV is paged together.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct GroupSpec {
    pub kind: GroupKind,
    pub page_bytes: usize,
    /// A sequence may go without it, as without a drafter's. Its KV is made only while the others compute the same
    /// tokens.
    pub optional: bool,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct SlabLayout {
    /// The model's KV groups, then at most one that is optional, and then at most one of state.
    pub groups: Vec<GroupSpec>,
    pub slabs: Slabs,
}

impl SlabLayout {
    /// The layout in which a `budget` of bytes holds the longest sequence. That may have no page.
    pub fn within(budget: usize, groups: &[GroupSpec]) -> Self {
        let largest = groups.iter().map(|group| group.page_bytes).max().expect("a model has some KV");
        let multiples = |page: usize| (largest.next_multiple_of(page)..=MOST_PAGES_IN_A_SLAB * largest).step_by(page);
        let layout = |bytes| Self { groups: groups.to_vec(), slabs: Slabs { count: budget / bytes, bytes } };
        let layouts = groups.iter().flat_map(|group| multiples(group.page_bytes)).map(layout);
        let best = layouts.min_by_key(|layout| (UNLIMITED - layout.longest_sequence(), layout.slabs.bytes));
        best.expect("the largest page makes a slab")
    }

    /// The pages of the longest sequence that fits.
    pub fn longest_sequence(&self) -> usize {
        let (mut fitting, mut too_long) = (0, UNLIMITED + 1);
        while fitting + 1 < too_long {
            let middle = fitting.midpoint(too_long);
            *if self.slabs_for(middle) <= self.slabs.count { &mut fitting } else { &mut too_long } = middle;
        }
        fitting
    }

    /// A budget that holds a sequence of so many `pages`.
    pub fn bytes_for(&self, pages: usize) -> usize {
        self.slabs_for(pages) * self.slabs.bytes
    }

    pub fn bytes(&self) -> usize {
        self.slabs.count * self.slabs.bytes
    }

    /// The unit in which the cache is reported: what a long sequence grows by with each page, or else its windows'
    /// page.
    pub fn page_bytes(&self) -> usize {
        let has_full = self.groups.iter().any(|group| group.kind == GroupKind::Full && !group.optional);
        let counted =
            self.groups.iter().filter(|group| group.kind == GroupKind::Full || (!has_full && group.kind.is_window()));
        counted.map(|group| group.page_bytes).sum()
    }

    /// The cache's size in that unit.
    pub fn pages(&self) -> usize {
        self.bytes() / self.page_bytes()
    }

    /// Whether all groups keep every token, so that a sequence can resume at any.
    pub fn resumes_anywhere(&self) -> bool {
        self.groups.iter().all(|group| group.kind == GroupKind::Full)
    }

    /// The index of the group of recurrent state, if there is one.
    pub fn state_group(&self) -> Option<usize> {
        self.groups.iter().rposition(|group| group.kind.state_layers().is_some())
    }

    /// The size of a sequence's recurrent state, and of a snapshot.
    pub fn state_bytes(&self) -> usize {
        self.groups.iter().filter_map(|group| Some(group.kind.state_layers()? * group.page_bytes)).sum()
    }

    pub fn pages_per_slab(&self, group: usize) -> usize {
        self.slabs.pages_per_slab(self.groups[group].page_bytes)
    }

    /// For whoever runs one sequence without a [`CacheManager`](crate::CacheManager): a table of so many `pages` in
    /// each group, or of two states, if they fit.
    pub fn separate_tables(&self, pages: usize) -> Option<Vec<Vec<PageId>>> {
        let mut used = 0;
        let table = |group: usize| {
            let pages = self.groups[group].kind.state_layers().map_or(pages, |layers| 2 * layers);
            let first = used * self.pages_per_slab(group);
            used += pages.div_ceil(self.pages_per_slab(group));
            (used <= self.slabs.count).then(|| (first as PageId..).take(pages).collect())
        };
        (0..self.groups.len()).map(table).collect()
    }

    fn slabs_for(&self, pages: usize) -> usize {
        let slabs = |(index, group): (usize, &GroupSpec)| match group.kind {
            // A window's pages come and go, so each may end up in another slab.
            window @ GroupKind::Window(_) => window.pages_held(pages),
            other => other.pages_held(pages).div_ceil(self.pages_per_slab(index)),
        };
        self.groups.iter().enumerate().map(slabs).sum()
    }
}
