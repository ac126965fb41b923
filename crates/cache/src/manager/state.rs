//! A sequence's recurrent state on its way: started from a snapshot, copied into further ones, and left as the last.

use std::collections::BTreeMap;
use std::time::Instant;

use rekindle_kernels::state::{Snapshot, StateSpan};
use rekindle_kernels::{PAGE_TOKENS, PageCopy, PageId};

use super::{CacheManager, Lookup, PageOp, SequencePages};
use crate::Tier;
use crate::content::Content;
use crate::state::{HeldSnapshot, Purpose, SequenceState};
use crate::tier::Stamp;

impl CacheManager {
    /// Whether the model has recurrent layers.
    pub fn has_state(&self) -> bool {
        self.state_group().is_some()
    }

    /// Whether the KV of so many `tokens` takes less memory than a recurrent state does, or only one page beside it.
    pub fn is_mostly_state(&self, tokens: usize) -> bool {
        self.has_state() && tokens / PAGE_TOKENS * self.layout.page_bytes() < self.layout.state_bytes()
    }

    /// The state for the sequence's next step, after which no step starts before `confirmed`. It takes the snapshots that
    /// are due among the `public` tokens, as far as there are pages, and counts them off `spare_snapshots`.
    pub fn plan_state(
        &mut self,
        sequence: &mut SequencePages,
        public: &[u32],
        confirmed: usize,
        spare_snapshots: &mut usize,
    ) -> Option<StateSpan> {
        let (group, state) = self.state_group().zip(sequence.state.as_mut())?;
        let confirmed = confirmed.max(state.confirmed);
        let mut due = state.due_snapshots(confirmed, public.len());
        // If pages are short, forks come first, and then the latest.
        due.sort_by_key(|&(position, purpose)| (purpose, position));
        for (position, purpose) in due.into_iter().rev().take(*spare_snapshots) {
            let Some(pages) = self.take_snapshot_pages(group, state, position) else { break };
            sequence.tables.iter_mut().for_each(|table| table.keep_window(position));
            state.taking.push(HeldSnapshot { snapshot: Snapshot { position, pages }, purpose });
        }
        state.taking.sort_by_key(|taken| taken.snapshot.position);
        *spare_snapshots -= state.taking.len();
        let snapshots = state.taking.iter().map(|taken| taken.snapshot.clone()).collect();
        Some(StateSpan { pages: state.pages.clone(), confirmed, snapshots })
    }

    pub(super) fn state_group(&self) -> Option<usize> {
        self.layout.state_group()
    }

    /// A state that is to start at `goal`, and holds the device's snapshot there, if there is one. It has no pages yet.
    pub(super) fn hold_state(&mut self, lookup: &Lookup, goal: usize) -> Option<SequenceState> {
        let (group, start) = (self.state_group()?, goal.max(lookup.imported));
        let root = lookup.root.in_group(&self.roots, group);
        let name = (start > 0).then(|| Content::snapshot(root, &lookup.tokens[..start]));
        let held = name.and_then(|name| self.groups[group].hold_snapshot(&mut self.pool, &name)).map(|pages| {
            let is_shared = self.pool.holders(group, pages[0]) > 1;
            let purpose = if is_shared { Purpose::Fork } else { Purpose::Likely };
            HeldSnapshot { snapshot: Snapshot { position: start, pages }, purpose }
        });
        let last_snapshot = held.as_ref().map_or(0, |_| start);
        let computed =
            if start == lookup.imported { last_snapshot.max(start.saturating_sub(1)) } else { last_snapshot };
        Some(SequenceState {
            pages: Vec::new(),
            root,
            start,
            prompt_end: lookup.tokens.len(),
            computed,
            public: computed,
            confirmed: start,
            last_snapshot,
            wanted: BTreeMap::new(),
            taking: Vec::new(),
            source: held.as_ref().map(|_| Tier::Device),
            held,
            common: lookup.common,
            is_continued: lookup.is_continued,
            owner: lookup.owner.cloned(),
            opened: Stamp::now(),
            loading: None,
        })
    }

    /// The pages that must be free for `state` to start: its own, and those of one snapshot unless it holds one.
    pub(super) fn pages_to_start(&self, state: &SequenceState) -> usize {
        self.state_layers() * if state.held.is_some() { 1 } else { 2 }
    }

    /// Gives `state` its promised pages, filled from the snapshot that it holds, or else with zeros.
    pub(super) fn allocate_state(&mut self, state: &mut SequenceState) -> bool {
        let group = self.groups.len() - 1;
        for layer in 0..self.state_layers() {
            let Some(page) = self.take_page(group) else { return false };
            state.pages.push(page);
            self.ops.push(match &state.held {
                Some(HeldSnapshot { snapshot, .. }) => PageOp::Copy {
                    group,
                    copy: PageCopy { from: snapshot.pages[layer], to: page, tokens: PAGE_TOKENS },
                },
                None => PageOp::Zero { group, pages: page..page + 1 },
            });
        }
        true
    }

