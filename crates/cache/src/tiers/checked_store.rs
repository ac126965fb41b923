//! A store made safe to rely on: its entries are sealed against damage, and after a failure it is left alone a while.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use rekindle_kernels::PAGE_TOKENS;
use twox_hash::XxHash3_128;

use super::meter::Traffic;
use super::names::{self, Entry, OWNED, SIBLINGS_PREFIX_LENGTH, group_prefix, owner_prefix, siblings_prefix};
use super::save_request::Save;
use crate::content::Content;
use crate::tier::Stamp;
use crate::{Key, Owner, OwnerId, Store, TextKeys, Tier, TierStats, lock};

/// An entry ends with a checksum of its bytes and its key, so one under another's name fails it too.
pub(super) const SEAL_BYTES: usize = 16;
/// An entry of the partial-page index is a token count and a page of token ids, as little-endian words, and its seal.
/// For snapshots the count is 0, and then word `n` is 1 if one was stored after `n` of the page's tokens.
const INDEX_WORDS: usize = 1 + PAGE_TOKENS + SEAL_BYTES / 4;

/// A sequence finds the entries of its own `owner`, and those that have none.
pub(super) fn visible_to(owner: Option<OwnerId>) -> impl Iterator<Item = Option<OwnerId>> {
    owner.into_iter().map(Some).chain([None])
}

fn indexed_content(parent: Key, words: &[u32; INDEX_WORDS]) -> Option<Content> {
    Some(Content::new(parent, words[1..=PAGE_TOKENS].get(..words[0] as usize)?))
}

fn checksum(key: Key, bytes: &[u8]) -> [u8; SEAL_BYTES] {
    (XxHash3_128::oneshot(bytes) ^ XxHash3_128::oneshot(key.as_bytes())).to_le_bytes()
}

/// Fills in the last [`SEAL_BYTES`] of `entry`.
pub(super) fn seal(key: Key, entry: &mut [u8]) {
    let (bytes, seal) = entry.split_at_mut(entry.len() - SEAL_BYTES);
    seal.copy_from_slice(&checksum(key, bytes));
}

fn is_sealed(key: Key, entry: &[u8]) -> bool {
    let (bytes, seal) = entry.split_at(entry.len() - SEAL_BYTES);
    seal == checksum(key, bytes)
}

pub(super) struct CheckedStore {
    pub tier: Tier,
    pub traffic: Traffic,
    store: Box<dyn Store>,
    /// The root of the page group.
    group: Key,
    /// Apart, since a full or read-only store still serves what it has.
    reads: Breaker,
    writes: Breaker,
}

impl CheckedStore {
    pub fn new(tier: Tier, store: Box<dyn Store>, group: Key) -> Self {
        Self { tier, traffic: Traffic::new(), store, group, reads: Breaker::default(), writes: Breaker::default() }
    }

    pub fn stats(&self) -> TierStats {
        self.traffic.stats(self.tier, self.store.fill())
    }

    /// Fills `bytes`, and returns whether the entry is there and whole.
    pub fn get(&self, owner: Option<OwnerId>, entry: Entry, bytes: &mut [u8]) -> bool {
        if self.reads.is_open() {
            return false;
        }
        let start = Instant::now();
        match self.attempt(&self.reads, "read", self.store.get(&entry.name(self.group, owner), bytes)) {
            Some(Some(length)) if length == bytes.len() && is_sealed(entry.key, bytes) => return true,
            Some(Some(_)) => self.traffic.record_fault(),
            Some(None) => self.traffic.miss_time.record(start.elapsed()),
            None => {}
        }
        false
    }

    /// Whether there is such an entry, which may yet prove damaged.
    pub fn contains(&self, owner: Option<OwnerId>, entry: Entry) -> bool {
        let length = || self.attempt(&self.reads, "read", self.store.get(&entry.name(self.group, owner), &mut []));
        !self.reads.is_open() && length().flatten().is_some()
    }

