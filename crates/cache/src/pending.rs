//! Work that another thread does for the engine.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Instant;

use flume::RecvTimeoutError;

/// The outcome of a task under way.
pub(crate) struct Pending<T> {
    outcome: flume::Receiver<T>,
    cancelled: Arc<AtomicBool>,
}

impl<T> Pending<T> {
    /// Also returns the task's ends: where it sends its outcome, and the flag that asks it to end early.
    pub fn new() -> (Self, flume::Sender<T>, Arc<AtomicBool>) {
        let ((sender, outcome), cancelled) = (flume::bounded(1), Arc::new(AtomicBool::new(false)));
        (Self { outcome, cancelled: cancelled.clone() }, sender, cancelled)
    }

    pub fn cancel(&self) {
        self.cancelled.store(true, Relaxed);
    }

    /// `None` if the task has not ended by `deadline`. One that was dropped has found nothing.
    pub fn outcome(&self, deadline: Instant) -> Option<T>
    where
        T: Default,
    {
        match self.outcome.recv_deadline(deadline) {
            Err(RecvTimeoutError::Timeout) => None,
            ended => Some(ended.unwrap_or_default()),
        }
    }
}

/// An engine that stops does not wait for pages that nobody will use.
impl<T> Drop for Pending<T> {
    fn drop(&mut self) {
        self.cancel();
    }
}
