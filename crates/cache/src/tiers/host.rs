//! The host tier: pages in memory that the device copies from directly.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::{Arc, Mutex};

use super::buffers::Buffer;
use super::meter::Traffic;
use crate::content::Content;
use crate::tier::Stamp;
use crate::{Key, OwnerId, TextKeys, lock};

pub(super) struct HostTier {
    capacity: usize,
    page_bytes: usize,
    state: Mutex<State>,
    pub traffic: Traffic,
}

#[derive(Default)]
struct State {
    entries: HashMap<Key, Entry>,
    by_age: BTreeSet<(Stamp, Key)>,
    /// The partial-page index: the page that each index key names.
    index: HashMap<Key, Key>,
}

struct Entry {
    content: Content,
    owner: Option<OwnerId>,
    buffer: Arc<Buffer>,
    stamp: Stamp,
}

impl HostTier {
    pub fn new(capacity: usize, page_bytes: usize) -> Self {
        Self { capacity, page_bytes, state: Mutex::default(), traffic: Traffic::new() }
    }

    pub fn fill(&self) -> (u64, u64) {
        ((lock(&self.state).entries.len() * self.page_bytes) as u64, (self.capacity * self.page_bytes) as u64)
    }

    pub fn get(&self, key: Key) -> Option<Arc<Buffer>> {
        lock(&self.state).entries.get(&key).map(|entry| entry.buffer.clone())
    }

    /// What the latest page holds that follows `parent` and starts with `token`.
    pub fn latest_child(&self, parent: Key, token: u32) -> Option<Content> {
        let state = lock(&self.state);
        Some(state.entries[state.index.get(&parent.index_key(token))?].content.clone())
    }

    pub fn insert(&self, content: Content, owner: Option<OwnerId>, buffer: Arc<Buffer>, stamp: Stamp) {
        let key = content.key();
        let mut state = lock(&self.state);
        let stamp = state.entries.get(&key).map_or(stamp, |entry| entry.stamp.max(stamp));
        state.remove(key);
        state.index.insert(content.parent.index_key(content.tokens[0]), key);
        state.by_age.insert((stamp, key));
        state.entries.insert(key, Entry { content, owner, buffer, stamp });
        if let Some(&(_, oldest)) = state.by_age.first().filter(|_| state.entries.len() > self.capacity) {
            state.remove(oldest);
        }
    }

    pub fn touch(&self, key: Key, stamp: Stamp) {
        let State { entries, by_age, .. } = &mut *lock(&self.state);
        if let Some(entry) = entries.get_mut(&key).filter(|entry| entry.stamp < stamp) {
            by_age.remove(&(entry.stamp, key));
            by_age.insert((stamp, key));
            entry.stamp = stamp;
        }
    }

    /// Whether the page is here as another owner's.
    pub fn is_foreign(&self, key: Key, owner: Option<OwnerId>) -> bool {
        lock(&self.state).entries.get(&key).is_some_and(|entry| entry.owner.is_some() && entry.owner != owner)
    }

    /// Removes the pages of `owner`, and those of the `texts` that have no owner.
    pub fn erase(&self, owner: OwnerId, texts: &[TextKeys]) {
        let parents: HashSet<&Key> = texts.iter().flat_map(|text| &text.later_parents).collect();
        let first = TextKeys::by_first_parent(texts);
        let is_first_page =
            |page: &Content| first.get(&page.parent).is_some_and(|texts| TextKeys::any_starts_with(texts, page));
        let is_erased = |Entry { content, owner: own, .. }: &Entry| match own {
            Some(own) => *own == owner,
            None => parents.contains(&content.parent) || is_first_page(content),
        };
        let mut state = lock(&self.state);
        let erased: Vec<Key> =
            state.entries.iter().filter(|(_, entry)| is_erased(entry)).map(|(&key, _)| key).collect();
        erased.into_iter().for_each(|key| state.remove(key));
    }

    pub fn clear(&self) {
        *lock(&self.state) = State::default();
    }
}

impl State {
    fn remove(&mut self, key: Key) {
        let Some(Entry { content, stamp, .. }) = self.entries.remove(&key) else { return };
        self.by_age.remove(&(stamp, key));
        let index_key = content.parent.index_key(content.tokens[0]);
        if self.index.get(&index_key) == Some(&key) {
            self.index.remove(&index_key);
        }
    }
}
