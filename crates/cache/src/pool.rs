//! Accounts for the pages of all groups, and moves slabs between the groups.
//!
//! Every page of a group's slabs is free, held by sequences, or idle: held by none but worth keeping. A held or idle
//! page may also be pinned, which keeps it from reuse until a lower tier has copied it.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use rekindle_kernels::PageId;

use crate::SlabLayout;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum State {
    Free,
    Held {
        holders: u32,
    },
    /// One that is not to be kept waits only for its pins.
    Idle {
        since: u64,
        keep: bool,
    },
}

#[derive(Default)]
struct GroupPages {
    per_slab: usize,
    states: Vec<State>,
    /// The lowest is taken first, so memory that was touched before is used before more is taken.
    free: BTreeSet<PageId>,
    /// Oldest first.
    idle: BTreeMap<u64, PageId>,
    /// How many of those are worth keeping.
    kept: usize,
    /// How many copies each pinned page is waiting for.
    pins: BTreeMap<PageId, u32>,
    held: usize,
    /// The slabs that have a held page.
    held_slabs: usize,
    /// The slabs that have no held or pinned page, by their [`Slab::last_used`].
    movable: BTreeSet<(u64, usize)>,
    /// The pages that are yet to be taken under the last [`promise`](SlabPool::promise).
    promised: usize,
}

impl GroupPages {
    fn pages_of(&self, slab: usize) -> Range<PageId> {
        (slab * self.per_slab) as PageId..((slab + 1) * self.per_slab) as PageId
    }

    fn remove_idle(&mut self, since: u64, keep: bool) {
        self.idle.remove(&since);
        self.kept -= usize::from(keep);
    }

    /// The pages that can be taken without holding another slab.
    fn spare(&self) -> usize {
        self.held_slabs * self.per_slab - self.held
    }

    fn slabs_for(&self, pages: usize) -> usize {
        pages.saturating_sub(self.spare()).div_ceil(self.per_slab)
    }
}

#[derive(Clone, Copy)]
struct Slab {
    group: usize,
    held: usize,
    /// While it is movable: when the latest of its idle pages was released, or 0 if all are free.
    last_used: Option<u64>,
}

pub(crate) struct Taken {
    pub page: PageId,
    /// If its slab has just come from another group: that group, and the ids that the slab's pages had there.
    pub moved_from: Option<(usize, Range<PageId>)>,
}

pub(crate) struct SlabPool {
    groups: Vec<GroupPages>,
    /// Those that have been used. The others are still all zeros.
    slabs: Vec<Slab>,
    total_slabs: usize,
    clock: u64,
}

impl SlabPool {
    pub fn new(layout: &SlabLayout) -> Self {
        let group = |index| {
            let per_slab = layout.pages_per_slab(index);
            GroupPages { per_slab, states: vec![State::Free; per_slab * layout.slabs.count], ..GroupPages::default() }
        };
        let groups = (0..layout.groups.len()).map(group).collect();
        Self { groups, slabs: Vec::new(), total_slabs: layout.slabs.count, clock: 0 }
    }

    pub fn held(&self, group: usize) -> usize {
        self.groups[group].held
    }

    /// Without those that only wait for their pins. An engine that has no work never learns that those are gone.
    pub fn idle(&self, group: usize) -> usize {
        self.groups[group].kept
    }

    pub fn is_in_use(&self) -> bool {
        self.groups.iter().any(|pages| pages.held > 0)
    }

    pub fn holders(&self, group: usize, page: PageId) -> u32 {
        if let State::Held { holders } = self.groups[group].states[page as usize] { holders } else { 0 }
    }

    pub fn has_pins(&self, group: usize) -> bool {
        !self.groups[group].pins.is_empty()
    }

    /// All pages of the slab that `page` lies in.
    pub fn slab_of(&self, group: usize, page: PageId) -> Range<PageId> {
        self.groups[group].pages_of(page as usize / self.groups[group].per_slab)
    }

    /// Whether each group can have the further pages that it `needs`, once the pinned ones are copied.
    pub fn fits(&self, needs: &[usize]) -> bool {
        self.groups.iter().zip(needs).map(|(pages, &need)| pages.slabs_for(need)).sum::<usize>() <= self.unheld_slabs()
    }

    /// The same, and if so the next takes leave each other enough slabs.
    pub fn promise(&mut self, needs: &[usize]) -> bool {
        let fits = self.fits(needs);
        let needs = needs.iter().filter(|_| fits).copied().chain(std::iter::repeat(0));
        self.groups.iter_mut().zip(needs).for_each(|(pages, need)| pages.promised = need);
        fits
    }

    pub fn pin(&mut self, group: usize, page: PageId) {
        *self.groups[group].pins.entry(page).or_default() += 1;
        self.update_movable(group, page);
    }

    pub fn unpin(&mut self, group: usize, page: PageId) {
        let pages = &mut self.groups[group];
        if let Some(pins @ 2..) = pages.pins.remove(&page) {
            pages.pins.insert(page, pins - 1);
        } else if let State::Idle { keep: false, .. } = pages.states[page as usize] {
            self.set(group, page, State::Free);
        } else {
            self.update_movable(group, page);
        }
    }

