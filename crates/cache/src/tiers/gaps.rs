//! Prefixes that this process reuses, but that the remote store has lost or never got. Nobody would compute them again
//! here, so without this the hottest prefixes would be the ones that other replicas cannot find.

use std::collections::{HashSet, VecDeque};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use crate::{Key, Owner, lock};

/// A page that was sent this lately may still be on its way. It also bounds the traffic to a store that keeps nothing.
const LATELY: Duration = Duration::from_secs(10);

/// Whole pages of tokens, from the depth `first` on.
pub(crate) struct Gap {
    pub root: Key,
    pub first: usize,
    pub tokens: Vec<u32>,
    pub owner: Option<Owner>,
}

#[derive(Default)]
pub(super) struct Gaps(Mutex<State>);

#[derive(Default)]
struct State {
    found: Vec<Gap>,
    sent: HashSet<Key>,
    /// Oldest first.
    sent_at: VecDeque<(Instant, Key)>,
}

impl State {
    /// Returns whether the page had not been sent lately.
    fn send(&mut self, key: Key) -> bool {
        self.forget_old();
        let new = self.sent.insert(key);
        self.sent_at.extend(new.then(|| (Instant::now(), key)));
        new
    }

    fn forget_old(&mut self) {
        while let Some((_, key)) = self.sent_at.pop_front_if(|(time, _)| time.elapsed() > LATELY) {
            self.sent.remove(&key);
        }
    }
}

impl Gaps {
    pub fn record_sent(&self, key: Key) {
        lock(&self.0).send(key);
    }

    pub fn was_sent_lately(&self, key: Key) -> bool {
        let mut state = lock(&self.0);
        state.forget_old();
        state.sent.contains(&key)
    }

    /// Reports a gap whose last page has this `key`, unless another request just has.
    pub fn report(&self, key: Key, gap: Gap) {
        let mut state = lock(&self.0);
        if state.send(key) {
            state.found.push(gap);
        }
    }

    pub fn take(&self) -> Vec<Gap> {
        std::mem::take(&mut lock(&self.0).found)
    }
}
