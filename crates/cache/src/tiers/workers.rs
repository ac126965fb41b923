//! A fixed number of threads that take short tasks in order of arrival.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::{self, JoinHandle};
use std::time::Instant;

use flume::RecvTimeoutError;

type Task = Box<dyn FnOnce() + Send>;

/// Dropping it waits for the queued tasks, and for those that they queue in turn.
pub(super) struct Workers {
    queue: Option<TaskQueue>,
    threads: Vec<JoinHandle<()>>,
}

#[derive(Clone)]
pub(super) struct TaskQueue(flume::Sender<Task>);

impl Workers {
    pub fn start(count: usize) -> Self {
        let (queue, tasks) = flume::unbounded::<Task>();
        let spawn = |tasks: flume::Receiver<Task>| thread::spawn(move || tasks.into_iter().for_each(|task| task()));
        Self { queue: Some(TaskQueue(queue)), threads: (0..count).map(|_| spawn(tasks.clone())).collect() }
    }

    pub fn queue(&self) -> TaskQueue {
        self.queue.clone().expect("the queue lives as long as the workers")
    }
}

impl TaskQueue {
    pub fn push(&self, task: impl FnOnce() + Send + 'static) {
        // Only if every worker has panicked is the task dropped, and a load that is dropped is a miss.
        let _ = self.0.send(Box::new(task));
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        self.queue = None;
        self.threads.drain(..).for_each(|thread| drop(thread.join()));
    }
}

/// The outcome of a task under way.
pub(crate) struct Pending<T> {
    outcome: flume::Receiver<T>,
    cancelled: Arc<AtomicBool>,
}

impl<T> Pending<T> {
    /// Also returns the task's ends: where it sends its outcome, and the flag that asks it to end early.
    pub(super) fn new() -> (Self, flume::Sender<T>, Arc<AtomicBool>) {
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
