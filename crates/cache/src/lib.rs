//! Which tokens each KV page holds, who uses it, and where it goes when the device needs its memory: the host, disk and
//! remote tiers. This crate moves page ids and bytes, and never sees a tensor.
//!
//! The [`CacheManager`] owns one group of pages for each set of layers that are cached together, all in one
//! [`SlabLayout`]. A group's [`GroupKind`] says which pages a sequence needs, and so where it can resume.

mod content;
mod group;
mod index;
mod key;
mod kind;
mod layout;
mod manager;
mod owner;
mod pending;
mod pool;
mod state;
mod stores;
mod table;
mod text_keys;
mod tier;
mod tiers;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use group::Change;
pub use key::Key;
pub use kind::GroupKind;
pub use layout::{GroupSpec, SlabLayout};
pub use manager::{CacheManager, GroupStorage, LoadState, Lookup, PageOp, Retry, SequencePages, Usage};
pub use owner::{Owner, OwnerId};
pub use state::{MIN_SNAPSHOT_GAP, SNAPSHOT_INTERVAL, SequenceState};
pub use stores::{DiskStore, DiskUsage, NameFilter, RemoteStore, RemoteUrl, Store};
pub use table::PageTable;
pub use text_keys::TextKeys;
pub use tier::{Hits, Tier, TierStats};
pub use tiers::{Erasure, LowerTiers, TierMonitor, TierOptions, TierStores};

/// No thread leaves these structures half changed, so a panic elsewhere is no reason to stop using them.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