    /// Starts loading the state's snapshot if the device lacked it. Either way the tiers learn that it is in use.
    pub(super) fn start_state_load(&mut self, state: &mut SequenceState, lookup: &Lookup) {
        let (tokens, group) = (&lookup.tokens[..state.start], self.groups.last_mut().expect("a state has a group"));
        let earlier =
            Vec::from_iter(lookup.resume_points.union(lookup.forks).copied().filter(|&end| end < state.start));
        group.renew_snapshots(&mut self.pool, state, tokens, earlier);
        if let Some(held) = &state.held {
            group.adopt_snapshot(&mut self.pool, state, tokens, &held.snapshot.pages);
        } else if state.start == lookup.imported {
            return;
        }
        state.loading = group.tiers.as_ref().and_then(|tiers| tiers.load_snapshot(state, tokens));
    }

    /// Records that the state has processed `end` tokens, and lists the snapshots that the step has taken of the `public` ones.
    pub(super) fn commit_state(&mut self, state: &mut SequenceState, public: &[u32], end: usize) {
        state.computed = state.computed.max(end);
        state.public = state.computed.min(public.len());
        let group = self.groups.last_mut().expect("a state has a group");
        for HeldSnapshot { snapshot: Snapshot { position, pages }, purpose } in std::mem::take(&mut state.taking) {
            let pages = group.publish_snapshot(&mut self.pool, state, &public[..position], pages);
            state.last_snapshot = position;
            let taken = HeldSnapshot { snapshot: Snapshot { position, pages }, purpose };
            let released = if purpose == Purpose::Fork { state.held.replace(taken) } else { Some(taken) };
            released.iter().for_each(|released| group.release_snapshot(&mut self.pool, &released.snapshot.pages));
        }
        if state.computed >= state.prompt_end {
            self.release_unless_fork(state);
        }
    }

    /// Releases the state of a sequence of `tokens`. Its pages stay cached as a snapshot, if that is worth it.
    pub(super) fn close_state(&mut self, mut state: SequenceState, tokens: &[u32]) {
        assert!(state.loading.is_none(), "a lower tier is still writing to these pages");
        let (group, mut pages) =
            (self.groups.last_mut().expect("a state has a group"), std::mem::take(&mut state.pages));
        if state.is_worth_keeping() {
            pages = group.publish_snapshot(&mut self.pool, &state, &tokens[..state.computed], pages);
        }
        group.fill_snapshot_gaps(&mut self.pool);
        group.release_snapshot(&mut self.pool, &pages);
        for HeldSnapshot { snapshot, .. } in state.taking.iter().chain(&state.held) {
            group.release_snapshot(&mut self.pool, &snapshot.pages);
        }
    }

    fn state_layers(&self) -> usize {
        self.groups.last().map_or(0, |group| group.state_layers())
    }

    /// Zeroed pages for a snapshot at `position`. If there are none, the one that `state` started from makes way for it, unless the
    /// new one is only a little further: the old one may be a system prompt's, which others need.
    fn take_snapshot_pages(&mut self, group: usize, state: &mut SequenceState, position: usize) -> Option<Vec<PageId>> {
        let layers = self.state_layers();
        if !self.promise(&[], &[], layers) {
            if position - state.start >= state.start / 4 {
                self.release_unless_fork(state);
            }
            self.promise(&[], &[], layers).then_some(())?;
        }
        let pages = Vec::from_iter((0..layers).map_while(|_| self.take_page(group)));
        if pages.len() < layers {
            self.groups[group].release_snapshot(&mut self.pool, &pages);
            return None;
        }
        self.ops.extend(pages.iter().map(|&page| PageOp::Zero { group, pages: page..page + 1 }));
        Some(pages)
    }

    fn release_unless_fork(&mut self, state: &mut SequenceState) {
        if let Some((group, held)) =
            self.groups.last_mut().zip(state.held.take_if(|held| held.purpose != Purpose::Fork))
        {
            group.release_snapshot(&mut self.pool, &held.snapshot.pages);
        }
    }
}

impl SequenceState {
    /// Takes in its snapshot, if the load ends by `deadline`.
    pub(super) fn finish_load(&mut self, deadline: Instant) {
        let Some(source) = self.loading.as_ref().and_then(|loading| loading.outcome(deadline)) else { return };
        (self.loading, self.source) = (None, source);
        if source.is_some() {
            (self.computed, self.public) = (self.start, self.start);
        }
    }
}
