//! One group's pages: reuse of any cached prefix, exact to the token.

mod adopt;
mod erase;

use std::time::Instant;

use rekindle_kernels::{PAGE_TOKENS, PageCopy, PageId};

use crate::index::{Content, Index, Match};
use crate::pool::Pool;
use crate::tiers::{Gap, Reason, Save, Stamp};
use crate::{Hits, Key, LowerTiers, Owner, OwnerId, PageTable, Tier};

/// The pages of layers that are cached together, such as a model's or its drafter's.
///
/// Full pages are shared and never written again. A partly filled page has one writer, which only appends, so others
/// may copy what it holds at any time.
pub struct PageGroup {
    pool: Pool,
    index: Index,
    tiers: Option<LowerTiers>,
    watcher: Option<flume::Sender<Change>>,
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

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Usage {
    pub total: usize,
    /// In use by sequences.
    pub held: usize,
    /// Kept for reuse until the room is needed.
    pub idle: usize,
}

/// The longest cached start of some tokens.
struct Prefix {
    full: Vec<PageId>,
    parent: Key,
    partial: Option<Match>,
}

impl Prefix {
    fn tokens(&self) -> usize {
        self.full.len() * PAGE_TOKENS + self.partial.map_or(0, |partial| partial.shared)
    }
}

impl PageGroup {
    /// Whatever is computed in these pages is also written to `tiers`.
    pub fn new(pages: usize, tiers: Option<LowerTiers>) -> Self {
        Self { pool: Pool::new(pages), index: Index::default(), tiers, watcher: None }
    }

    pub fn tiers(&self) -> Option<&LowerTiers> {
        self.tiers.as_ref()
    }

    /// Reports every later change to `watcher`, except those that find it full.
    pub fn watch(&mut self, watcher: flume::Sender<Change>) {
        self.watcher = Some(watcher);
    }

    pub fn usage(&self) -> Usage {
        Usage { total: self.pool.total(), held: self.pool.held(), idle: self.pool.idle() }
    }

    /// How many of `tokens` are cached under `root`.
    pub fn cached(&self, root: Key, tokens: &[u32]) -> usize {
        self.find(root, tokens).tokens()
    }

    /// Whether all of `tokens` are cached under `root`, and the page with the last of them is `owner`'s.
    pub fn cached_by(&self, owner: &Owner, root: Key, tokens: &[u32]) -> bool {
        let prefix = self.find(root, tokens);
        let last_page = prefix.partial.map(|partial| partial.page).or(prefix.full.last().copied());
        prefix.tokens() == tokens.len() && last_page.is_some_and(|page| self.index.is_owned_by(page, owner.id()))
    }

    /// Makes a table with room for `length` tokens that starts with as many of `reusable` as are cached, or changes
    /// nothing if pages are short. The copy that this may add to `copies` must run before any page is next written.
    pub fn open(
        &mut self,
        root: Key,
        reusable: &[u32],
        length: usize,
        copies: &mut Vec<PageCopy>,
    ) -> Option<PageTable> {
        assert!(reusable.len() < length, "a sequence computes at least its last token");
        let prefix = self.find(root, reusable);
        let revived = prefix.full.iter().filter(|&&page| self.pool.is_idle(page)).count();
        if length.div_ceil(PAGE_TOKENS) - prefix.full.len() + revived > self.pool.available() {
            return None;
        }
        let cached = prefix.tokens();
        let hits = Hits { device: cached, ..Hits::default() };
        let mut table = PageTable {
            pages: prefix.full,
            public: cached,
            private: 0,
            parent: prefix.parent,
            owner: None,
            hits,
            opened: Stamp::now(),
            loading: None,
        };
        table.pages.iter().for_each(|&page| self.pool.hold(page));
        if let Some(partial) = prefix.partial {
            table.pages.push(self.continue_page(partial, copies)?);
        }
        self.reserve(&mut table, length).then_some(table)
    }

    /// Gives `table` room for `length` tokens, or says that pages ran out first.
    #[must_use]
    pub fn reserve(&mut self, table: &mut PageTable, length: usize) -> bool {
        while table.pages.len() * PAGE_TOKENS < length {
            let Some(page) = self.take_page() else { return false };
            table.pages.push(page);
        }
        true
    }

