//! Fills a sequence's recurrent state from a snapshot in the lower tiers, each layer from the nearest that has it.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use rekindle_kernels::{PAGE_TOKENS, PageId};

use super::checked_store::visible_to;
use super::gaps::Gap;
use super::names::Entry;
use super::shared::Shared;
use super::workers::TaskQueue;
use crate::content::Content;
use crate::pending::Pending;
use crate::state::SequenceState;
use crate::tier::Stamp;
use crate::{Key, Owner, OwnerId, Tier};

/// Starts loading the snapshot after `tokens`, unless the device had it. Either way the tiers learn that it is in use.
/// The outcome is the farthest tier that was needed, or `None` if some layer is missing or damaged.
pub(super) fn start(
    shared: &Arc<Shared>,
    queue: TaskQueue,
    state: &SequenceState,
    tokens: &[u32],
) -> Option<Pending<Option<Tier>>> {
    let (loading, outcome, cancelled) = Pending::new();
    let load = Arc::new(Load {
        shared: shared.clone(),
        outcome,
        cancelled,
        name: Content::snapshot(state.root, tokens),
        root: state.root,
        tokens: tokens.to_vec(),
        spared: state.spared_by(tokens.len()),
        pages: state.pages.clone(),
        sources: vec![state.source.map_or(OnceLock::new(), OnceLock::from); state.pages.len()],
        owner: state.owner.clone(),
        stamp: state.opened.at_depth(tokens.len() / PAGE_TOKENS),
    });
    let tasks = if state.source.is_some() { 1 } else { state.pages.len() };
    for (layer, load) in std::iter::repeat_n(load, tasks).enumerate() {
        queue.push(move || load.fetch(layer));
    }
    state.source.is_none().then_some(loading)
}

struct Load {
    shared: Arc<Shared>,
    outcome: flume::Sender<Option<Tier>>,
    /// Also set when a layer is missing, since the others are then of no use.
    cancelled: Arc<AtomicBool>,
    name: Content,
    root: Key,
    tokens: Vec<u32>,
    /// See [`SequenceState::spared_by`].
    spared: usize,
    pages: Vec<PageId>,
    /// The tier that each layer came from.
    sources: Vec<OnceLock<Tier>>,
    owner: Option<Owner>,
    stamp: Stamp,
}

impl Load {
    /// The last of the load's tasks to end finishes it.
    fn fetch(self: Arc<Self>, layer: usize) {
        if self.sources[layer].get().is_none() {
            let (places, wanted) =
                (self.shared.places(self.owner_id(), self.tokens.len()), |_: &_| !self.cancelled.load(Relaxed));
            match self.shared.fetch(self.entry(layer), self.pages[layer], places, wanted) {
                Some(tier) => drop(self.sources[layer].set(tier)),
                None => self.cancelled.store(true, Relaxed),
            }
        }
        if let Some(load) = Arc::into_inner(self) {
            load.finish();
        }
    }

    fn finish(self) {
        let farthest =
            self.sources.iter().try_fold(Tier::Device, |farthest, source| Some(farthest.max(*source.get()?)));
        if farthest.is_some() {
            self.shared.touch_snapshot(self.owner_id(), &self.name, self.pages.len(), self.stamp);
        }
        let _ = self.outcome.send(farthest);
        if farthest.is_some_and(|tier| tier != Tier::Remote) && self.owner.as_ref().is_none_or(Owner::may_leave_device)
        {
            self.look_for_gap();
        }
    }

    fn entry(&self, layer: usize) -> Entry {
        Entry::page(&self.name.of_layer(layer))
    }

    fn owner_id(&self) -> Option<OwnerId> {
        self.owner.as_ref().map(Owner::id)
    }

    /// Asks whether the remote store has the snapshot, which came from nearer tiers.
    fn look_for_gap(self) {
        let (Shared { stores, gaps, .. }, entry) = (&*self.shared, self.entry(0));
        if let Some(remote) = stores.iter().find(|store| store.tier == Tier::Remote)
            && self.shared.is_worth_storing(self.pages.len(), self.spared)
            && !gaps.was_sent_lately(entry.key)
            && remote.works_but(|| !visible_to(self.owner_id()).any(|owner| remote.contains(owner, entry)))
        {
            gaps.report(entry.key, Gap { root: self.root, first: 0, tokens: self.tokens, owner: self.owner });
        }
    }
}
