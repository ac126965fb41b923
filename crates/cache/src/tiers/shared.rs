//! What the threads that load and save have in common.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rekindle_kernels::{PageId, PageIo};

use super::buffers::Buffers;
use super::checked_store::{CheckedStore, visible_to};
use super::copy_faults::CountingPageIo;
use super::gaps::Gaps;
use super::host::HostTier;
use super::meter::{Meter, Traffic};
use super::names::Entry;
use crate::content::Content;
use crate::tier::Stamp;
use crate::{OwnerId, Tier};

/// The bytes a second that a fast disk gives.
const FAST_STORE: f64 = 2e9;

pub(super) struct Shared {
    pub io: Arc<CountingPageIo>,
    pub buffers: Arc<Buffers>,
    pub host: Option<HostTier>,
    pub stores: Vec<CheckedStore>,
    pub gaps: Gaps,
    /// Seconds to compute a prompt token. `None` if that is never the better way.
    pub recompute: Option<Meter>,
}

impl Shared {
    pub fn tiers(&self) -> impl Iterator<Item = Tier> {
        self.host.iter().map(|_| Tier::Host).chain(self.stores.iter().map(|store| store.tier))
    }

    /// Where to look for pages that would spare so many `tokens`, nearest first: each store whose misses cost less than
    /// recomputing, under each name that `owner`'s sequences see.
    pub fn places(
        &self,
        owner: Option<OwnerId>,
        tokens: usize,
    ) -> impl Iterator<Item = (&CheckedStore, Option<OwnerId>)> {
        let worth_asking =
            move |store: &&CheckedStore| self.beats_recomputing(store.traffic.miss_time.typical(), tokens);
        self.stores
            .iter()
            .filter(worth_asking)
            .flat_map(move |store| visible_to(owner).map(move |owner| (store, owner)))
    }

    /// Whether `time` is less than computing `tokens` takes. What has not been measured is given its chance.
    pub fn beats_recomputing(&self, time: Option<Duration>, tokens: usize) -> bool {
        match (time, self.recompute.as_ref().and_then(Meter::typical)) {
            (Some(time), Some(per_token)) => time <= per_token * tokens as u32,
            _ => true,
        }
    }

    /// Whether a page that spares `tokens` is worth loading from a tier, among `parallel` such loads at once.
    pub fn worth_loading(&self, traffic: &Traffic, tokens: usize, parallel: usize) -> bool {
        self.beats_recomputing(traffic.page_time.typical(), tokens * parallel)
    }

    /// Whether so many `pages` would come from a fast store sooner than so many `tokens` are computed.
    pub fn is_worth_storing(&self, pages: usize, tokens: usize) -> bool {
        let time = Duration::from_secs_f64((pages * self.io.page_bytes()) as f64 / FAST_STORE);
        self.beats_recomputing(Some(time), tokens)
    }

    /// Puts `entry` into `page` from the host or else the first of the `places` that has it, among the `wanted` tiers.
    pub fn fetch<'a>(
        &self,
        entry: Entry,
        page: PageId,
        places: impl Iterator<Item = (&'a CheckedStore, Option<OwnerId>)>,
        wanted: impl Fn(&Traffic) -> bool,
    ) -> Option<Tier> {
        let Self { io, buffers, host, .. } = self;
        let start = Instant::now();
        if let Some((host, buffer)) =
            host.as_ref().filter(|host| wanted(&host.traffic)).and_then(|host| Some((host, host.get(entry.key)?)))
        {
            io.write(page, buffer.page()).ok()?;
            host.traffic.record_load(io.page_bytes(), start.elapsed());
            return Some(Tier::Host);
        }
        for (store, owner) in places.filter(|(store, _)| wanted(&store.traffic)) {
            let mut buffer = buffers.take_for_load()?;
            let start = Instant::now();
            if store.get(owner, entry, buffer.sealed_mut()) {
                io.write(page, buffer.page()).ok()?;
                store.traffic.record_load(io.page_bytes(), start.elapsed());
                return Some(store.tier);
            }
        }
        None
    }

    /// Marks an entry as wanted at `stamp`, under each name that `owner`'s sequences see. It does no I/O.
    pub fn touch(&self, owner: Option<OwnerId>, entry: Entry, stamp: Stamp) {
        self.host.iter().for_each(|host| host.touch(entry.key, stamp));
        self.stores.iter().for_each(|store| visible_to(owner).for_each(|owner| store.touch(owner, entry, stamp)));
    }

    /// The same for all `layers` of the snapshot with this `name`, and for its index entry.
    pub fn touch_snapshot(&self, owner: Option<OwnerId>, name: &Content, layers: usize, stamp: Stamp) {
        let pages = (0..layers).map(|layer| Entry::page(&name.of_layer(layer)));
        pages.chain([Entry::index_of(name)]).for_each(|entry| self.touch(owner, entry, stamp));
    }
}
