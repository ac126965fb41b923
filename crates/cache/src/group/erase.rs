//! Erases a text's pages from the device, and hands the rest of the work to the lower tiers.

use super::PageGroup;
use crate::pool::SlabPool;
use crate::{Erasure, Owner, TextKeys};

impl PageGroup {
    /// See [`CacheManager::erase`](crate::CacheManager::erase).
    pub fn erase(&mut self, pool: &mut SlabPool, owner: &Owner, texts: &[TextKeys]) -> Option<Erasure> {
        self.unpin_saved(pool);
        self.index.remove_owner(owner.id()).into_iter().for_each(|page| self.unlist(pool, page));
        self.index.unowned(texts).into_iter().for_each(|page| self.unlist(pool, page));
        let tiers = self.tiers.as_ref().filter(|_| !owner.is_device_only())?;
        Some(tiers.erasure(owner.id(), texts.to_vec()))
    }
}