    /// Holds one of the promised pages: a free one, or else the one that has been idle longest. That may be a whole
    /// slab of another group. `None` if all that would do are pinned.
    pub fn take(&mut self, group: usize) -> Option<Taken> {
        let pages = &self.groups[group];
        let promised_slabs: usize = self.groups.iter().map(|pages| pages.slabs_for(pages.promised)).sum();
        let may_hold_a_slab = pages.promised > pages.spare() || self.unheld_slabs() > promised_slabs;
        let usable = |page: PageId| {
            !pages.pins.contains_key(&page) && (may_hold_a_slab || self.slabs[page as usize / pages.per_slab].held > 0)
        };
        let free = pages.free.iter().find(|&&page| usable(page)).map(|&page| (0, page));
        let own =
            free.or_else(|| pages.idle.iter().map(|(&since, &page)| (since, page)).find(|&(_, page)| usable(page)));

        let others = self.groups.iter().enumerate().filter(|&(other, _)| other != group);
        let movable = others.filter_map(|(_, pages)| pages.movable.first().copied());
        let unused = (self.slabs.len() < self.total_slabs).then_some((0, self.slabs.len()));
        let slab = movable.chain(unused).min().filter(|_| may_hold_a_slab);

        let taken = match (own, slab) {
            (Some((since, page)), slab) if slab.is_none_or(|(last_used, _)| since <= last_used) => {
                Taken { page, moved_from: None }
            }
            (_, slab) => self.move_slab(slab?.1, group),
        };
        self.groups[group].promised -= 1;
        self.set(group, taken.page, State::Held { holders: 1 });
        Some(taken)
    }

    /// Adds a holder to a page that is held or idle.
    pub fn hold(&mut self, group: usize, page: PageId) {
        assert!(
            self.groups[group].states[page as usize] != State::Free,
            "page {page} is free, so nothing refers to it"
        );
        self.set(group, page, State::Held { holders: self.holders(group, page) + 1 });
    }

    /// Removes a holder. After the last, the page goes idle if `keep` or while it is pinned, and is freed otherwise.
    pub fn release(&mut self, group: usize, page: PageId, keep: bool) {
        let state = match self.holders(group, page) {
            0 => unreachable!("page {page} was released more often than it was held"),
            1 if keep || self.groups[group].pins.contains_key(&page) => {
                self.clock += 1;
                State::Idle { since: self.clock, keep }
            }
            1 => State::Free,
            holders => State::Held { holders: holders - 1 },
        };
        self.set(group, page, state);
    }

    fn unheld_slabs(&self) -> usize {
        self.total_slabs - self.groups.iter().map(|pages| pages.held_slabs).sum::<usize>()
    }

    /// Gives a movable or unused slab to `group`, with all its pages free, and returns the first of them.
    fn move_slab(&mut self, slab: usize, group: usize) -> Taken {
        let moved_from = self.slabs.get(slab).copied().map(|Slab { group: former, last_used, .. }| {
            let pages = &mut self.groups[former];
            for page in pages.pages_of(slab) {
                pages.free.remove(&page);
                if let State::Idle { since, keep } = std::mem::replace(&mut pages.states[page as usize], State::Free) {
                    pages.remove_idle(since, keep);
                }
            }
            pages.movable.remove(&(last_used.expect("the slab is movable"), slab));
            (former, pages.pages_of(slab))
        });
        let empty = Slab { group, held: 0, last_used: None };
        match self.slabs.get_mut(slab) {
            Some(used) => *used = empty,
            None => self.slabs.push(empty),
        }
        let own = self.groups[group].pages_of(slab);
        self.groups[group].free.extend(own.clone());
        Taken { page: own.start, moved_from }
    }

    fn set(&mut self, group: usize, page: PageId, state: State) {
        let pages = &mut self.groups[group];
        let slab = &mut self.slabs[page as usize / pages.per_slab];
        pages.held_slabs -= usize::from(slab.held > 0);
        match std::mem::replace(&mut pages.states[page as usize], state) {
            State::Free => drop(pages.free.remove(&page)),
            State::Idle { since, keep } => pages.remove_idle(since, keep),
            State::Held { .. } => (pages.held, slab.held) = (pages.held - 1, slab.held - 1),
        }
        match state {
            State::Free => drop(pages.free.insert(page)),
            State::Idle { since, keep } => {
                pages.idle.insert(since, page);
                pages.kept += usize::from(keep);
            }
            State::Held { .. } => (pages.held, slab.held) = (pages.held + 1, slab.held + 1),
        }
        pages.held_slabs += usize::from(slab.held > 0);
        self.update_movable(group, page);
    }

    fn update_movable(&mut self, group: usize, page: PageId) {
        let pages = &mut self.groups[group];
        let index = page as usize / pages.per_slab;
        let (slab, own) = (&mut self.slabs[index], pages.pages_of(index));
        if let Some(last_used) = slab.last_used.take() {
            pages.movable.remove(&(last_used, index));
        }
        if slab.held == 0 && pages.pins.range(own.clone()).next().is_none() {
            let since =
                |page: PageId| if let State::Idle { since, .. } = pages.states[page as usize] { since } else { 0 };
            slab.last_used = own.map(since).max();
            pages.movable.extend(slab.last_used.map(|last_used| (last_used, index)));
        }
    }
}
