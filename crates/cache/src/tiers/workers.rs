//! A fixed number of threads that take short tasks in order of arrival.

use std::thread::{self, JoinHandle};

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
