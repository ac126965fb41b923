//! Erases a text's pages from the lower tiers. Only whoever asked waits for the stores, and no step does.

use std::panic::resume_unwind;
use std::sync::Arc;
use std::{io, thread};

use super::shared::Shared;
use crate::{OwnerId, TextKeys};

/// What [`CacheManager::erase`](crate::CacheManager::erase) leaves to do.
#[must_use = "the lower tiers keep the text until this is finished"]
pub struct Erasure {
    pub(super) shared: Arc<Shared>,
    pub(super) owner: OwnerId,
    pub(super) texts: Vec<TextKeys>,
    /// Disconnects when the writes that were queued before the erasure have ended.
    pub(super) earlier_writes: flume::Receiver<()>,
}

impl Erasure {
    /// Tries every tier, and fails if one of them may still hold some of the text.
    pub fn finish(self) -> io::Result<()> {
        let _ = self.earlier_writes.recv();
        self.shared.host.iter().for_each(|host| host.erase(self.owner, &self.texts));
        // The remote store drives a runtime of its own, which cannot be done on a thread of the caller's runtime.
        thread::scope(|scope| {
            let stores = self.shared.stores.iter();
            let erasing = Vec::from_iter(stores.map(|store| scope.spawn(|| store.erase(self.owner, &self.texts))));
            erasing.into_iter().try_for_each(|thread| thread.join().unwrap_or_else(|panic| resume_unwind(panic)))
        })
    }
}
