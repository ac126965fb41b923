//! The tiers under the device: host memory, then the disk, then a remote store.
//!
//! A page that is worth keeping is written to all of them once, behind the step that computed it. A fault in any tier
//! is a miss.

mod buffers;
mod checked_store;
mod copy_faults;
mod erase;
mod gaps;
mod host;
mod load;
mod load_snapshot;
mod meter;
mod names;
mod options;
mod save;
mod save_request;
mod search;
mod shared;
mod stored_snapshots;
mod workers;

use std::sync::Arc;
use std::time::Duration;

use buffers::Buffers;
use checked_store::CheckedStore;
use copy_faults::CountingPageIo;
pub use erase::Erasure;
pub(crate) use gaps::Gap;
use gaps::Gaps;
use host::HostTier;
use meter::Meter;
pub use options::{TierOptions, TierStores};
use rekindle_kernels::{PAGE_TOKENS, PageId, PageIo};
use save::Saver;
pub(crate) use save_request::{Reason, Save};
pub(crate) use search::Search;
use shared::Shared;
use stored_snapshots::StoredSnapshots;
use workers::Workers;

use crate::pending::Pending;
use crate::table::Loading;
use crate::{Key, Owner, OwnerId, PageTable, SequenceState, TextKeys, Tier, TierStats};

/// Dropping it finishes the writes that are under way.
pub struct LowerTiers {
    shared: Arc<Shared>,
    /// Dropped before `saver`, which then writes down the uses that they recorded.
    loaders: Workers,
    saver: Saver,
}

impl LowerTiers {
    /// The tiers for pages whose keys descend from `root`, or `None` if all are off.
    pub fn new(io: Arc<dyn PageIo>, root: Key, storage: TierStores) -> Option<Self> {
        let io = CountingPageIo::new(io);
        let page_bytes = io.page_bytes();
        let host =
            (storage.host_bytes >= page_bytes).then(|| HostTier::new(storage.host_bytes / page_bytes, page_bytes));
        let stores = [(Tier::Disk, storage.disk), (Tier::Remote, storage.remote)];
        let stores: Vec<CheckedStore> =
            stores.into_iter().filter_map(|(tier, store)| Some(CheckedStore::new(tier, store?, root))).collect();
        if host.is_none() && stores.is_empty() {
            return None;
        }
        let recompute = (!storage.always_load).then(Meter::of_computation);
        let shared =
            Arc::new(Shared { buffers: Buffers::new(io.clone()), io, host, stores, gaps: Gaps::default(), recompute });
        Some(Self { loaders: Workers::start(load::WORKERS), saver: Saver::start(&shared), shared })
    }

    /// Tells how long a step of `tokens` tokens took. Loads that would be slower than that rate are not made.
    pub fn record_step(&self, tokens: usize, time: Duration) {
        // A short step measures the reading of the weights, not the rate at which a prompt is computed.
        if let Some(recompute) = self.shared.recompute.as_ref().filter(|_| tokens >= PAGE_TOKENS) {
            recompute.record(time / tokens as u32);
        }
    }

    pub fn monitor(&self) -> TierMonitor {
        TierMonitor(self.shared.clone())
    }

    pub(crate) fn load(&self, table: &PageTable, tokens: &[u32], reusable: usize) -> Option<Loading> {
        load::start(&self.shared, self.loaders.queue(), table, tokens, reusable)
    }

    pub(crate) fn load_snapshot(&self, state: &SequenceState, tokens: &[u32]) -> Option<Pending<Option<Tier>>> {
        load_snapshot::start(&self.shared, self.loaders.queue(), state, tokens)
    }

    /// Renews the last snapshot up to each of the `ends` that the host or the disk has. `keys` is the chain of `tokens`.
    pub(crate) fn renew_snapshots(&self, state: &SequenceState, tokens: &[u32], keys: Vec<Key>, ends: Vec<usize>) {
        let (shared, tokens, opened) = (self.shared.clone(), tokens.to_vec(), state.opened);
        let (owner, layers) = (state.owner.as_ref().map(Owner::id), state.pages.len());
        self.loaders.queue().push(move || {
            StoredSnapshots { shared: &shared, keys: &keys, tokens: &tokens, owner, layers }.renew(&ends, opened);
        });
    }

