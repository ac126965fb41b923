//! Which tokens each KV page holds, who uses it, and where it goes when the device needs the room: the host, disk and
//! remote tiers. This crate moves page ids and bytes, and never sees a tensor.

mod group;
mod index;
mod key;
mod pool;
mod stores;
mod table;
mod tiers;

pub use group::{Change, PageGroup, Usage};
pub use key::Key;
pub use stores::{DiskStore, DiskUsage, RemoteStore, RemoteUrl, Store};
pub use table::PageTable;
pub use tiers::{Hits, LowerTiers, Storage, Tier, TierMonitor, TierOptions, TierStats};
