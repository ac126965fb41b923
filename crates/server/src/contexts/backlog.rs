//! The erasures that are not finished.

use std::collections::{HashSet, VecDeque};
use std::sync::{Mutex, MutexGuard, PoisonError};

use rekindle_handoff::{ContextId, Removed};

#[derive(Default)]
pub(super) struct Backlog(Mutex<Unfinished>);

#[derive(Default)]
pub(super) struct Unfinished {
    /// Some tier may still have their pages.
    pub unerased: VecDeque<Removed>,
    /// They have been erased once, oldest first.
    pub in_grace: VecDeque<Removed>,
    /// They have expired, and the log already says that their files cannot be deleted.
    pub undeleted: HashSet<ContextId>,
}

impl Backlog {
    pub fn lock(&self) -> MutexGuard<'_, Unfinished> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
