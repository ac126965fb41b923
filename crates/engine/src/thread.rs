//! A thread that owns a device, and takes commands from any other.
//!
//! The channel is the standard library's, which drops unread commands with its receiver. `flume` would keep them, and
//! whoever had sent one to a thread that then failed would wait for ever.

use std::sync::{Arc, Weak, mpsc};
use std::thread::{self, JoinHandle};

use crate::{Error, Result};

/// Dropping it closes the thread's [`Inbox`], and waits for the thread to end.
pub struct WorkerThread<C> {
    /// Dropped before `_thread`.
    commands: Arc<mpsc::Sender<C>>,
    inbox: Weak<()>,
    _thread: JoinOnDrop,
}

/// Dropping it refuses all commands, those that are waiting in it too.
pub struct Inbox<C> {
    _open: Arc<()>,
    commands: mpsc::Receiver<C>,
}

struct JoinOnDrop(Option<JoinHandle<()>>);

impl<C: Send + 'static> WorkerThread<C> {
    pub fn spawn(work: impl FnOnce(Inbox<C>) + Send + 'static) -> Self {
        let ((sender, commands), open) = (mpsc::channel(), Arc::new(()));
        let inbox = Arc::downgrade(&open);
        let thread = thread::spawn(move || work(Inbox { _open: open, commands }));
        Self { commands: Arc::new(sender), inbox, _thread: JoinOnDrop(Some(thread)) }
    }

    pub fn send(&self, command: C) -> Result<()> {
        self.commands.send(command).map_err(|_| Error::Stopped)
    }

    /// False once the thread has dropped its inbox.
    pub fn is_running(&self) -> bool {
        self.inbox.strong_count() > 0
    }

    /// A way to send that does not keep the thread running.
    pub(crate) fn weak_sender(&self) -> Weak<mpsc::Sender<C>> {
        Arc::downgrade(&self.commands)
    }
}

impl<C> Inbox<C> {
    /// The commands that have arrived. An `idle` thread waits for one, and gets `None` if it is to end.
    pub fn take(&self, idle: bool) -> Option<Vec<C>> {
        let awaited = if idle { Some(self.commands.recv().ok()?) } else { None };
        Some(awaited.into_iter().chain(self.commands.try_iter()).collect())
    }
}

impl Drop for JoinOnDrop {
    fn drop(&mut self) {
        // A thread that panicked has printed why, and its requests have ended with an error.
        let _ = self.0.take().map(JoinHandle::join);
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_command_that_arrives_during_a_failing_step_is_not_left_waiting() {
        for panics in [false, true] {
            let (end_step, step) = flume::bounded::<()>(0);
            let worker = WorkerThread::spawn(move |_inbox: Inbox<flume::Sender<()>>| {
                let _ = step.recv();
                assert!(!panics, "the step panics");
            });
            let (command, answer) = flume::bounded(1);
            worker.send(command).unwrap();
            assert!(worker.is_running());

            drop(end_step);
            assert_eq!(answer.recv_timeout(Duration::from_secs(60)), Err(flume::RecvTimeoutError::Disconnected));
            assert!(!worker.is_running());
            assert!(matches!(worker.send(flume::bounded(1).0), Err(Error::Stopped)));
        }
    }
}