    /// Starts filling a newly opened table from the lower tiers, up to `reusable` of its sequence's `tokens`. All
    /// copies that [`open`](Self::open) has asked for must be done.
    pub fn start_load(&mut self, table: &mut PageTable, root: Key, tokens: &[u32], reusable: usize) {
        (0..table.public / PAGE_TOKENS).for_each(|depth| self.adopt(table, depth));
        table.loading = self.tiers.as_ref().and_then(|tiers| tiers.load(table, root, tokens, reusable));
    }

    /// Takes in the pages that the table's load brought, if it ends by `deadline`.
    pub fn finish_load(&mut self, table: &mut PageTable, tokens: &[u32], deadline: Instant) {
        let Some(arrivals) = table.loading.as_ref().and_then(|loading| loading.arrivals(deadline)) else { return };
        table.loading = None;
        for (tier, end) in arrivals {
            *table.hits.of(tier) += end - table.public;
            self.advance(table, &tokens[..end], Reason::LoadedFrom(tier));
        }
    }

    /// Records that `table` has computed the KV of all of `tokens`, and offers it for reuse.
    pub fn commit(&mut self, table: &mut PageTable, tokens: &[u32]) {
        self.advance(table, tokens, Reason::Computed);
    }

    /// Releases the table of a sequence of `tokens`. What it computed stays cached, and its last pages will be the
    /// first to go.
    pub fn close(&mut self, table: PageTable, tokens: &[u32]) {
        assert!(!table.is_loading(), "a lower tier is still writing to these pages");
        let last = table.public / PAGE_TOKENS;
        let tail = &tokens[last * PAGE_TOKENS..table.public];
        // A tail that is not listed is the start of a longer page, which is saved in its own time.
        let has_new_tail = table.public > table.hits.total() && !tail.is_empty();
        if has_new_tail
            && table.may_leave_device()
            && (self.index.contains(table.pages[last]) || self.starts_foreign_page(&table, tail))
        {
            self.save(&table, last, tail, Reason::Computed);
        }
        self.fill_gaps();
        table.pages.iter().rev().for_each(|&page| self.release(page));
    }

    /// Forgets everything on the device, and with `lower_tiers` what they hold for this group too, unless a table is
    /// open. Returns whether it did. It waits for the writes that are under way.
    pub fn clear(&mut self, lower_tiers: bool) -> bool {
        if self.pool.held() > 0 {
            return false;
        }
        self.tiers.iter().for_each(LowerTiers::flush);
        self.unpin_saved();
        (self.pool, self.index) = (Pool::new(self.pool.total()), Index::default());
        self.report(|| Change::Cleared);
        !lower_tiers || self.tiers.as_ref().is_none_or(LowerTiers::clear)
    }

    /// Lists the table's pages up to the end of `tokens`, which are there for this `reason`.
    fn advance(&mut self, table: &mut PageTable, tokens: &[u32], reason: Reason) {
        for (depth, tokens) in tokens.chunks(PAGE_TOKENS).enumerate().skip(table.public / PAGE_TOKENS) {
            let (parent, full) = (table.parent, tokens.len() == PAGE_TOKENS);
            let owner = table.owner_id();
            let listed = table.may_publish() && self.publish(&mut table.pages[depth], parent, tokens, owner);
            if listed && full && table.may_leave_device() {
                self.save(table, depth, tokens, reason);
                let key = || parent.followed_by(tokens);
                self.report(|| Change::Stored {
                    key: key(),
                    parent: (depth > 0).then_some(parent),
                    tokens: tokens.to_vec(),
                });
            }
            if full {
                self.adopt(table, depth);
                table.parent = parent.followed_by(tokens);
            }
        }
        table.public = tokens.len();
    }

    /// Hands the page at `depth`, which follows the table's `parent`, to the tiers.
    fn save(&mut self, table: &PageTable, depth: usize, tokens: &[u32], reason: Reason) {
        let (page, content, stamp) =
            (table.pages[depth], Content::new(table.parent, tokens), table.opened.at_depth(depth));
        self.queue(Save { page, content, owner: table.owner.clone(), stamp, reason });
    }

