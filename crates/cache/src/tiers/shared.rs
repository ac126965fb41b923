//! What the threads that load and save have in common.

use std::sync::Arc;
use std::time::Duration;

use super::buffers::Buffers;
use super::checked_store::{CheckedStore, visible_to};
use super::copy_faults::CountingPageIo;
use super::gaps::Gaps;
use super::host::HostTier;
use super::meter::{Meter, Traffic};
use crate::{OwnerId, Tier};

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
}
