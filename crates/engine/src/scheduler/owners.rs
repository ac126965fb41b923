//! Gives sequences' pages to their owners, and erases what an owner has.

use rekindle_cache::{Erasure, Owner, UnownedCopy};

use super::{Phase, Scheduler};

impl Scheduler {
    /// Must follow [`admit`](Self::admit), before any load or step adds a page to the new tables.
    pub fn assign_owners(&mut self) {
        for running in self.running.iter_mut().filter(|running| running.phase == Phase::Admitted) {
            for table in [&mut running.table].into_iter().chain(&mut running.draft_table) {
                table.set_owner(running.sequence.speculation.owner().cloned());
            }
        }
    }

    /// Erases `owner`'s pages and earlier replies, and the `copies` in the target's group and the drafter's.
    /// Running sequences keep the pages that they hold.
    pub fn erase(&mut self, owner: &Owner, copies: &[Vec<UnownedCopy>; 2]) -> Vec<Erasure> {
        self.history.erase(owner.id());
        self.groups().zip(copies).filter_map(|(group, copies)| group.erase(owner, copies)).collect()
    }
}
