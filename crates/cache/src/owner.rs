//! Labels the pages that are computed for one stored text, so that they can be erased together.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use crate::Key;

/// Owns the pages that its sequences add to the cache. Clones share it.
///
/// An owner is no part of a page's key, so on the device and the host any sequence may reuse the page. In a store it is
/// part of the entry's name, so that any process can erase the entry without knowing the model, salt or tokens.
/// A sequence that reuses another owner's page therefore stores it again, under its own name.
#[derive(Debug, Clone)]
pub struct Owner(Arc<State>);

#[derive(Debug)]
struct State {
    id: OwnerId,
    device_only: bool,
    erased: AtomicBool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct OwnerId(pub(crate) u64);

impl OwnerId {
    pub fn to_bytes(self) -> [u8; 8] {
        self.0.to_le_bytes()
    }
}

impl Owner {
    /// The same `name` gives the same id in every process.
    pub fn new(name: &str) -> Self {
        Self::with_id(Key::root("owner").with("name", name.as_bytes()), false)
    }

    /// Another owner, for passing work on this one's behalf. Its pages are neither written to a lower tier nor reported
    /// to a watcher.
    pub fn device_only(&self) -> Self {
        Self::with_id(Key::root("owner").with("device only", &self.id().to_bytes()), true)
    }

    pub fn id(&self) -> OwnerId {
        self.0.id
    }

    /// From now on its sequences add nothing to any tier, and the writes that are queued for it are dropped.
    pub fn mark_erased(&self) {
        self.0.erased.store(true, SeqCst);
    }

    pub fn is_erased(&self) -> bool {
        self.0.erased.load(SeqCst)
    }

    pub(crate) fn may_leave_device(&self) -> bool {
        !self.is_erased() && !self.is_device_only()
    }

    pub(crate) fn is_device_only(&self) -> bool {
        self.0.device_only
    }

    fn with_id(key: Key, device_only: bool) -> Self {
        Self(Arc::new(State { id: OwnerId(key.short()), device_only, erased: AtomicBool::new(false) }))
    }
}
