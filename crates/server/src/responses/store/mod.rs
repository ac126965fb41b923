//! Finished responses, kept in memory within a size and an age, for `previous_response_id` and for retrieval.

#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::io;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use axum::body::Bytes;
use rekindle_handoff::{ContextId, ContextStore};

use super::item::Item;
use super::turn::{Reservation, Source, Turn};

const MAX_AGE: Duration = Duration::from_secs(24 * 60 * 60);
/// About what a response, or an item of its output, takes in the store's own tables.
const INDEX_BYTES: usize = 256;

/// The hash of an id together with a `cache_salt`, so that a wrong salt cannot be told from an unknown id.
type Key = blake3::Hash;

pub struct ResponseStore {
    max_bytes: usize,
    used_bytes: Arc<AtomicUsize>,
    /// A response that goes on from a named context is served only while that context exists.
    contexts: ContextStore,
    index: Mutex<Index>,
}

/// What a request brings to its turn.
#[derive(Default)]
pub struct NewTurn {
    pub cache_salt: Option<String>,
    pub previous: Option<Arc<Turn>>,
    pub source: Option<Source>,
    pub input: Vec<Arc<Item>>,
}

pub struct StoredResponse {
    /// The response object, as its client got it.
    pub json: Bytes,
    pub turn: Arc<Turn>,
    key: Key,
    /// One for each item of the turn's output.
    item_keys: Vec<Key>,
    stored_at: Instant,
    _reservation: Reservation,
}

#[derive(Default)]
struct Index {
    /// By serial number, so oldest first.
    responses: BTreeMap<u64, Arc<StoredResponse>>,
    /// The serial number for each response's key, and for the key of each item in its output.
    serials: HashMap<Key, u64>,
    next_serial: u64,
}

impl ResponseStore {
    pub fn new(max_bytes: usize, contexts: ContextStore) -> Self {
        Self { max_bytes, used_bytes: Arc::default(), contexts, index: Mutex::default() }
    }

    pub fn is_enabled(&self) -> bool {
        self.max_bytes > 0
    }

    /// Stores a response, and evicts the oldest ones to make room. Returns false, and evicts nothing, if the response
    /// and the turns before it would not fit an empty store.
    pub fn insert(&self, id: &str, turn: NewTurn, output: Vec<Arc<Item>>, json: Bytes) -> bool {
        let NewTurn { cache_salt, previous, source, input } = turn;
        let document_bytes = match (&previous, &source) {
            (None, Some(Source::Document(text))) => text.len(),
            (None, Some(Source::Files(files))) => files.collection.bytes(),
            _ => 0,
        };
        let item_bytes: usize = input.iter().chain(&output).map(|item| item.bytes()).sum();
        let turn_bytes = size_of::<Turn>() + document_bytes + item_bytes;
        let chain_bytes = turn_bytes + previous.as_ref().map_or(0, |turn| turn.chain_bytes);
        let response_bytes = json.len() + INDEX_BYTES * (1 + output.len());
        if chain_bytes + response_bytes > self.max_bytes {
            return false;
        }
        let reserve = |bytes| Reservation::new(&self.used_bytes, bytes);
        let stored = StoredResponse {
            json,
            key: key(id, cache_salt.as_deref()),
            item_keys: output.iter().map(|item| key(&item.id, cache_salt.as_deref())).collect(),
            turn: Arc::new(Turn { previous, source, input, output, chain_bytes, _reservation: reserve(turn_bytes) }),
            stored_at: Instant::now(),
            _reservation: reserve(response_bytes),
        };
        let mut index = self.index();
        while self.used_bytes.load(Ordering::Relaxed) > self.max_bytes && index.remove_oldest() {}
        index.insert(stored);
        true
    }

    /// May read the folder of named contexts, as `item`, `delete` and `tidy` may.
    pub fn get(&self, id: &str, cache_salt: Option<&str>) -> io::Result<Option<Arc<StoredResponse>>> {
        let key = key(id, cache_salt);
        Ok(self.find(&key)?.filter(|stored| stored.key == key))
    }

    /// An item in the output of a stored response.
    pub fn item(&self, id: &str, cache_salt: Option<&str>) -> io::Result<Option<Arc<Item>>> {
        let stored = self.find(&key(id, cache_salt))?;
        Ok(stored.and_then(|stored| stored.turn.output.iter().find(|item| item.id == id).cloned()))
    }

    /// Returns whether there was such a response.
    pub fn delete(&self, id: &str, cache_salt: Option<&str>) -> io::Result<bool> {
        Ok(self.get(id, cache_salt)?.is_some_and(|stored| self.index().remove(&stored.key)))
    }

    /// Frees the responses that are too old at `now`, and those whose named context is gone.
    pub fn tidy(&self, now: Instant) {
        let named: HashSet<ContextId> = self.index().responses.values().filter_map(|stored| stored.context()).collect();
        let is_gone = |&id: &ContextId| matches!(self.contexts.get(id), Ok(None));
        let gone: HashSet<ContextId> = named.into_iter().filter(is_gone).collect();
        let is_stale = |stored: &StoredResponse| {
            stored.has_expired(now) || stored.context().is_some_and(|context| gone.contains(&context))
        };
        let mut index = self.index();
        let stale = index.responses.values().filter(|stored| is_stale(stored));
        for key in Vec::from_iter(stale.map(|stored| stored.key)) {
            index.remove(&key);
        }
    }

    /// The response that has this key, or an item with it.
    fn find(&self, key: &Key) -> io::Result<Option<Arc<StoredResponse>>> {
        let stored = self.index().get(key).filter(|stored| !stored.has_expired(Instant::now()));
        match stored.as_ref().and_then(|stored| stored.context()) {
            Some(context) if self.contexts.get(context)?.is_none() => Ok(None),
            _ => Ok(stored),
        }
    }

    fn index(&self) -> MutexGuard<'_, Index> {
        self.index.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl StoredResponse {
    fn has_expired(&self, now: Instant) -> bool {
        now.duration_since(self.stored_at) > MAX_AGE
    }

    fn context(&self) -> Option<ContextId> {
        match self.turn.source {
            Some(Source::Context(id)) => Some(id),
            _ => None,
        }
    }

    fn keys(&self) -> impl Iterator<Item = &Key> {
        self.item_keys.iter().chain([&self.key])
    }
}

impl Index {
    fn get(&self, key: &Key) -> Option<Arc<StoredResponse>> {
        self.responses.get(self.serials.get(key)?).cloned()
    }

    fn insert(&mut self, stored: StoredResponse) {
        self.serials.extend(stored.keys().map(|&key| (key, self.next_serial)));
        self.responses.insert(self.next_serial, Arc::new(stored));
        self.next_serial += 1;
    }

    /// Returns whether there was such a response.
    fn remove(&mut self, key: &Key) -> bool {
        let Some(stored) = self.serials.get(key).and_then(|serial| self.responses.remove(serial)) else { return false };
        for key in stored.keys() {
            self.serials.remove(key);
        }
        true
    }

    /// Returns false if the store is empty.
    fn remove_oldest(&mut self) -> bool {
        let oldest = self.responses.values().next().map(|stored| stored.key);
        oldest.is_some_and(|key| self.remove(&key))
    }
}

/// No salt is empty, so none is confused with having no salt.
fn key(id: &str, cache_salt: Option<&str>) -> Key {
    blake3::keyed_hash(blake3::hash(cache_salt.unwrap_or_default().as_bytes()).as_bytes(), id.as_bytes())
}
