//! One group's pages: which tokens each holds, and which of them go to the lower tiers.

mod adopt;
mod erase;
mod kept;
mod snapshots;
mod windows;

use std::time::Instant;

use kept::KeptPages;
use rekindle_kernels::{NO_PAGE, PAGE_TOKENS, PageId};

use crate::content::Content;
use crate::index::{Index, Match};
use crate::pool::SlabPool;
use crate::tier::Stamp;
use crate::tiers::{Gap, Reason, Save};
use crate::{GroupKind, Hits, Key, LowerTiers, Owner, OwnerId, PageTable, Tier};

/// Full pages are shared and never written again. A partly filled page has one writer, which only appends, so others
/// may copy what it holds at any time.
pub(crate) struct PageGroup {
    id: usize,
    pub kind: GroupKind,
    index: Index,
    kept: KeptPages,
    pub tiers: Option<LowerTiers>,
    pub watcher: Option<flume::Sender<Change>>,
}

/// A change in the full pages that the device holds, for routers that follow them.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Change {
    /// `parent` is `None` for a sequence's first page.
    Stored {
        key: Key,
        parent: Option<Key>,
        tokens: Vec<u32>,
    },
    Removed(Key),
    Cleared,
}

/// The longest cached run of some tokens, from the depth `first` on.
pub(crate) struct Prefix {
    first: usize,
    full: Vec<PageId>,
    parent: Key,
    partial: Option<Match>,
}

impl Prefix {
    /// Where it ends.
    pub fn tokens(&self) -> usize {
        (self.first + self.full.len()) * PAGE_TOKENS + self.partial.map_or(0, |partial| partial.shared)
    }
}

impl PageGroup {
    pub fn new(id: usize, kind: GroupKind, tiers: Option<LowerTiers>) -> Self {
        Self { id, kind, index: Index::default(), kept: KeptPages::default(), tiers, watcher: None }
    }

    /// What is cached of the first `end` of `tokens`, from the depth `first` on.
    pub fn find(&self, root: Key, tokens: &[u32], first: usize, end: usize) -> Prefix {
        let (skipped, tokens) = tokens[..end.max(first * PAGE_TOKENS)].split_at(first * PAGE_TOKENS);
        let parent = skipped.chunks(PAGE_TOKENS).fold(root, Key::followed_by);
        let mut prefix = Prefix { first, full: Vec::new(), parent, partial: None };
        for tokens in tokens.chunks(PAGE_TOKENS) {
            match self.closest(prefix.parent, tokens) {
                Some(Match { page, shared: PAGE_TOKENS, .. }) => {
                    prefix.full.push(page);
                    prefix.parent = prefix.parent.followed_by(tokens);
                }
                partial => return Prefix { partial, ..prefix },
            }
        }
        prefix
    }

    pub fn closest(&self, parent: Key, tokens: &[u32]) -> Option<Match> {
        self.index.closest(parent, tokens)
    }

    /// Whether the last page of `prefix` is `owner`'s.
    pub fn ends_with_page_of(&self, prefix: &Prefix, owner: &Owner) -> bool {
        let last_page = prefix.partial.map(|partial| partial.page).or(prefix.full.last().copied());
        last_page.is_some_and(|page| self.index.is_owned_by(page, owner.id()))
    }

    /// A table that holds the pages of `prefix`. It takes over a partly matching page only if that loses nothing by it.
    pub fn hold(&self, pool: &mut SlabPool, root: Key, prefix: Prefix, owner: Option<Owner>) -> PageTable {
        let Prefix { first, full, parent, partial } = prefix;
        let partial = partial.filter(|found| found.shared == found.held && pool.holders(self.id, found.page) == 0);
        let public = (first + full.len()) * PAGE_TOKENS + partial.map_or(0, |partial| partial.shared);
        let mut pages = vec![NO_PAGE; first];
        pages.extend(full.into_iter().chain(partial.map(|partial| partial.page)));
        pages[first..].iter().for_each(|&page| pool.hold(self.id, page));
        PageTable {
            group: self.id,
            kind: self.kind,
            hits: Hits { device: if pages.len() > first { public } else { 0 }, ..Hits::default() },
            pages,
            first,
            public,
            private: 0,
            root,
            parent,
            kept: Default::default(),
            owner,
            opened: Stamp::now(),
            loading: None,
        }
    }

