//! Gives a new sequence the longest prefix at which all groups can resume, from the device and the lower tiers.
//!
//! Full groups take what the device has and load until a page is missing. With windows or recurrent state the
//! position has to be chosen first: the sequence is opened where the device can resume, and again if the lower tiers
//! have a later window or snapshot.

use std::time::Instant;

use rekindle_kernels::{PAGE_TOKENS, PageCopy};

use super::{CacheManager, Lookup, PageOp, Retry, SequencePages};
use crate::group::PageGroup;
use crate::kind::{Reach, last_resumable};
use crate::state::{MIN_SNAPSHOT_GAP, Purpose};
use crate::tiers::Search;
use crate::{GroupKind, Key, Owner, PageTable};

/// So many cached tokens are computed again if the optional group lacks them. Else one chat template's head would keep
/// a drafter out.
const WORTH_RECOMPUTING: usize = 128;
/// Two questions about one text often start with the same few words, and a snapshot after those would serve no third.
const JUNCTION_MARGIN: usize = 16;

#[derive(Debug, Clone, Copy)]
pub enum LoadState {
    /// Lower tiers may be writing to the sequence's pages, so it can be neither computed nor closed.
    Loading,
    Ready,
    /// The sequence must be closed, and opened again with this.
    Retry(Retry),
}

impl CacheManager {
    /// How many of the sequence's tokens the device would spare it.
    pub fn resumable(&self, lookup: &Lookup) -> usize {
        self.reach(lookup, lookup.limit()).resumable
    }

    /// Whether the device has all of `tokens`, with a snapshot near their end if the model needs one, and the page with
    /// the last of them is `owner`'s.
    pub fn is_cached_by(&self, owner: &Owner, root: Key, tokens: &[u32]) -> bool {
        let (end, group) = (tokens.len(), self.first_full_group().unwrap_or(0));
        let (own, root_in_group) = (&self.groups[group], root.in_group(&self.roots, group));
        let Reach { full, resumable } = self.reach(&Lookup::new(root, tokens), end);
        let least = if self.has_state() { end.saturating_sub(MIN_SNAPSHOT_GAP) } else { end };
        full == end
            && resumable >= least
            && own.ends_with_page_of(&own.find(root_in_group, tokens, own.kind.pages_before(end).start, end), owner)
    }

    /// Gives a sequence what the device has of its start, and further pages: for all its tokens in full groups, and for
    /// one window in the others. It takes none if pages are short.
    pub fn open(&mut self, lookup: &Lookup) -> Option<SequencePages> {
        assert!(lookup.reusable < lookup.tokens.len(), "a sequence computes at least its last token");
        self.try_open(lookup).or_else(|| {
            // Its cached pages may be scattered over so many slabs that they leave none to another group.
            let fits = lookup.tokens.len().div_ceil(PAGE_TOKENS) <= self.layout.longest_sequence();
            (fits && self.clear(false)).then(|| self.try_open(lookup))?
        })
    }

    /// Starts filling newly opened pages from the lower tiers. The [ops](Self::take_ops) that opening left must be
    /// done.
    pub fn start_load(&mut self, sequence: &mut SequencePages, lookup: &Lookup) {
        if sequence.goal < lookup.limit() && lookup.retry.found.is_none() {
            let searched = |index: usize| {
                let group = &self.groups[index];
                Some((group.tiers.as_ref()?, group.kind, lookup.root.in_group(&self.roots, index)))
            };
            let groups = (0..sequence.required).chain(self.state_group()).map(searched);
            sequence.search = groups.collect::<Option<Vec<_>>>().map(|groups| {
                let expected = lookup.resume_points.union(lookup.forks).copied().collect();
                let (reusable, owner) = (lookup.limit(), lookup.owner.map(Owner::id));
                let on_device = self.reach(lookup, reusable);
                Search { tokens: lookup.tokens.to_vec(), reusable, owner, on_device, expected }.start(&groups)
            });
        }
        if sequence.search.is_none() {
            self.load_tables(sequence, lookup);
        }
    }

