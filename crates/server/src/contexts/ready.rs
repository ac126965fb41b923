//! The contexts that are decoded and ready for requests, within a budget, and the queue of requests that wait for memory.
//!
//! A request on a ready context goes ahead of the queue. That alone could starve the queue, so once the requests that
//! held a context before the queue's head got there have ended, the head may *drain* that context: new requests for it
//! then queue too. The head thus waits for at most two generations of requests.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Duration;

use rekindle_engine::Owner;
use rekindle_handoff::{Context, Stored};
use tokio::sync::Notify;

/// They are searched one by one.
const MAX_READY: usize = 256;
/// How often a waiting request looks again, since nothing announces the end of a request.
const POLL: Duration = Duration::from_millis(20);

pub(super) struct Ready {
    state: Mutex<State>,
    decoded: Notify,
}

pub(super) enum Turn {
    Ready(Context),
    Decode(Reservation),
    /// The context was deleted, or expired, while the request waited.
    Gone,
}

/// The right to decode a context, for which memory has been freed. There is one at a time.
pub(super) struct Reservation(Arc<Ready>);

/// Times are ticks of `clock`.
#[derive(Default)]
struct State {
    budget: usize,
    /// The one that was used last is at the back.
    entries: VecDeque<Entry>,
    /// The waiting requests, by their times of arrival.
    queue: VecDeque<u64>,
    head_since: u64,
    /// The head has found no memory since the last decoding began, so a request that fits takes nothing from it.
    head_is_blocked: bool,
    is_decoding: bool,
    clock: u64,
}

struct Entry {
    owner: Owner,
    context: Context,
    bytes: usize,
    ready_since: u64,
    /// For each request that holds the context: since when, and a handle that dies with the request.
    users: VecDeque<(u64, Weak<Owner>)>,
    is_draining: bool,
}

/// A request's place in the queue, which it leaves also when its client goes away.
struct Place<'a> {
    ready: &'a Ready,
    arrival: u64,
}

impl Ready {
    pub fn new(budget: usize) -> Self {
        Self { state: Mutex::new(State { budget, ..State::default() }), decoded: Notify::new() }
    }

    pub fn waiting(&self) -> usize {
        self.state().queue.len()
    }

    pub async fn wait_for_turn(self: &Arc<Self>, stored: &Stored) -> Turn {
        let arrival = self.state().enqueue();
        let _place = Place { ready: self, arrival };
        while !stored.owner.is_erased() {
            let decoded = self.decoded.notified();
            if let Some(turn) = self.try_turn(stored, arrival) {
                return turn;
            }
            let _ = tokio::time::timeout(POLL, decoded).await;
        }
        Turn::Gone
    }

    /// Drops the contexts that are gone. Running requests keep their own handles.
    pub fn drop_erased(&self) {
        self.state().entries.retain(|entry| !entry.owner.is_erased());
    }

