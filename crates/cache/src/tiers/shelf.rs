//! A store made safe to rely on: its entries are sealed against damage, and after a failure it is left alone a while.

use std::io;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use rekindle_kernels::PAGE_TOKENS;
use twox_hash::XxHash3_128;

use super::meter::Traffic;
use super::{Stamp, Tier, TierStats};
use crate::index::Content;
use crate::{Key, Store, lock};

/// An entry ends with a checksum of its bytes and its key, so one under another's name fails it too.
pub(super) const SEAL_BYTES: usize = 16;
/// A note is a token count and a page of token ids, as little-endian words, and its seal.
const NOTE_WORDS: usize = 1 + PAGE_TOKENS + SEAL_BYTES / 4;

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

pub(super) struct Shelf {
    pub tier: Tier,
    pub traffic: Traffic,
    store: Box<dyn Store>,
    /// Starts the name of every entry of this model, so that they can be cleared apart from other models'.
    namespace: String,
    /// Apart, since a full or read-only store still serves what it has.
    reads: Breaker,
    writes: Breaker,
}

impl Shelf {
    pub fn new(tier: Tier, store: Box<dyn Store>, root: Key) -> Self {
        let namespace = root.to_hex()[..16].to_owned();
        Self { tier, traffic: Traffic::new(), store, namespace, reads: Breaker::default(), writes: Breaker::default() }
    }

    pub fn stats(&self) -> TierStats {
        self.traffic.stats(self.tier, self.store.fill())
    }

    /// Fills `entry`, and returns whether it is there and whole.
    pub fn get(&self, key: Key, entry: &mut [u8]) -> bool {
        if self.reads.is_open() {
            return false;
        }
        let start = Instant::now();
        match self.attempt(&self.reads, "read", self.store.get(&self.name(key), entry)) {
            Some(Some(length)) if length == entry.len() && is_sealed(key, entry) => return true,
            Some(Some(_)) => self.traffic.record_fault(),
            Some(None) => self.traffic.miss_time.record(start.elapsed()),
            None => {}
        }
        false
    }

    /// What the latest page holds that follows `parent` and starts with `token`.
    pub fn note(&self, parent: Key, token: u32) -> Option<Content> {
        let mut words = [0u32; NOTE_WORDS];
        self.get(parent.note(token), bytemuck::cast_slice_mut(&mut words)).then_some(())?;
        Some(Content::new(parent, words[1..=PAGE_TOKENS].get(..words[0] as usize)?))
    }

    /// Stores a sealed page, and then the note that leads to it.
    pub fn put(&self, content: &Content, entry: &[u8], stamp: Stamp) {
        if self.reads.is_open() || self.writes.is_open() {
            return;
        }
        let mut words = [0u32; NOTE_WORDS];
        words[0] = content.tokens.len() as u32;
        words[1..][..content.tokens.len()].copy_from_slice(&content.tokens);
        let (note_key, note) = (content.parent.note(content.tokens[0]), bytemuck::cast_slice_mut(&mut words));
        seal(note_key, note);

        let start = Instant::now();
        let put = |key, bytes| self.store.put(&self.name(key), bytes, stamp.0);
        if self.attempt(&self.writes, "written", put(content.key(), entry).and_then(|()| put(note_key, note))).is_some()
        {
            self.traffic.record_store(entry.len() - SEAL_BYTES, start.elapsed());
        }
    }

    /// Whether it works, and yet has no page that follows `parent` and starts with `token`.
    pub fn lacks(&self, parent: Key, token: u32) -> bool {
        !self.writes.is_open() && self.note(parent, token).is_none() && !self.reads.is_open()
    }

    pub fn touch(&self, key: Key, stamp: Stamp) {
        self.store.touch(&self.name(key), stamp.0);
    }

    /// Removes this model's entries, and returns whether that worked.
    pub fn clear(&self) -> bool {
        self.attempt(&self.writes, "cleared", self.store.clear(&self.namespace)).is_some()
    }

    fn name(&self, key: Key) -> String {
        format!("{}{}", self.namespace, &key.to_hex()[..48])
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
