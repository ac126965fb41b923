//! Finds out where the lower tiers would let a sequence resume, without loading a page.
//!
//! A full group is simply loaded until a page is missing. A window group's pages are of use only if all of one window
//! are there, and which window that is decides the pages that the sequence must be given. The same holds for
//! the pages of a snapshot.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rekindle_kernels::PAGE_TOKENS;

use super::LowerTiers;
use super::names::Entry;
use super::shared::Shared;
use super::stored_snapshots::StoredSnapshots;
use crate::content::Content;
use crate::kind::{Reach, last_resumable};
use crate::pending::Pending;
use crate::{GroupKind, Key, OwnerId};

pub(crate) struct Search {
    pub tokens: Vec<u32>,
    pub reusable: usize,
    pub owner: Option<OwnerId>,
    pub on_device: Reach,
    /// Where the sequence would take snapshots itself, and so where an earlier one may have.
    pub expected: Vec<usize>,
}

/// One group's tiers, and the sequence's [chain](Key::chain) of keys in it.
type Searched = (Arc<Shared>, Vec<Key>);

impl Search {
    /// Each of the `groups` comes with the sequence's root in it.
    pub fn start(self, groups: &[(&LowerTiers, GroupKind, Key)]) -> Pending<Reach> {
        let (pending, outcome, cancelled) = Pending::new();
        let queue = groups[0].0.loaders.queue();
        let groups = Vec::from_iter(groups.iter().map(|&(tiers, kind, root)| (tiers.shared.clone(), kind, root)));
        queue.push(move || {
            let chained = groups.into_iter().map(|(shared, kind, root)| (kind, (shared, root.chain(&self.tokens))));
            let _ = outcome.send(self.run(chained.collect(), &cancelled));
        });
        pending
    }

    fn run(&self, mut groups: Vec<(GroupKind, Searched)>, cancelled: &AtomicBool) -> Reach {
        let state = groups.pop_if(|(kind, _)| kind.state_layers().is_some());
        let last_snapshot = |end| match &state {
            &Some((GroupKind::State { layers }, (ref shared, ref keys))) => {
                let stored = StoredSnapshots { shared, keys, tokens: &self.tokens, owner: self.owner, layers };
                stored.last_worth_loading(self.on_device.resumable, end, &self.expected, cancelled).unwrap_or(0)
            }
            _ => end,
        };
        let matching = |group: &Searched, depth| if cancelled.load(Relaxed) { 0 } else { self.matching(group, depth) };
        let (full, windows): (Vec<_>, Vec<_>) = groups.into_iter().partition(|(kind, _)| *kind == GroupKind::Full);
        let ends = full.iter().map(|(_, group)| self.end_of_chain(|depth| matching(group, depth)));
        let full = ends.min().unwrap_or(self.reusable);

        let ((kinds, windows), mut known): ((Vec<_>, Vec<_>), _) = (windows.into_iter().unzip(), HashMap::new());
        let resumable = last_resumable(&kinds, self.on_device.resumable, full, last_snapshot, |index, depth| {
            *known.entry((index, depth)).or_insert_with(|| matching(&windows[index], depth))
        });
        Reach { full, resumable }
    }

    /// How many tokens a full group has. Tiers give up a prefix from its end, so bisection finds that.
    fn end_of_chain(&self, matching: impl Fn(usize) -> usize) -> usize {
        let (mut end, mut depths) =
            (self.on_device.full, self.on_device.full / PAGE_TOKENS..self.reusable.div_ceil(PAGE_TOKENS));
        // Most look-ups miss at once.
        let mut depth = depths.start;
        while !depths.is_empty() {
            let tokens = matching(depth);
            if tokens > 0 {
                end = end.max(depth * PAGE_TOKENS + tokens);
            }
            depths = match tokens {
                0 => depths.start..depth,
                PAGE_TOKENS => depth + 1..depths.end,
                _ => break,
            };
            depth = depths.start.midpoint(depths.end);
        }
        end
    }

    /// With how many of the reusable tokens the best page starts that a tier has at `depth`.
    fn matching(&self, (shared, keys): &Searched, depth: usize) -> usize {
        let (start, parent) = (depth * PAGE_TOKENS, keys[depth]);
        let wanted = &self.tokens[start..self.reusable.min(start + PAGE_TOKENS)];
        let page = self.tokens.get(start..start + PAGE_TOKENS).map(|tokens| Entry::page(&Content::new(parent, tokens)));
        let mut most = 0;
        if let Some(host) = &shared.host {
            if page.is_some_and(|page| host.get(page.key).is_some()) {
                return wanted.len();
            }
            most = host.latest_child(parent, wanted[0]).map_or(0, |child| child.shared(wanted));
        }
        for (store, owner) in shared.places(self.owner, self.reusable - self.on_device.resumable) {
            if most == wanted.len() {
                break;
            }
            let Some(child) = store.latest_child(owner, parent, wanted[0]) else { continue };
            most = most.max(child.shared(wanted));
            // The index names only the latest of the pages that start with one token.
            if most < wanted.len() && page.is_some_and(|page| store.contains(owner, page)) {
                return wanted.len();
            }
        }
        most
    }
}