    /// Starts filling a newly opened table from the lower tiers, up to `reusable` of its sequence's `tokens`.
    pub fn start_load(&mut self, pool: &mut SlabPool, table: &mut PageTable, tokens: &[u32], reusable: usize) {
        (table.first..table.public / PAGE_TOKENS).for_each(|depth| self.store(pool, table, depth, None));
        table.loading = self.tiers.as_ref().and_then(|tiers| tiers.load(table, tokens, reusable));
    }

    /// Takes in the pages that the table's load brought, if it ends by `deadline`.
    pub fn finish_load(&mut self, pool: &mut SlabPool, table: &mut PageTable, tokens: &[u32], deadline: Instant) {
        let Some(arrivals) = table.loading.as_ref().and_then(|loading| loading.outcome(deadline)) else { return };
        table.loading = None;
        for (tier, end) in arrivals {
            *table.hits.of(tier) += end - table.hits.total();
            self.advance(pool, table, &tokens[..end], Reason::LoadedFrom(tier));
        }
    }

    /// Records that `table` has computed `end` tokens, and offers the `public` ones among them for reuse.
    pub fn commit(&mut self, pool: &mut SlabPool, table: &mut PageTable, public: &[u32], end: usize) {
        if table.computed() < public.len() {
            self.advance(pool, table, public, Reason::Computed);
        }
        table.private = end - table.public;
        self.slide(pool, table);
    }

    /// Releases the table of a sequence of `tokens`. What it computed stays cached, and its last pages will be the
    /// first to go.
    pub fn close(&mut self, pool: &mut SlabPool, mut table: PageTable, tokens: &[u32]) {
        assert!(table.loading.is_none(), "a lower tier is still writing to these pages");
        let last = table.public / PAGE_TOKENS;
        let tail = &tokens[last * PAGE_TOKENS..table.public];
        self.keep_last_window(pool, &mut table, tail);
        // A tail that is not listed is the start of a longer page, which is saved in its own time.
        let has_new_tail = table.public > table.hits.total() && !tail.is_empty() && last >= table.first;
        if has_new_tail
            && table.may_leave_device()
            && (self.index.contains(table.pages[last]) || self.starts_foreign_page(&table, tail))
        {
            self.save(pool, &table, last, Content::new(table.parent, tail), Reason::Computed);
        }
        self.fill_gaps(pool);
        self.release_all(pool, &table);
    }

    pub fn release_all(&mut self, pool: &mut SlabPool, table: &PageTable) {
        table.held().iter().rev().for_each(|&page| self.release(pool, page));
    }

    /// Makes a page the most recently used one.
    pub fn refresh(&mut self, pool: &mut SlabPool, page: PageId) {
        pool.hold(self.id, page);
        self.release(pool, page);
    }

    /// Forgets what a page held.
    pub fn evict(&mut self, page: PageId) {
        self.kept.forget(page);
        if let Some(content) = self.index.remove(page).filter(|content| content.tokens.is_full()) {
            self.report(|| Change::Removed(content.key()));
        }
    }

    /// Frees all pages, of which none may be held. It waits for the writes that are under way.
    pub fn clear(&mut self, pool: &mut SlabPool) {
        self.tiers.iter().for_each(LowerTiers::flush);
        self.unpin_saved(pool);
        self.index.clear().for_each(|page| self.refresh(pool, page));
        self.report(|| Change::Cleared);
    }

    pub fn unpin_saved(&self, pool: &mut SlabPool) {
        self.tiers.iter().flat_map(LowerTiers::copied).for_each(|page| pool.unpin(self.id, page));
    }

    /// Lists the table's pages up to the end of `tokens`, which are there for this `reason`.
    fn advance(&mut self, pool: &mut SlabPool, table: &mut PageTable, tokens: &[u32], reason: Reason) {
        for (depth, tokens) in tokens.chunks(PAGE_TOKENS).enumerate().skip(table.public / PAGE_TOKENS) {
            let (parent, owner) = (table.parent, table.owner_id());
            let is_new = table.may_publish() && self.publish(pool, &mut table.pages[depth], parent, tokens, owner);
            if tokens.len() < PAGE_TOKENS {
                break;
            }
            self.store(pool, table, depth, is_new.then_some(reason));
            table.parent = parent.followed_by(tokens);
            if is_new && table.may_leave_device() {
                let parent = (depth > 0).then_some(parent);
                self.report(|| Change::Stored { key: table.parent, parent, tokens: tokens.to_vec() });
            }
        }
        table.public = tokens.len();
    }

