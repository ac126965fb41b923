//! The tiers under the device: host memory, then the disk, then a remote store.
//!
//! A page that is worth keeping is written to all of them once, behind the step that computed it. A fault in any tier is a miss.

mod buffers;
mod checked_store;
mod copy_faults;
mod erase;
mod gaps;
mod host;
mod load;
mod meter;
mod names;
mod options;
mod save;
mod search;
mod workers;

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use buffers::Buffers;
use checked_store::{CheckedStore, visible_to};
use copy_faults::CountingPageIo;
pub use erase::Erasure;
pub(crate) use gaps::Gap;
use gaps::Gaps;
use host::HostTier;
pub(crate) use load::Loading;
use meter::{Meter, Traffic};
pub use options::TierOptions;
use rekindle_kernels::{PAGE_TOKENS, PageId, PageIo};
use save::Saver;
pub(crate) use save::{Reason, Save};
pub(crate) use search::Search;
pub(crate) use workers::Pending;
use workers::Workers;

use crate::{Key, Owner, OwnerId, PageTable, Store, TextKeys};

/// Where KV can come from, nearest first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Tier {
    Device,
    Host,
    Disk,
    Remote,
}

impl Tier {
    pub const ALL: [Self; 4] = [Self::Device, Self::Host, Self::Disk, Self::Remote];
}

impl fmt::Display for Tier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(["device", "host", "disk", "remote"][*self as usize])
    }
}

/// Reused tokens, by the tier that they came from.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Hits {
    pub device: usize,
    pub host: usize,
    pub disk: usize,
    pub remote: usize,
}

impl Hits {
    pub fn total(&self) -> usize {
        self.device + self.host + self.disk + self.remote
    }

    pub fn get(mut self, tier: Tier) -> usize {
        *self.of(tier)
    }

    pub fn add(&mut self, other: Self) {
        Tier::ALL.into_iter().for_each(|tier| *self.of(tier) += other.get(tier));
    }

    pub(crate) fn of(&mut self, tier: Tier) -> &mut usize {
        match tier {
            Tier::Device => &mut self.device,
            Tier::Host => &mut self.host,
            Tier::Disk => &mut self.disk,
            Tier::Remote => &mut self.remote,
        }
    }
}

/// When a page was last wanted. Tiers give up the oldest first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Stamp(pub SystemTime);

impl Stamp {
    pub fn now() -> Self {
        Self(SystemTime::now())
    }

    /// A page is useless without those before it, so deeper pages count as a little older.
    pub fn at_depth(self, depth: usize) -> Self {
        Self(self.0 - Duration::from_nanos(100 * depth as u64))
    }
}

/// What the lower tiers are made of.
#[derive(Default)]
pub struct TierStores {
    /// 0 turns the host tier off.
    pub host_bytes: usize,
    pub disk: Option<Box<dyn Store>>,
    pub remote: Option<Box<dyn Store>>,
    /// Loads from a tier even where recomputing has been faster.
    pub always_load: bool,
}

/// One lower tier's state and traffic since the start.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct TierStats {
    pub tier: Tier,
    /// The bytes that it holds and may hold, where it has a budget.
    pub fill: Option<(u64, u64)>,
    pub loaded_bytes: u64,
    pub load_time: Duration,
    pub stored_bytes: u64,
    pub store_time: Duration,
    /// Damaged entries and failed calls.
    pub faults: u64,
}

/// What the threads that load and save have in common.
struct Shared {
    io: Arc<CountingPageIo>,
    buffers: Arc<Buffers>,
    host: Option<HostTier>,
    stores: Vec<CheckedStore>,
    gaps: Gaps,
    /// Seconds to compute a prompt token. `None` if that is never the better way.
    recompute: Option<Meter>,
}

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

    /// The statistics of groups that have the same tiers, together. They divide the host's budget and share the others.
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
        let totals =
            groups.iter().map(Self::stats).reduce(|a, b| a.into_iter().zip(b).map(|(a, b)| add(a, b)).collect());
        totals.unwrap_or_default()
    }
}

impl Shared {
    fn tiers(&self) -> impl Iterator<Item = Tier> {
        self.host.iter().map(|_| Tier::Host).chain(self.stores.iter().map(|store| store.tier))
    }

    /// Where to look for pages that would spare so many `tokens`, nearest first: each store whose misses cost less than
    /// recomputing, under each name that `owner`'s sequences see.
    fn places(&self, owner: Option<OwnerId>, tokens: usize) -> impl Iterator<Item = (&CheckedStore, Option<OwnerId>)> {
        let worth_asking =
            move |store: &&CheckedStore| self.beats_recomputing(store.traffic.miss_time.typical(), tokens);
        self.stores
            .iter()
            .filter(worth_asking)
            .flat_map(move |store| visible_to(owner).map(move |owner| (store, owner)))
    }

    /// Whether `time` is less than computing `tokens` takes. What has not been measured is given its chance.
    fn beats_recomputing(&self, time: Option<Duration>, tokens: usize) -> bool {
        match (time, self.recompute.as_ref().and_then(Meter::typical)) {
            (Some(time), Some(per_token)) => time <= per_token * tokens as u32,
            _ => true,
        }
    }

    /// Whether a page that spares `tokens` is worth loading from a tier, among `parallel` such loads at once.
    fn worth_loading(&self, traffic: &Traffic, tokens: usize, parallel: usize) -> bool {
        self.beats_recomputing(traffic.page_time.typical(), tokens * parallel)
    }
}