    /// Whether so many `pages` could ever be loaded sooner than so many `tokens` are computed.
    pub(crate) fn is_worth_storing(&self, pages: usize, tokens: usize) -> bool {
        self.shared.is_worth_storing(pages, tokens)
    }

    /// Queues a page for the tiers that want it. If it returns true, the page must keep its tokens until it is
    /// [`copied`](Self::copied).
    pub(crate) fn save(&self, mut save: Save) -> bool {
        // The host serves every owner's pages, but the stores hold them only under their owners' names.
        if let (Reason::LoadedFrom(Tier::Host), Some(host)) = (save.reason, &self.shared.host)
            && host.is_foreign(save.content.key(), save.owner.as_ref().map(Owner::id))
        {
            save.reason = Reason::Computed;
        }
        let wanted = self.shared.tiers().any(|tier| save.goes_to(tier));
        if self.shared.tiers().any(|tier| tier == Tier::Remote && save.goes_to(tier)) {
            self.shared.gaps.record_sent(save.content.key());
        }
        wanted && self.saver.save(save)
    }

    /// The prefixes that look-ups have found lacking in the remote store since the last call.
    pub(crate) fn gaps(&self) -> Vec<Gap> {
        self.shared.gaps.take()
    }

    /// The pages that have been copied out since the last call.
    pub(crate) fn copied(&self) -> impl Iterator<Item = PageId> {
        self.saver.copied()
    }

    /// Waits for the next page to be copied out. One must be queued.
    pub(crate) fn next_copied(&self) -> Option<PageId> {
        self.saver.next_copied()
    }

    /// Waits until every page that was queued is in its tiers.
    pub fn flush(&self) {
        let _ = self.saver.barrier().recv();
    }

    pub(crate) fn erasure(&self, owner: OwnerId, texts: Vec<TextKeys>) -> Erasure {
        Erasure { shared: self.shared.clone(), owner, texts, earlier_writes: self.saver.barrier() }
    }

    /// Empties every tier of this group's pages, and returns whether all of them could be reached.
    pub(crate) fn clear(&self) -> bool {
        self.shared.host.iter().for_each(HostTier::clear);
        self.shared.stores.iter().filter(|store| !store.clear()).count() == 0
    }
}

/// Reads the lower tiers' statistics from any thread.
pub struct TierMonitor(Arc<Shared>);

impl TierMonitor {
    pub fn stats(&self) -> Vec<TierStats> {
        let host = self.0.host.iter().map(|host| host.traffic.stats(Tier::Host, Some(host.fill())));
        host.chain(self.0.stores.iter().map(CheckedStore::stats)).collect()
    }

    /// The copies between the device and the host that have failed.
    pub fn copy_faults(&self) -> u64 {
        self.0.io.faults()
    }

    /// The statistics of all groups together. They share the stores and divide the host's budget, which may leave a
    /// group without a host tier.
    pub fn total(groups: &[Self]) -> Vec<TierStats> {
        let add = |a: TierStats, b: TierStats| TierStats {
            tier: a.tier,
            fill: a.fill.zip(b.fill).map(|(x, y)| if a.tier == Tier::Host { (x.0 + y.0, x.1 + y.1) } else { x.max(y) }),
            loaded_bytes: a.loaded_bytes + b.loaded_bytes,
            load_time: a.load_time + b.load_time,
            stored_bytes: a.stored_bytes + b.stored_bytes,
            store_time: a.store_time + b.store_time,
            faults: a.faults + b.faults,
        };
        let all = Vec::from_iter(groups.iter().flat_map(Self::stats));
        let total = |tier| all.iter().copied().filter(|stats| stats.tier == tier).reduce(add);
        Tier::ALL.into_iter().filter_map(total).collect()
    }
}
