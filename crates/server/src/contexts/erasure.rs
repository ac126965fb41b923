//! Takes the text of a context that is gone out of memory and out of every tier of the KV cache.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rekindle_handoff::{Removed, Stored};

use super::Contexts;
use crate::error::Result;
use crate::workers::blocking;

/// Bounds one round of tidying, which the server's start and end wait for.
const ROUND: Duration = Duration::from_secs(5);
/// Another server on the folder may write a context's pages until its next round of tidying, and be killed before it
/// erases them. So a tombstone stays for several rounds, and the pages are then erased once more.
const GRACE: Duration = Duration::from_secs(30);

impl Contexts {
    /// Deletes a context, and returns whether its pages are erased by now. `None` if another caller was first.
    pub fn delete(&self, stored: &Stored) -> io::Result<Option<bool>> {
        Ok(self.store.delete(stored, |text| self.agent.text_keys(text))?.map(|removed| self.erase(removed)))
    }

    /// Returns whether every tier could be erased. If not, that is tried again until it works, also after a restart.
    pub fn erase(&self, removed: Removed) -> bool {
        let id = removed.id;
        let outcome = self.try_erase(removed);
        outcome.inspect_err(|error| tracing::warn!("erasing {id} will be tried again, since {error}")).is_ok()
    }

    /// Erases what has expired, what other servers have deleted, and what could not be erased before.
    pub fn tidy(&self) {
        let start = Instant::now();
        let has_time = || start.elapsed() < ROUND;
        // The next request for a context reports a folder that cannot be read.
        for removed in self.store.take_removed().unwrap_or_default() {
            if has_time() {
                self.erase(removed);
            } else {
                self.backlog.lock().unerased.push_back(removed);
            }
        }
        for stored in self.store.expired().iter().take_while(|_| has_time()) {
            if let Err(error) = self.delete(stored)
                && self.backlog.lock().undeleted.insert(stored.id)
            {
                tracing::warn!("the expired context {} could not be deleted: {error}", stored.id);
            }
        }
        let next_unerased = || self.backlog.lock().unerased.pop_front();
        while has_time() && next_unerased().is_some_and(|removed| self.try_erase(removed).is_ok()) {}
        let is_due = |removed: &mut Removed| self.store.tombstone_age(removed.id).is_none_or(|age| age > GRACE);
        let next_due = || self.backlog.lock().in_grace.pop_front_if(is_due);
        while has_time() && next_due().is_some_and(|removed| self.end_grace(removed)) {}
    }

    /// Comes before an answer that shows a context to be gone, or gives away its storage, so that its text is gone too.
    pub async fn catch_up(self: &Arc<Self>) -> Result<()> {
        let contexts = self.clone();
        blocking(move || {
            if contexts.store.needs_tidying() {
                contexts.tidy();
            }
            Ok(())
        })
        .await
    }

    fn try_erase(&self, removed: Removed) -> rekindle_handoff::Result<()> {
        self.ready.drop_erased();
        let outcome = self.agent.erase(&removed.owner, &removed.keys);
        if outcome.is_ok() {
            // What ordinary prompts cache from now on is their own.
            self.backlog.lock().in_grace.push_back(Removed { keys: Vec::new(), ..removed });
        } else {
            self.store.write_tombstone(&removed);
            self.backlog.lock().unerased.push_back(removed);
        }
        outcome
    }

    fn end_grace(&self, removed: Removed) -> bool {
        let is_erased = self.agent.erase(&removed.owner, &[]).is_ok();
        if is_erased {
            self.store.remove_tombstone(removed.id);
        } else {
            self.backlog.lock().in_grace.push_front(removed);
        }
        is_erased
    }
}

/// A server that stops may have just written pages for a context that another server has deleted.
impl Drop for Contexts {
    fn drop(&mut self) {
        self.tidy();
    }
}
