//! Erases what an owner has.

use rekindle_cache::{Erasure, Owner, TextKeys};

use super::Scheduler;

impl Scheduler {
    /// Erases `owner`'s pages and earlier replies, and the unowned pages of `texts`, in every group.
    /// Running sequences keep the pages that they hold.
    pub fn erase(&mut self, owner: &Owner, texts: &[TextKeys]) -> Vec<Erasure> {
        self.history.erase(owner.id());
        self.cache.erase(owner, texts)
    }
}
