//! Page accounting. Every page is free, held by sequences, or idle: held by none but worth keeping.
//! A held or idle page may also be pinned, which keeps it from reuse until a lower tier has copied it.

use std::collections::BTreeMap;

use rekindle_kernels::PageId;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum State {
    Free,
    Held { holders: u32 },
    Idle { since: u64 },
}

pub(crate) struct Pool {
    states: Vec<State>,
    /// A stack, so that memory which was touched before is used before more is taken.
    free: Vec<PageId>,
    /// Oldest first.
    idle: BTreeMap<u64, PageId>,
    clock: u64,
    /// How many copies each pinned page is waiting for.
    pins: BTreeMap<PageId, u32>,
}

impl Pool {
    pub fn new(pages: usize) -> Self {
        Self {
            states: vec![State::Free; pages],
            free: (0..pages as PageId).rev().collect(),
            idle: BTreeMap::new(),
            clock: 0,
            pins: BTreeMap::new(),
        }
    }

    pub fn total(&self) -> usize {
        self.states.len()
    }

    pub fn idle(&self) -> usize {
        self.idle.len()
    }

    pub fn held(&self) -> usize {
        self.total() - self.free.len() - self.idle.len()
    }

    pub fn available(&self) -> usize {
        self.free.len() + self.idle.len()
    }

    pub fn pin(&mut self, page: PageId) {
        *self.pins.entry(page).or_default() += 1;
    }

    pub fn unpin(&mut self, page: PageId) {
        if let Some(pins @ 2..) = self.pins.remove(&page) {
            self.pins.insert(page, pins - 1);
        }
    }

    pub fn is_idle(&self, page: PageId) -> bool {
        matches!(self.states[page as usize], State::Idle { .. })
    }

    /// Holds a free page, or else the unpinned one that has been idle longest.
    pub fn take(&mut self) -> Option<PageId> {
        let oldest = || self.idle.extract_if(.., |_, page| !self.pins.contains_key(page)).next().map(|(_, page)| page);
        let page = self.free.pop().or_else(oldest)?;
        self.states[page as usize] = State::Held { holders: 1 };
        Some(page)
    }

    /// Adds a holder to a page that is held or idle.
    pub fn hold(&mut self, page: PageId) {
        let state = &mut self.states[page as usize];
        match state {
            State::Held { holders } => *holders += 1,
            State::Idle { since } => {
                self.idle.remove(since);
                *state = State::Held { holders: 1 };
            }
            State::Free => unreachable!("page {page} is free, so nothing can refer to it"),
        }
    }

    /// Removes a holder. After the last, the page goes idle if `keep` or if pinned, and is freed otherwise.
    pub fn release(&mut self, page: PageId, keep: bool) {
        let state = &mut self.states[page as usize];
        match state {
            State::Held { holders: 1 } if keep || self.pins.contains_key(&page) => {
                self.clock += 1;
                self.idle.insert(self.clock, page);
                *state = State::Idle { since: self.clock };
            }
            State::Held { holders: 1 } => {
                self.free.push(page);
                *state = State::Free;
            }
            State::Held { holders } => *holders -= 1,
            State::Free | State::Idle { .. } => unreachable!("page {page} was released more often than it was held"),
        }
    }
}