    /// Takes in what the load has brought by `deadline`.
    pub fn finish_load(&mut self, sequence: &mut SequencePages, lookup: &Lookup, deadline: Instant) -> LoadState {
        if let Some(search) = &sequence.search {
            let Some(found) = search.outcome(deadline) else { return LoadState::Loading };
            sequence.search = None;
            if found.resumable > sequence.goal {
                return LoadState::Retry(Retry { found: Some(found), ..lookup.retry });
            }
            self.keep_junction(sequence, lookup, found.full);
            self.load_tables(sequence, lookup);
        }
        for table in &mut sequence.tables {
            self.groups[table.group].finish_load(&mut self.pool, table, lookup.tokens, deadline);
        }
        sequence.state.iter_mut().for_each(|state| state.finish_load(deadline));
        if sequence.is_loading() {
            return LoadState::Loading;
        }
        match self.lower_limit(sequence, lookup) {
            Some(limit) => LoadState::Retry(Retry { limit: Some(limit), found: None }),
            None => {
                let computed = sequence.computed();
                if let Some(lacking) =
                    sequence.tables.pop_if(|last| self.is_optional(last) && last.computed() < computed)
                {
                    self.groups[lacking.group].close(&mut self.pool, lacking, lookup.tokens);
                }
                LoadState::Ready
            }
        }
    }

    /// Where the sequence has to start again, if its loaded groups cannot or should not go on as they are.
    fn lower_limit(&self, sequence: &SequencePages, lookup: &Lookup) -> Option<usize> {
        let (computed, tables) = (sequence.computed(), sequence.tables());
        let agree = match self.layout.resumes_anywhere() {
            true => tables.iter().all(|table| table.computed() == computed),
            false => computed >= sequence.goal,
        };
        // An import fills in whatever each group lacks.
        if !agree && sequence.goal > lookup.imported {
            // A snapshot that failed to load says nothing of the earlier ones.
            return Some(tables.iter().map(PageTable::computed).fold(sequence.goal - 1, usize::min));
        }
        let optional = sequence.optional()?.computed();
        let is_near = |position: usize| (1..=WORTH_RECOMPUTING).contains(&computed.saturating_sub(position));
        (is_near(optional) && is_near(self.reach(lookup, optional).resumable)).then_some(optional)
    }

    fn is_optional(&self, table: &PageTable) -> bool {
        self.layout.groups[table.group].optional
    }

    /// How far the device has the sequence's first `end` tokens.
    fn reach(&self, &Lookup { root, tokens, packed, .. }: &Lookup, end: usize) -> Reach {
        let groups =
            self.required().iter().enumerate().map(|(index, group)| (group, root.in_group(&self.roots, index)));
        let (full, windows): (Vec<_>, Vec<_>) = groups.partition(|(group, _)| group.kind == GroupKind::Full);
        let ends = full.iter().map(|(group, root)| group.find(*root, tokens, packed / PAGE_TOKENS, end).tokens());
        let full = ends.fold(end, usize::min);

        let kinds = Vec::from_iter(windows.iter().map(|(group, _)| group.kind));
        let keys = Vec::from_iter(windows.iter().map(|(_, root)| root.chain(&tokens[..full])));
        let state = self.state_group().map(|index| (index, root.in_group(&self.roots, index).chain(&tokens[..full])));
        let last_snapshot =
            |end| state.as_ref().map_or(end, |(index, keys)| self.groups[*index].last_snapshot(keys, tokens, end));
        let resumable = last_resumable(&kinds, 0, full, last_snapshot, |index, depth| {
            let page = &tokens[depth * PAGE_TOKENS..full.min((depth + 1) * PAGE_TOKENS)];
            windows[index].0.closest(keys[index][depth], page).map_or(0, |found| found.shared)
        });
        Reach { full, resumable }
    }

