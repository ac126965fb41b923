//! Finds the snapshots that the lower tiers have of a text.
//!
//! A store answers only to names. Its index lists the positions within each page at which it has snapshots, and is read
//! page by page for at most one interval.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rekindle_kernels::PAGE_TOKENS;

use super::buffers::LOAD_BUFFERS;
use super::checked_store::{CheckedStore, visible_to};
use super::meter::Traffic;
use super::names::Entry;
use super::shared::Shared;
use crate::content::Content;
use crate::state::{MIN_SNAPSHOT_GAP, SNAPSHOT_INTERVAL};
use crate::tier::Stamp;
use crate::{Key, OwnerId, Tier};

type Place<'a> = (&'a CheckedStore, Option<OwnerId>);

pub(super) struct StoredSnapshots<'a> {
    pub shared: &'a Shared,
    /// The [chain](Key::chain) of `tokens`.
    pub keys: &'a [Key],
    pub tokens: &'a [u32],
    pub owner: Option<OwnerId>,
    pub layers: usize,
}

impl StoredSnapshots<'_> {
    /// The last position up to `end` whose snapshot is worth loading, for a sequence that the device lets resume at
    /// `floor`. More than an interval before `end`, only the intervals and the `expected` positions are tried.
    pub fn last_worth_loading(
        &self,
        floor: usize,
        end: usize,
        expected: &[usize],
        cancelled: &AtomicBool,
    ) -> Option<usize> {
        let (least, places) = (floor + MIN_SNAPSHOT_GAP, Vec::from_iter(self.shared.places(self.owner, end - floor)));
        let near = least.max(end.saturating_sub(SNAPSHOT_INTERVAL));
        let far = expected.iter().copied().chain((0..near).step_by(SNAPSHOT_INTERVAL));
        let far = BTreeSet::from_iter(far.filter(|position| (least..near).contains(position)));
        let candidates =
            self.listed(near..=end, &places).chain(far.into_iter().rev().map(|position| (position, &places[..])));

        let rounds = self.layers.div_ceil(LOAD_BUFFERS);
        let is_worth_loading = |&(position, places): &(usize, &[Place])| {
            self.has(position, places, |traffic| self.shared.worth_loading(traffic, (position - floor) / rounds, 1))
        };
        candidates.take_while(|_| !cancelled.load(Relaxed)).find(is_worth_loading).map(|(position, _)| position)
    }

    /// Renews the last snapshot up to each of the rising `ends`. A remote store evicts by rules of its own.
    pub fn renew(&self, ends: &[usize], opened: Stamp) {
        let disk = self.shared.stores.iter().filter(|store| store.tier == Tier::Disk);
        let places = Vec::from_iter(disk.flat_map(|store| visible_to(self.owner).map(move |owner| (store, owner))));
        let mut searched_from = usize::MAX;
        for &end in ends.iter().rev() {
            if end < searched_from {
                let first = end.saturating_sub(SNAPSHOT_INTERVAL).max(1);
                let found =
                    self.listed(first..=end, &places).find(|&(position, places)| self.has(position, places, |_| true));
                searched_from = found.map_or(first, |(position, _)| position);
                found.into_iter().for_each(|(position, _)| self.touch(position, opened));
            }
        }
    }

    fn touch(&self, position: usize, opened: Stamp) {
        let (name, stamp) = (self.name(position), opened.at_depth(position / PAGE_TOKENS));
        self.shared.touch_snapshot(self.owner, &name, self.layers, stamp);
    }

    fn name(&self, position: usize) -> Content {
        Content::snapshot_in(self.keys, &self.tokens[..position])
    }

    /// The `positions` from the last to the first, each with the `places` if one of them lists it.
    fn listed<'p>(
        &self,
        positions: RangeInclusive<usize>,
        places: &'p [Place<'p>],
    ) -> impl Iterator<Item = (usize, &'p [Place<'p>])> {
        let mut page = (usize::MAX, Vec::new());
        positions.rev().map(move |position| {
            let depth = (position - 1) / PAGE_TOKENS;
            if page.0 != depth {
                let (parent, token) = (self.keys[depth], self.tokens[depth * PAGE_TOKENS]);
                page = (
                    depth,
                    places.iter().flat_map(|(store, owner)| store.snapshot_lengths(*owner, parent, token)).collect(),
                );
            }
            (position, if page.1.contains(&(position - depth * PAGE_TOKENS)) { places } else { &[] })
        })
    }

    /// Whether the host or one of the `places` has the snapshot's first layer, among the `wanted` tiers.
    fn has(&self, position: usize, places: &[Place], wanted: impl Fn(&Traffic) -> bool) -> bool {
        let host = self.shared.host.as_ref();
        if host.is_none() && places.is_empty() {
            return false;
        }
        let entry = Entry::page(&self.name(position));
        host.is_some_and(|host| host.get(entry.key).is_some() && wanted(&host.traffic))
            || places.iter().any(|&(store, owner)| wanted(&store.traffic) && store.contains(owner, entry))
    }
}
