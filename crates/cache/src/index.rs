//! Finds pages by their parent's key and their tokens.

use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Unbounded};

use arrayvec::ArrayVec;
use rekindle_kernels::{PAGE_TOKENS, PageId};

use crate::{Key, OwnerId};

/// What a page holds. In this order siblings lie together, and the one that shares most tokens with a query lies next
/// to it, so a partial match costs no scan.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Content {
    pub parent: Key,
    pub tokens: ArrayVec<u32, PAGE_TOKENS>,
}

impl Content {
    pub fn new(parent: Key, tokens: &[u32]) -> Self {
        Self { parent, tokens: tokens.iter().copied().collect() }
    }

    pub fn key(&self) -> Key {
        self.parent.followed_by(&self.tokens)
    }

    /// How many of `tokens` it starts with.
    pub fn shared(&self, tokens: &[u32]) -> usize {
        self.tokens.iter().zip(tokens).take_while(|(a, b)| a == b).count()
    }

    /// Whether both follow the same page, and one's tokens are the start of the other's.
    pub fn overlaps(&self, other: &Self) -> bool {
        self.parent == other.parent && self.shared(&other.tokens) == self.tokens.len().min(other.tokens.len())
    }
}

/// A page that starts with some of the tokens asked for.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Match {
    pub page: PageId,
    pub shared: usize,
    /// How many tokens the page holds.
    pub held: usize,
}

#[derive(Default)]
pub(crate) struct Index {
    pages: BTreeMap<Content, PageId>,
    contents: BTreeMap<PageId, Content>,
    owners: BTreeMap<PageId, OwnerId>,
}

impl Index {
    /// The child of `parent` that shares the longest start with `tokens`, which are at most a page.
    pub fn closest(&self, parent: Key, tokens: &[u32]) -> Option<Match> {
        let query = Content::new(parent, tokens);
        let after = self.pages.range((Excluded(&query), Unbounded)).next();
        let before = self.pages.range(..=&query).next_back();
        let siblings = [after, before].into_iter().flatten().filter(|(content, _)| content.parent == parent);
        siblings
            .map(|(content, &page)| Match { page, shared: content.shared(tokens), held: content.tokens.len() })
            .filter(|found| found.shared > 0)
            .max_by_key(|found| found.shared)
    }

    /// Lists a page that is not listed, under contents that no other page has.
    pub fn insert(&mut self, page: PageId, parent: Key, tokens: &[u32], owner: Option<OwnerId>) {
        let content = Content::new(parent, tokens);
        self.owners.extend(owner.map(|owner| (page, owner)));
        self.pages.insert(content.clone(), page);
        self.contents.insert(page, content);
    }

    pub fn remove(&mut self, page: PageId) -> Option<Content> {
        let content = self.contents.remove(&page)?;
        self.pages.remove(&content);
        self.owners.remove(&page);
        Some(content)
    }

    pub fn contains(&self, page: PageId) -> bool {
        self.contents.contains_key(&page)
    }

    pub fn owner(&self, page: PageId) -> Option<OwnerId> {
        self.owners.get(&page).copied()
    }

    pub fn owned_by(&self, owner: OwnerId) -> Vec<PageId> {
        self.owners.iter().filter(|&(_, &own)| own == owner).map(|(&page, _)| page).collect()
    }

    /// The pages without an owner that [overlap](Content::overlaps) `content`.
    pub fn unowned_overlapping(&self, content: &Content) -> Vec<PageId> {
        let first_token = Content::new(content.parent, &content.tokens[..1]);
        let siblings = self.pages.range(&first_token..).take_while(|(sibling, _)| sibling.overlaps(&first_token));
        let overlapping = siblings.filter(|(sibling, _)| sibling.overlaps(content)).map(|(_, &page)| page);
        overlapping.filter(|&page| self.owner(page).is_none()).collect()
    }
}
