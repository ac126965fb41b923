//! The group of recurrent state, whose cached pages are snapshots.
//!
//! A snapshot has a page for each layer. Each is listed, stored and evicted by itself, under the tokens up to the
//! snapshot's position. They are always used together, so they also leave together, and a snapshot that lacks any of
//! them is a miss.

use rekindle_kernels::{PAGE_TOKENS, PageId};

use super::PageGroup;
use crate::content::Content;
use crate::pool::SlabPool;
use crate::state::SequenceState;
use crate::tier::Stamp;
use crate::tiers::{Gap, Reason, Save};
use crate::{Key, LowerTiers, Owner, Tier};

impl PageGroup {
    pub fn state_layers(&self) -> usize {
        self.kind.state_layers().unwrap_or(0)
    }

    /// The pages of a snapshot, by layer, if the device has all of them.
    pub fn find_snapshot(&self, name: &Content) -> Option<Vec<PageId>> {
        (0..self.state_layers()).map(|layer| self.index.page(&name.of_layer(layer))).collect()
    }

    /// The last position up to `end` at which the device has a snapshot of `tokens`, or 0. `keys` is their chain.
    pub fn last_snapshot(&self, keys: &[Key], tokens: &[u32], end: usize) -> usize {
        let depths = (0..end.div_ceil(PAGE_TOKENS)).rev().filter(|&depth| self.index.has_children(keys[depth]));
        let mut positions =
            depths.flat_map(|depth| (depth * PAGE_TOKENS + 1..=end.min((depth + 1) * PAGE_TOKENS)).rev());
        positions.find(|&end| self.find_snapshot(&Content::snapshot_in(keys, &tokens[..end])).is_some()).unwrap_or(0)
    }

    /// Lists `pages` as the snapshot of `state` after `tokens`, and sends them to the lower tiers. Returns the pages
    /// that the caller holds in their place, which are others if the device had this snapshot already.
    pub fn publish_snapshot(
        &mut self,
        pool: &mut SlabPool,
        state: &SequenceState,
        tokens: &[u32],
        pages: Vec<PageId>,
    ) -> Vec<PageId> {
        let name = Content::snapshot(state.root, tokens);
        if let Some(twin) = self.hold_snapshot(pool, &name) {
            self.release_snapshot(pool, &pages);
            self.adopt_snapshot(pool, state, tokens, &twin);
            return twin;
        }
        if state.owner.as_ref().is_some_and(Owner::is_erased) {
            return pages;
        }
        for (layer, &page) in pages.iter().enumerate() {
            let content = name.of_layer(layer);
            self.index.page(&content).into_iter().for_each(|leftover| self.unlist(pool, leftover));
            self.index.insert(page, content, state.owner.as_ref().map(Owner::id));
        }
        let loaded_from = state.source.filter(|&tier| tier != Tier::Device && tokens.len() == state.start);
        let reason = loaded_from.map_or(Reason::Computed, Reason::LoadedFrom);
        self.save_own_snapshot(pool, state, &pages, tokens.len(), reason);
        pages
    }

    pub fn hold_snapshot(&self, pool: &mut SlabPool, name: &Content) -> Option<Vec<PageId>> {
        self.find_snapshot(name).inspect(|pages| pages.iter().for_each(|&page| pool.hold(self.id, page)))
    }

    pub fn release_snapshot(&mut self, pool: &mut SlabPool, pages: &[PageId]) {
        pages.iter().for_each(|&page| self.release(pool, page));
    }

    /// Renews the last snapshot of `tokens` up to each of the rising `ends`, on the device and in the lower tiers. Else a
    /// long conversation would evict its own earlier snapshots, to which an edit returns.
    pub fn renew_snapshots(&mut self, pool: &mut SlabPool, state: &SequenceState, tokens: &[u32], ends: Vec<usize>) {
        let (keys, mut position) = (state.root.chain(tokens), usize::MAX);
        for &end in ends.iter().rev() {
            if end < position {
                position = self.last_snapshot(&keys, tokens, end);
                let name = (position > 0).then(|| Content::snapshot_in(&keys, &tokens[..position]));
                let pages = name.and_then(|name| self.find_snapshot(&name)).unwrap_or_default();
                pages.into_iter().for_each(|page| self.refresh(pool, page));
            }
        }
        self.tiers.iter().for_each(|tiers| tiers.renew_snapshots(state, tokens, keys.clone(), ends.clone()));
    }

    /// Stores the held snapshot after `tokens` under the name of the state's owner, if only other owners have stored it.
    pub fn adopt_snapshot(&mut self, pool: &mut SlabPool, state: &SequenceState, tokens: &[u32], pages: &[PageId]) {
        let owner = state.owner.as_ref().map(Owner::id);
        if self.index.is_foreign(pages[0], owner) && state.owner.as_ref().is_none_or(Owner::may_leave_device) {
            pages.iter().for_each(|&page| self.index.add_owner(page, owner));
            self.save_own_snapshot(pool, state, pages, tokens.len(), Reason::Computed);
        }
    }

    /// Sends the remote store the snapshots that it was found to lack, if the device still has them.
    pub fn fill_snapshot_gaps(&self, pool: &mut SlabPool) {
        for Gap { root, tokens, owner, .. } in self.tiers.iter().flat_map(|tiers| tiers.gaps()) {
            if let Some(pages) = self.find_snapshot(&Content::snapshot(root, &tokens)) {
                self.save_snapshot(pool, &pages, tokens.len(), &owner, Stamp::now(), Reason::LackingIn(Tier::Remote));
            }
        }
    }

    fn save_own_snapshot(
        &self,
        pool: &mut SlabPool,
        state: &SequenceState,
        pages: &[PageId],
        position: usize,
        reason: Reason,
    ) {
        let pays = |tiers: &LowerTiers| tiers.is_worth_storing(pages.len(), state.spared_by(position));
        if self.tiers.as_ref().is_some_and(pays) && state.owner.as_ref().is_none_or(Owner::may_leave_device) {
            self.save_snapshot(pool, pages, position, &state.owner, state.opened, reason);
        }
    }

    fn save_snapshot(
        &self,
        pool: &mut SlabPool,
        pages: &[PageId],
        position: usize,
        owner: &Option<Owner>,
        opened: Stamp,
        reason: Reason,
    ) {
        // A search asks for the first layer's page, so that one is written last.
        for &page in pages.iter().rev() {
            if let Some(content) = self.index.content(page).cloned() {
                let stamp = opened.at_depth(position / PAGE_TOKENS);
                self.queue(pool, Save { page, content, owner: owner.clone(), stamp, reason });
            }
        }
    }
}