    /// Sends the table's full page at `depth` to the tiers that should have it. `new` says how it came to the device,
    /// if it just has.
    fn store(&mut self, pool: &mut SlabPool, table: &PageTable, depth: usize, new: Option<Reason>) {
        match (self.kind, new) {
            (GroupKind::Window(_), _) => self.keep_if_wanted(pool, table, depth, new.unwrap_or(Reason::Computed)),
            (_, Some(reason)) => self.save_listed(pool, table, depth, reason),
            (_, None) => self.adopt(pool, table, depth),
        }
    }

    fn save_listed(&self, pool: &mut SlabPool, table: &PageTable, depth: usize, reason: Reason) {
        if let Some(content) = self.index.content(table.pages[depth]).filter(|_| table.may_leave_device()) {
            self.save(pool, table, depth, content.clone(), reason);
        }
    }

    fn save(&self, pool: &mut SlabPool, table: &PageTable, depth: usize, content: Content, reason: Reason) {
        let (page, owner, stamp) = (table.pages[depth], table.owner.clone(), table.opened.at_depth(depth));
        self.queue(pool, Save { page, content, owner, stamp, reason });
    }

    /// Sends the remote store what it was found to lack, as far as the device still has it.
    fn fill_gaps(&self, pool: &mut SlabPool) {
        for Gap { root, first, tokens, owner } in self.tiers.as_ref().map(LowerTiers::gaps).unwrap_or_default() {
            let (stamp, reason) = (Stamp::now(), Reason::LackingIn(Tier::Remote));
            for page in self.find(root, &tokens, first, tokens.len()).full {
                let content = self.index.content(page).expect("the page was just found").clone();
                self.queue(pool, Save { page, content, owner: owner.clone(), stamp, reason });
            }
        }
    }

    fn queue(&self, pool: &mut SlabPool, save: Save) {
        let page = save.page;
        if self.tiers.as_ref().is_some_and(|tiers| tiers.save(save)) {
            pool.pin(self.id, page);
        }
    }

    fn report(&self, change: impl FnOnce() -> Change) {
        if let Some(watcher) = &self.watcher {
            // A router that falls behind must not hold up the engine.
            let _ = watcher.try_send(change());
        }
    }

    /// Lists `page` as holding `tokens`, keeping no page listed whose tokens another one holds too. Returns
    /// whether these tokens are new to the device.
    fn publish(
        &mut self,
        pool: &mut SlabPool,
        page: &mut PageId,
        parent: Key,
        tokens: &[u32],
        owner: Option<OwnerId>,
    ) -> bool {
        self.index.remove(*page);
        match self.closest(parent, tokens) {
            // Arithmetic is exact, so the twin holds the same bits and can stand in.
            Some(Match { page: twin, shared: PAGE_TOKENS, .. }) => {
                pool.hold(self.id, twin);
                self.kept.pass_on(*page, twin);
                self.release(pool, std::mem::replace(page, twin));
                false
            }
            Some(longer) if longer.shared == tokens.len() => {
                self.kept.pass_on(*page, longer.page);
                false
            }
            other => {
                if let Some(shorter) = other.filter(|other| other.shared == other.held) {
                    self.kept.pass_on(shorter.page, *page);
                    self.unlist(pool, shorter.page);
                }
                self.index.insert(*page, Content::new(parent, tokens), owner);
                true
            }
        }
    }

    /// A sequence that holds the page keeps it, but nothing finds it again.
    fn unlist(&mut self, pool: &mut SlabPool, page: PageId) {
        self.evict(page);
        self.refresh(pool, page);
    }

    fn release(&mut self, pool: &mut SlabPool, page: PageId) {
        let keep = self.index.contains(page) && (!self.kind.is_window() || self.kept.contains(page));
        if !keep && pool.holders(self.id, page) == 1 {
            self.evict(page);
        }
        pool.release(self.id, page, keep);
    }
}