    /// What the latest page holds that follows `parent` and starts with `token`.
    pub fn latest_child(&self, owner: Option<OwnerId>, parent: Key, token: u32) -> Option<Content> {
        indexed_content(parent, &self.index_words(owner, Entry::index(parent, parent.index_key(token)))?)
    }

    /// After how many tokens of a page that follows `parent` and starts with `token` snapshots were stored. Some may be
    /// of other tokens, or gone.
    pub fn snapshot_lengths(&self, owner: Option<OwnerId>, parent: Key, token: u32) -> Vec<usize> {
        let words = self.index_words(owner, Entry::index(parent, parent.index_key(token)));
        words.iter().flat_map(|words| (1..=PAGE_TOKENS).filter(|&length| words[length] == 1)).collect()
    }

    /// Stores a sealed page, and then the index entry that leads to it.
    pub fn put(&self, Save { content, owner, stamp, .. }: &Save, entry: &[u8]) {
        if self.reads.is_open() || self.writes.is_open() {
            return;
        }
        let (owner, index) = (owner.as_ref().map(Owner::id), Entry::index_of(content));
        let mut words = self.index_words_with(owner, content);
        words.iter_mut().for_each(|words| seal(index.key, bytemuck::cast_slice_mut(words)));

        let start = Instant::now();
        let put = |entry: Entry, bytes: &[u8]| self.store.put(&entry.name(self.group, owner), bytes, stamp.0);
        let put_index = |()| words.map_or(Ok(()), |words| put(index, bytemuck::cast_slice(&words)));
        if self.attempt(&self.writes, "written", put(Entry::page(content), entry).and_then(put_index)).is_some() {
            self.traffic.record_store(entry.len() - SEAL_BYTES, start.elapsed());
        }
    }

    /// Whether it works, and yet has no page that follows `parent` and starts with `token`.
    pub fn lacks(&self, owner: Option<OwnerId>, parent: Key, token: u32) -> bool {
        self.works_but(|| visible_to(owner).all(|owner| self.latest_child(owner, parent, token).is_none()))
    }

    /// Whether it takes writes, and `misses` something for another reason than a failure.
    pub fn works_but(&self, misses: impl FnOnce() -> bool) -> bool {
        !self.writes.is_open() && misses() && !self.reads.is_open()
    }

    fn index_words(&self, owner: Option<OwnerId>, index: Entry) -> Option<[u32; INDEX_WORDS]> {
        let mut words = [0u32; INDEX_WORDS];
        self.get(owner, index, bytemuck::cast_slice_mut(&mut words)).then_some(words)
    }

    /// The index entry once `content` is stored. Of a snapshot's pages, only the first layer's changes it.
    fn index_words_with(&self, owner: Option<OwnerId>, content: &Content) -> Option<[u32; INDEX_WORDS]> {
        let (mut words, length) = ([0u32; INDEX_WORDS], content.tokens.len());
        match content.layer {
            None => {
                words[0] = length as u32;
                words[1..=length].copy_from_slice(&content.tokens);
            }
            // Two processes may lose each other's change here, which costs a miss.
            Some(0) => {
                words = self.index_words(owner, Entry::index_of(content)).unwrap_or(words);
                words[length] = 1;
            }
            Some(_) => return None,
        }
        Some(words)
    }

    pub fn touch(&self, owner: Option<OwnerId>, entry: Entry, stamp: Stamp) {
        self.store.touch(&entry.name(self.group, owner), stamp.0);
    }

    pub fn write_uses(&self) {
        self.store.write_uses();
    }

    /// Removes this model's entries and all that have an owner, and returns whether that worked.
    pub fn clear(&self) -> bool {
        let cleared = self.store.clear(&group_prefix(self.group)).and_then(|_| self.store.clear(OWNED));
        self.attempt(&self.writes, "cleared", cleared).is_some()
    }