    fn try_turn(self: &Arc<Self>, stored: &Stored, arrival: u64) -> Option<Turn> {
        let mut state = self.state();
        match state.entries.iter().position(|entry| entry.owner.id() == stored.owner.id()) {
            Some(index) => {
                let Entry { is_draining, ready_since, .. } = state.entries[index];
                let waited_for_its_decoding = arrival < ready_since;
                (!is_draining || waited_for_its_decoding).then(|| Turn::Ready(state.lend(index)))
            }
            None => {
                let has_room = state.reserve(stored.description.decoded_bytes(), arrival);
                has_room.then(|| Turn::Decode(Reservation(self.clone())))
            }
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Reservation {
    /// Makes the decoded context ready, and lends it to the request that decoded it.
    pub fn fill(self, stored: &Stored, context: Context) -> Context {
        // Only now is the size of its text known. If no memory is found for that, the next decoding waits for it.
        // Finding the size builds the index of its files, which must not happen under the lock.
        let bytes = context.bytes();
        let mut state = self.0.state();
        state.evict_idle(bytes);
        let (owner, ready_since, last) = (stored.owner.clone(), state.tick(), state.entries.len());
        state.entries.push_back(Entry {
            owner,
            context,
            bytes,
            ready_since,
            users: VecDeque::new(),
            is_draining: false,
        });
        state.lend(last)
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.0.state().is_decoding = false;
        // The context may have been deleted while it was decoded.
        self.0.drop_erased();
        self.0.decoded.notify_waiters();
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        let mut state = self.ready.state();
        if state.queue.front() == Some(&self.arrival) {
            (state.head_since, state.head_is_blocked) = (state.tick(), false);
            state.drain(&[]);
        }
        state.queue.retain(|&arrival| arrival != self.arrival);
    }
}

impl State {
    fn tick(&mut self) -> u64 {
        self.clock += 1;
        self.clock
    }

    fn enqueue(&mut self) -> u64 {
        let arrival = self.tick();
        if self.queue.is_empty() {
            self.head_since = arrival;
        }
        self.queue.push_back(arrival);
        arrival
    }

    fn lend(&mut self, index: usize) -> Context {
        let mut entry = self.entries.remove(index).expect("the caller found this entry");
        let handle = Arc::new(entry.owner.clone());
        entry.users.retain(|(_, user)| user.strong_count() > 0);
        entry.users.push_back((self.tick(), Arc::downgrade(&handle)));
        let context = entry.context.owned_by(handle);
        self.entries.push_back(entry);
        context
    }

    /// Whether the request that came at `arrival` may now decode a context of so many `bytes`.
    fn reserve(&mut self, bytes: usize, arrival: u64) -> bool {
        let is_head = self.queue.front() == Some(&arrival);
        let may_pass_head = self.head_is_blocked && !self.entries.iter().any(|entry| entry.is_draining);
        if self.is_decoding || !(is_head || may_pass_head) {
            return false;
        }
        if self.evict_idle(bytes) {
            (self.is_decoding, self.head_is_blocked) = (true, false);
            return true;
        }
        if is_head {
            self.head_is_blocked = true;
            self.drain(&self.victims(bytes, self.head_since).unwrap_or_default());
        }
        false
    }

    /// Frees so many `bytes` if idle contexts can give them, and otherwise evicts nothing.
    fn evict_idle(&mut self, bytes: usize) -> bool {
        let Some(mut victims) = self.victims(bytes, u64::MAX) else { return false };
        victims.sort_unstable();
        victims.into_iter().rev().for_each(|index| drop(self.entries.remove(index)));
        true
    }

    /// The entries without which so many `bytes` would fit, or be alone, if there are enough that no request has held
    /// since before `time`. Idle ones come first, and then the least recently used.
    fn victims(&self, bytes: usize, time: u64) -> Option<Vec<usize>> {
        let oldest_use = |index: usize| {
            let mut users = self.entries[index].users.iter();
            users.find(|(_, user)| user.strong_count() > 0).map(|&(since, _)| since)
        };
        let mut candidates: Vec<(bool, usize)> = (0..self.entries.len())
            .map(|index| (oldest_use(index), index))
            .filter(|(since, _)| since.is_none_or(|since| since > time))
            .map(|(since, index)| (since.is_some(), index))
            .collect();
        candidates.sort_unstable();
        let (mut candidates, mut victims) = (candidates.into_iter(), Vec::new());
        let (mut held, mut count) = (self.entries.iter().map(|entry| entry.bytes).sum::<usize>(), self.entries.len());
        while count > 0 && (held + bytes > self.budget || count >= MAX_READY) {
            let (_, index) = candidates.next()?;
            (held, count) = (held - self.entries[index].bytes, count - 1);
            victims.push(index);
        }
        Some(victims)
    }

    fn drain(&mut self, victims: &[usize]) {
        self.entries.iter_mut().enumerate().for_each(|(index, entry)| entry.is_draining = victims.contains(&index));
    }
}