    fn try_open(&mut self, lookup: &Lookup) -> Option<SequencePages> {
        let (limit, found) = (lookup.limit(), lookup.retry.found.unwrap_or_default());
        let Reach { full, resumable } = if self.layout.resumes_anywhere() {
            Reach { full: limit, resumable: limit }
        } else {
            self.reach(lookup, limit)
        };
        let goal = resumable.max(found.resumable).max(lookup.imported).min(limit);

        let required = self.required().len();
        let count = if lookup.with_optional { self.kv_groups() } else { required };
        let (mut tables, lengths): (Vec<_>, Vec<_>) = (0..count).map(|group| self.hold(group, lookup, goal)).unzip();
        let mut state = self.hold_state(lookup, goal);
        let state_pages = state.as_ref().map_or(0, |state| self.pages_to_start(state));
        let has_pages = self.promise(&tables, &lengths, state_pages)
            && tables.iter_mut().all(|table| self.copy_partial_page(table, lookup.tokens, goal))
            && self.extend(&mut tables, &lengths)
            && state.iter_mut().all(|state| self.allocate_state(state));
        if !has_pages {
            state.into_iter().for_each(|state| self.close_state(state, lookup.tokens));
            tables.iter().for_each(|table| self.groups[table.group].release_all(&mut self.pool, table));
            return None;
        }
        let mut sequence = SequencePages { tables, required, state, goal, search: None };
        lookup.resume_points.iter().chain([&goal]).for_each(|&position| sequence.add_resume_point(position));
        lookup.forks.iter().for_each(|&position| sequence.add_fork(position));
        self.keep_junction(&mut sequence, lookup, full.max(found.full));
        Some(sequence)
    }

    /// A table with the group's cached pages towards `goal`, and the length that it must have before it is admitted.
    fn hold(&mut self, index: usize, lookup: &Lookup, goal: usize) -> (PageTable, usize) {
        let group: &PageGroup = &self.groups[index];
        let (root, pages) = (lookup.root.in_group(&self.roots, index), lookup.tokens.len().div_ceil(PAGE_TOKENS));
        let first = match group.kind {
            GroupKind::Full => lookup.packed / PAGE_TOKENS,
            window => window.pages_before(goal.max(lookup.imported)).start,
        };
        let table =
            group.hold(&mut self.pool, root, group.find(root, lookup.tokens, first, goal), lookup.owner.cloned());
        (table, first + group.kind.pages_held(pages - first))
    }

    /// Adds a page that starts with as many of the next tokens up to `goal` as a cached one does.
    fn copy_partial_page(&mut self, table: &mut PageTable, tokens: &[u32], goal: usize) -> bool {
        let (group, start) = (table.group, table.pages.len() * PAGE_TOKENS);
        let wanted = tokens.get(start..goal.min(start + PAGE_TOKENS)).filter(|_| table.public == start);
        let Some(source) = wanted.and_then(|wanted| self.groups[group].closest(table.parent, wanted)) else {
            return true;
        };
        // The source is now the most recently used page, so it is taken only if it is the last one.
        self.groups[group].refresh(&mut self.pool, source.page);
        let Some(page) = self.take_page(group) else { return false };
        if page != source.page {
            self.ops
                .push(PageOp::Copy { group, copy: PageCopy { from: source.page, to: page, tokens: source.shared } });
        }
        table.pages.push(page);
        table.public += source.shared;
        table.hits.device = table.public;
        true
    }

    /// Two texts part where the full groups' hit ends, so a third is likely to part there too.
    fn keep_junction(&self, sequence: &mut SequencePages, lookup: &Lookup, position: usize) {
        match &mut sequence.state {
            // This hit ends just before a snapshot that failed to load, which is better written again.
            Some(state) if lookup.retry.limit == Some(position) => state.want(position + 1, Purpose::Likely),
            Some(state) => state.want(position.saturating_sub(JUNCTION_MARGIN), Purpose::Likely),
            None if self.first_full_group().is_some() => sequence.add_resume_point(position),
            None => {}
        }
    }

    fn load_tables(&mut self, sequence: &mut SequencePages, lookup: &Lookup) {
        for table in &mut sequence.tables {
            self.groups[table.group].start_load(&mut self.pool, table, lookup.tokens, sequence.goal);
        }
        sequence.state.iter_mut().for_each(|state| self.start_state_load(state, lookup));
    }
}
