//! Erases what an owner has.

use rekindle_cache::{Erasure, Owner, UnownedCopy};

use super::Scheduler;

impl Scheduler {
    /// Erases `owner`'s pages and earlier replies, and the `copies` in the target's group and the drafter's.
    /// Running sequences keep the pages that they hold.
    pub fn erase(&mut self, owner: &Owner, copies: &[Vec<UnownedCopy>; 2]) -> Vec<Erasure> {
        self.history.erase(owner.id());
        self.groups().zip(copies).filter_map(|(group, copies)| group.erase(owner, copies)).collect()
    }
}
