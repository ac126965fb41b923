//! One group's pages: reuse of any cached prefix, exact to the token.

use rekindle_kernels::{PAGE_TOKENS, PageCopy, PageId};

use crate::Key;
use crate::index::{Index, Match};
use crate::pool::Pool;

/// The pages of layers that are cached together, such as a model's or its drafter's.
///
/// Full pages are shared and never written again. A partly filled page has one writer, which only appends, so others
/// may copy what it holds at any time.
pub struct PageGroup {
    pool: Pool,
    index: Index,
}

/// One sequence's pages in one group. Hand it back with [`PageGroup::close`].
#[derive(Debug)]
#[must_use = "a table that is dropped leaks its pages"]
pub struct PageTable {
    pages: Vec<PageId>,
    computed: usize,
    /// The key of its last full page, or its root.
    parent: Key,
}

impl PageTable {
    pub fn pages(&self) -> &[PageId] {
        &self.pages
    }

    /// How many of the sequence's tokens have their KV in these pages.
    pub fn computed(&self) -> usize {
        self.computed
    }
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
    pub fn new(pages: usize) -> Self {
        Self { pool: Pool::new(pages), index: Index::default() }
    }

    pub fn usage(&self) -> Usage {
        let total = self.pool.total();
        Usage { total, held: total - self.pool.available(), idle: self.pool.idle() }
    }

    /// How many of `tokens` are cached under `root`.
    pub fn cached(&self, root: Key, tokens: &[u32]) -> usize {
        self.find(root, tokens).tokens()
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
        let mut table = PageTable { computed: prefix.tokens(), pages: prefix.full, parent: prefix.parent };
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

    /// Records that `table` now holds the KV of all of `tokens`, and offers it for reuse.
    pub fn commit(&mut self, table: &mut PageTable, tokens: &[u32]) {
        let unfinished = tokens.chunks(PAGE_TOKENS).zip(&mut table.pages).skip(table.computed / PAGE_TOKENS);
        for (tokens, page) in unfinished {
            self.publish(page, table.parent, tokens);
            if tokens.len() == PAGE_TOKENS {
                table.parent = table.parent.followed_by(tokens);
            }
        }
        table.computed = tokens.len();
    }

    /// Releases a table. What it computed stays cached, and its last pages will be the first to go.
    pub fn close(&mut self, table: PageTable) {
        table.pages.iter().rev().for_each(|&page| self.release(page));
    }

    /// Forgets everything that is cached, unless a table is open. Returns whether it did.
    pub fn clear(&mut self) -> bool {
        let Usage { total, held, .. } = self.usage();
        if held == 0 {
            *self = Self::new(total);
        }
        held == 0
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

    /// Lists `page` as holding `tokens`, keeping no page listed whose tokens another one holds too.
    fn publish(&mut self, page: &mut PageId, parent: Key, tokens: &[u32]) {
        self.index.remove(*page);
        match self.index.closest(parent, tokens) {
            // Arithmetic is exact, so the twin holds the same bits and can stand in.
            Some(Match { page: twin, shared: PAGE_TOKENS, .. }) => {
                self.pool.hold(twin);
                self.release(std::mem::replace(page, twin));
            }
            Some(longer) if longer.shared == tokens.len() => {}
            other => {
                if let Some(shorter) = other.filter(|other| other.shared == other.held) {
                    self.pool.hold(shorter.page);
                    self.index.remove(shorter.page);
                    self.release(shorter.page);
                }
                self.index.insert(*page, parent, tokens);
            }
        }
    }

    fn take_page(&mut self) -> Option<PageId> {
        self.pool.take().inspect(|&page| self.index.remove(page))
    }

    fn release(&mut self, page: PageId) {
        self.pool.release(page, self.index.contains(page));
    }
}