    /// Sends the remote store what it was found to lack, as far as the device still has it.
    fn fill_gaps(&mut self) {
        for Gap { root, tokens, owner } in self.tiers.as_ref().map(LowerTiers::gaps).unwrap_or_default() {
            let (mut parent, stamp) = (root, Stamp::now());
            for (page, tokens) in self.find(root, &tokens).full.into_iter().zip(tokens.chunks(PAGE_TOKENS)) {
                let content = Content::new(parent, tokens);
                parent = content.key();
                self.queue(Save {
                    page,
                    content,
                    owner: owner.clone(),
                    stamp,
                    reason: Reason::LackingIn(Tier::Remote),
                });
            }
        }
    }

    fn queue(&mut self, save: Save) {
        let page = save.page;
        if self.tiers.as_ref().is_some_and(|tiers| tiers.save(save)) {
            self.pool.pin(page);
        }
    }

    fn unpin_saved(&mut self) {
        self.tiers.iter().flat_map(LowerTiers::copied).for_each(|page| self.pool.unpin(page));
    }

    fn report(&self, change: impl FnOnce() -> Change) {
        if let Some(watcher) = &self.watcher {
            // A router that falls behind must not hold up the engine.
            let _ = watcher.try_send(change());
        }
    }

    fn find(&self, root: Key, tokens: &[u32]) -> Prefix {
        let mut prefix = Prefix { full: Vec::new(), parent: root, partial: None };
        for tokens in tokens.chunks(PAGE_TOKENS) {
            match self.index.closest(prefix.parent, tokens) {
                Some(Match { page, shared: PAGE_TOKENS, .. }) => {
                    prefix.full.push(page);
                    prefix.parent = prefix.parent.followed_by(tokens);
                }
                partial => return Prefix { partial, ..prefix },
            }
        }
        prefix
    }

    /// A page of one's own that starts with the shared tokens of `source`.
    fn continue_page(&mut self, source: Match, copies: &mut Vec<PageCopy>) -> Option<PageId> {
        let nothing_to_lose = self.pool.is_idle(source.page) && source.shared == source.held;
        self.pool.hold(source.page);
        if nothing_to_lose {
            return Some(source.page);
        }
        // The source is now the most recently used page, so it is taken only if it is the last one.
        self.release(source.page);
        let page = self.take_page()?;
        if page != source.page {
            copies.push(PageCopy { from: source.page, to: page, tokens: source.shared });
        }
        Some(page)
    }

    /// Lists `page` as holding `tokens`, keeping no page listed whose tokens another one holds too. Returns
    /// whether these tokens are new to the device.
    fn publish(&mut self, page: &mut PageId, parent: Key, tokens: &[u32], owner: Option<OwnerId>) -> bool {
        self.index.remove(*page);
        match self.index.closest(parent, tokens) {
            // Arithmetic is exact, so the twin holds the same bits and can stand in.
            Some(Match { page: twin, shared: PAGE_TOKENS, .. }) => {
                self.pool.hold(twin);
                self.release(std::mem::replace(page, twin));
                false
            }
            Some(longer) if longer.shared == tokens.len() => false,
            other => {
                if let Some(shorter) = other.filter(|other| other.shared == other.held) {
                    self.pool.hold(shorter.page);
                    self.index.remove(shorter.page);
                    self.release(shorter.page);
                }
                self.index.insert(*page, parent, tokens, owner);
                true
            }
        }
    }

    fn take_page(&mut self) -> Option<PageId> {
        self.unpin_saved();
        let page = loop {
            match self.pool.take() {
                Some(page) => break page,
                None if self.pool.idle() == 0 => return None,
                // Waiting for a copy costs far less than preempting a sequence.
                None => self.pool.unpin(self.tiers.as_ref()?.next_copied()?),
            }
        };
        if let Some(evicted) = self.index.remove(page).filter(|content| content.tokens.is_full()) {
            self.report(|| Change::Removed(evicted.key()));
        }
        Some(page)
    }

    fn release(&mut self, page: PageId) {
        self.pool.release(page, self.index.contains(page));
    }
}
