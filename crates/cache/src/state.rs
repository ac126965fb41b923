//! One sequence's recurrent state, and the positions at which snapshots of it are taken.

use std::collections::BTreeMap;

use rekindle_kernels::PageId;
use rekindle_kernels::state::Snapshot;

use crate::pending::Pending;
use crate::tier::Stamp;
use crate::{Hits, Key, Owner, Tier};

/// A long text gets a snapshot after every so many tokens.
pub const SNAPSHOT_INTERVAL: usize = 4096;
/// A snapshot takes as much memory as thousands of tokens' KV, so none is taken or loaded to spare fewer than this.
pub const MIN_SNAPSHOT_GAP: usize = 32;

/// Why a snapshot is wanted.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Purpose {
    /// A later sequence may resume there.
    Likely,
    /// Other sequences will resume there, so it stays on the device for as long as this one runs.
    Fork,
}

/// A snapshot on the device that a sequence keeps from being evicted.
pub(crate) struct HeldSnapshot {
    pub snapshot: Snapshot,
    /// Unless it is a fork, it is held only until the prompt has been computed.
    pub purpose: Purpose,
}

pub struct SequenceState {
    /// By layer. They are written in place, so no other sequence can find them.
    pub(crate) pages: Vec<PageId>,
    pub(crate) root: Key,
    /// Where it starts once it has been copied, loaded or imported.
    pub(crate) start: usize,
    pub(crate) prompt_end: usize,
    /// The tokens that it has processed, and how many of them the cache may know of.
    pub(crate) computed: usize,
    pub(crate) public: usize,
    /// What the last step confirmed. No snapshot can be taken before that.
    pub(crate) confirmed: usize,
    /// The position of its latest snapshot on the device, or 0.
    pub(crate) last_snapshot: usize,
    pub(crate) wanted: BTreeMap<usize, Purpose>,
    /// Those that the step under way writes.
    pub(crate) taking: Vec<HeldSnapshot>,
    pub(crate) held: Option<HeldSnapshot>,
    /// These two are as in its [`Lookup`](crate::Lookup).
    pub(crate) common: usize,
    pub(crate) is_continued: bool,
    pub(crate) owner: Option<Owner>,
    pub(crate) opened: Stamp,
    /// The tier of the snapshot that it started from.
    pub(crate) source: Option<Tier>,
    pub(crate) loading: Option<Pending<Option<Tier>>>,
}

impl SequenceState {
    /// By layer.
    pub fn pages(&self) -> &[PageId] {
        &self.pages
    }

    /// How many of the sequence's tokens it has processed. It is one short of an import that is still to come.
    pub fn computed(&self) -> usize {
        self.computed
    }

    /// Its own pages, and those of the snapshot that it holds.
    pub fn held_pages(&self) -> impl Iterator<Item = &PageId> {
        self.pages.iter().chain(self.held.iter().flat_map(|held| &held.snapshot.pages))
    }

    pub(crate) fn hits(&self) -> Option<Hits> {
        let mut hits = Hits::default();
        *hits.of(self.source?) = self.start;
        Some(hits)
    }

    pub(crate) fn want(&mut self, position: usize, purpose: Purpose) {
        if position >= self.confirmed {
            let known = self.wanted.entry(position).or_insert(purpose);
            *known = purpose.max(*known);
        }
    }

    /// Moves on to `confirmed`, and returns the snapshots that are due on the way, up to the position `public`.
    pub(crate) fn due_snapshots(&mut self, confirmed: usize, public: usize) -> Vec<(usize, Purpose)> {
        let intervals =
            ((self.confirmed + 1).next_multiple_of(SNAPSHOT_INTERVAL)..=confirmed).step_by(SNAPSHOT_INTERVAL);
        intervals.for_each(|position| self.want(position, Purpose::Likely));
        self.confirmed = confirmed;

        let mut last_held = self.held.as_ref().map_or(0, |held| held.snapshot.position);
        let (mut last, mut due) = (self.last_snapshot, Vec::new());
        for (position, purpose) in self.wanted.extract_if(..=confirmed, |_, _| true) {
            let previous_snapshot = if purpose == Purpose::Fork { last_held } else { last };
            if position >= previous_snapshot + MIN_SNAPSHOT_GAP && position <= public {
                due.push((position, purpose));
                last = position;
                last_held = if purpose == Purpose::Fork { position } else { last_held };
            } else if let Some(held) = self.held.as_mut().filter(|held| held.snapshot.position == previous_snapshot) {
                held.purpose = purpose.max(held.purpose);
            }
        }
        due
    }

    /// The tokens that a snapshot at `position` spares a sequence which has the snapshot of their common start.
    pub(crate) fn spared_by(&self, position: usize) -> usize {
        if position > self.common { position - self.common } else { position }
    }

    /// Whether its pages are worth keeping as a snapshot, now that the sequence leaves.
    pub(crate) fn is_worth_keeping(&self) -> bool {
        let has_moved = self.computed > self.start && self.computed >= self.last_snapshot + MIN_SNAPSHOT_GAP;
        self.is_continued && has_moved && self.public == self.computed
    }
}
