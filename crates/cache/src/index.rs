//! Finds pages by their parent's key and their tokens.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound::{Excluded, Unbounded};

use rekindle_kernels::PageId;

use crate::content::Content;
use crate::{Key, OwnerId, TextKeys};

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
    /// Whose sequences have stored each page. A page that is stored without an owner serves all, and is not in here.
    owners: BTreeMap<PageId, BTreeSet<OwnerId>>,
    owned: BTreeSet<(OwnerId, PageId)>,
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

    pub fn page(&self, content: &Content) -> Option<PageId> {
        self.pages.get(content).copied()
    }

    pub fn has_children(&self, parent: Key) -> bool {
        self.children(parent).next().is_some()
    }

    /// Lists a page that is not listed, under contents that no other page has.
    pub fn insert(&mut self, page: PageId, content: Content, owner: Option<OwnerId>) {
        self.add_owner(page, owner);
        self.pages.insert(content.clone(), page);
        self.contents.insert(page, content);
    }

    pub fn remove(&mut self, page: PageId) -> Option<Content> {
        let content = self.contents.remove(&page)?;
        self.pages.remove(&content);
        self.add_owner(page, None);
        Some(content)
    }

    /// Empties it, and returns the pages that it listed.
    pub fn clear(&mut self) -> impl Iterator<Item = PageId> + use<> {
        std::mem::take(self).contents.into_keys()
    }

    pub fn contains(&self, page: PageId) -> bool {
        self.contents.contains_key(&page)
    }

    pub fn content(&self, page: PageId) -> Option<&Content> {
        self.contents.get(&page)
    }

    pub fn is_owned_by(&self, page: PageId, owner: OwnerId) -> bool {
        self.owned.contains(&(owner, page))
    }

    /// Whether the page is stored only under names that `owner`'s sequences do not look for.
    pub fn is_foreign(&self, page: PageId, owner: Option<OwnerId>) -> bool {
        self.owners.contains_key(&page) && !owner.is_some_and(|owner| self.is_owned_by(page, owner))
    }

    /// `None` leaves the page without any owner.
    pub fn add_owner(&mut self, page: PageId, owner: Option<OwnerId>) {
        if let Some(owner) = owner {
            self.owners.entry(page).or_default().insert(owner);
            self.owned.insert((owner, page));
        } else {
            for former in self.owners.remove(&page).unwrap_or_default() {
                self.owned.remove(&(former, page));
            }
        }
    }

    /// Takes `owner` off its pages, and returns those that no other owner has.
    pub fn remove_owner(&mut self, owner: OwnerId) -> Vec<PageId> {
        let pages = self.owned.extract_if((owner, 0)..=(owner, PageId::MAX), |_| true).map(|(_, page)| page);
        let was_only_owner =
            |page: &PageId| self.owners.get_mut(page).is_some_and(|owners| owners.remove(&owner) && owners.is_empty());
        pages.filter(was_only_owner).collect()
    }

    /// The pages without an owner that hold any of `texts`.
    pub fn unowned(&self, texts: &[TextKeys]) -> BTreeSet<PageId> {
        let by_parent = TextKeys::by_first_parent(texts);
        let first = by_parent.iter().flat_map(|(&parent, texts)| {
            self.children(parent).filter(|(content, _)| TextKeys::any_starts_with(texts, content))
        });
        let later = texts.iter().flat_map(|text| &text.later_parents).flat_map(|&parent| self.children(parent));
        first.chain(later).map(|(_, &page)| page).filter(|page| !self.owners.contains_key(page)).collect()
    }

    fn children(&self, parent: Key) -> impl Iterator<Item = (&Content, &PageId)> {
        self.pages.range(Content::new(parent, &[])..).take_while(move |(content, _)| content.parent == parent)
    }
}