    /// Removes the entries of `owner`, and those of the `texts` that have no owner. A failure does not stop writes,
    /// since credentials may allow those and no deletion.
    pub fn erase(&self, owner: OwnerId, texts: &[TextKeys]) -> io::Result<()> {
        let erase = || {
            if self.reads.is_open() {
                return Err(io::Error::other("it has just failed"));
            }
            self.store.clear(&owner_prefix(owner))?;
            self.erase_unowned(texts)
        };
        erase().map_err(|error| {
            // Else each of many erasures would wait out the same store that hangs.
            if error.kind() == io::ErrorKind::TimedOut {
                self.reads.record(false);
            }
            self.traffic.record_fault();
            io::Error::new(error.kind(), format!("the {} cache at {} cannot be erased: {error}", self.tier, self.store))
        })
    }

    fn erase_unowned(&self, texts: &[TextKeys]) -> io::Result<()> {
        // The sections of a folder are many thousand texts, with one first parent and few index entries.
        let (mut first, mut later) = (BTreeMap::<String, Vec<&TextKeys>>::new(), BTreeSet::new());
        let mut indexed = BTreeMap::<String, Vec<&TextKeys>>::new();
        for text in texts {
            first.entry(siblings_prefix(text.group, text.first_parent)).or_default().push(text);
            later.extend(text.later_parents.iter().map(|&parent| siblings_prefix(text.group, parent)));
            let index_entry = Entry::index(text.first_parent, text.first_index_entry).name(text.group, None);
            indexed.entry(index_entry).or_default().push(text);
        }
        let mut index_entries = BTreeSet::new();
        for (name, texts) in indexed {
            if self.leads_to_any(&name, &texts)? {
                index_entries.insert(name);
            }
        }
        let is_erased = |name: &str| {
            let (prefix, rest) = name.split_at(SIBLINGS_PREFIX_LENGTH);
            let is_first_page = |(texts, page): (&Vec<&TextKeys>, _)| texts.iter().any(|text| text.starts_like(page));
            later.contains(prefix)
                || index_entries.contains(name)
                || first.get(prefix).zip(names::fingerprint(rest)).is_some_and(is_first_page)
        };
        let prefixes = first.keys().chain(&later).map(String::as_str);
        self.store.remove_matching(&prefixes.collect(), &is_erased).map(drop)
    }

    /// Whether the index entry that `texts` share leads to one of their first pages. It may now list another text's.
    fn leads_to_any(&self, name: &str, texts: &[&TextKeys]) -> io::Result<bool> {
        let mut words = [0u32; INDEX_WORDS];
        self.store.get(name, bytemuck::cast_slice_mut(&mut words))?;
        Ok(indexed_content(texts[0].first_parent, &words).is_some_and(|page| TextKeys::any_starts_with(texts, &page)))
    }

    fn attempt<T>(&self, breaker: &Breaker, done: &str, outcome: io::Result<T>) -> Option<T> {
        if breaker.record(outcome.is_ok())
            && let Err(error) = &outcome
        {
            tracing::warn!(
                "the {} cache at {} cannot be {done}, so it is left out for now: {error}",
                self.tier,
                self.store
            );
        }
        outcome.inspect_err(|_| self.traffic.record_fault()).ok()
    }
}

/// Keeps requests from each waiting out the same dead store. The pause doubles while failures go on.
#[derive(Default)]
struct Breaker(Mutex<Option<(Instant, Duration)>>);

impl Breaker {
    const FIRST_PAUSE: Duration = Duration::from_secs(2);
    const LONGEST_PAUSE: Duration = Duration::from_secs(60);

    fn is_open(&self) -> bool {
        lock(&self.0).is_some_and(|(failed, pause)| failed.elapsed() < pause)
    }

    /// Returns whether this call changed a working store into a failing one.
    fn record(&self, success: bool) -> bool {
        let mut state = lock(&self.0);
        let was_working = state.is_none();
        *state = match *state {
            _ if success => None,
            None => Some((Instant::now(), Self::FIRST_PAUSE)),
            Some((failed, pause)) if failed.elapsed() < pause => *state,
            Some((_, pause)) => Some((Instant::now(), Self::LONGEST_PAUSE.min(2 * pause))),
        };
        was_working && !success
    }
}
