//! Work that would hold up the engine's thread, and the threads that do it instead.

use std::collections::{HashMap, VecDeque};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};

/// It reports its result by itself, through a channel.
pub(crate) struct Job {
    pub request_id: u64,
    pub work: Box<dyn FnOnce() + Send>,
}

impl Job {
    /// A job, and where its result arrives. If `work` panics, that channel closes without one. If the receiver is
    /// dropped before the job's turn, `work` is only dropped.
    pub fn new<T: Send + 'static>(
        request_id: u64,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> (Self, flume::Receiver<T>) {
        let (sender, result) = flume::bounded(1);
        let work = move || {
            if !sender.is_disconnected() {
                // A result that cannot be sent is no longer wanted.
                let _ = sender.send(work());
            }
        };
        (Self { request_id, work: Box::new(work) }, result)
    }
}

/// Threads that start as jobs need them. One request has at most half of them. A free thread serves the request
/// that has the fewest, and those that tie take turns, so a job never waits for another request's whole backlog.
///
/// Dropping the pool waits for the jobs that have begun, and drops the others.
pub(crate) struct JobPool {
    shared: Arc<Shared>,
    threads: Vec<JoinHandle<()>>,
    name: &'static str,
}

struct Shared {
    state: Mutex<State>,
    has_work: Condvar,
    max_threads: usize,
}

#[derive(Default)]
struct State {
    queued: VecDeque<Job>,
    /// How many jobs of each request are running.
    running: HashMap<u64, usize>,
    is_closed: bool,
}

impl JobPool {
    pub fn new(name: &'static str, max_threads: usize) -> Self {
        assert!(max_threads >= 2, "one request must leave a thread to the others");
        Self {
            shared: Arc::new(Shared { state: Mutex::default(), has_work: Condvar::new(), max_threads }),
            threads: Vec::new(),
            name,
        }
    }

    pub fn start(&mut self, jobs: Vec<Job>) {
        if jobs.is_empty() {
            return;
        }
        let (added, mut state) = (jobs.len(), self.shared.lock());
        state.queued.extend(jobs);
        let wanted_threads = self.shared.max_threads.min(state.queued.len() + state.running.values().sum::<usize>());
        drop(state);
        (0..added.min(self.threads.len())).for_each(|_| self.shared.has_work.notify_one());
        while self.threads.len() < wanted_threads {
            let shared = self.shared.clone();
            let thread = thread::Builder::new().name(self.name.into()).spawn(move || shared.serve());
            self.threads.push(thread.expect("the system can start a thread"));
        }
    }
}

impl Drop for JobPool {
    fn drop(&mut self) {
        self.shared.lock().is_closed = true;
        self.shared.has_work.notify_all();
        self.threads.drain(..).for_each(|thread| drop(thread.join()));
    }
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn serve(&self) {
        let mut state = self.lock();
        while !state.is_closed {
            let Some(Job { request_id, work }) = state.take_next(self.max_threads / 2) else {
                state = self.has_work.wait(state).unwrap_or_else(PoisonError::into_inner);
                continue;
            };
            drop(state);
            // The panic has been printed, and fails only the request that waits for this job.
            let _ = catch_unwind(AssertUnwindSafe(work));
            state = self.lock();
            state.finish(request_id);
            // This thread may now turn to another request, and leave a job that only this request's limit held back.
            if state.queued.len() > 1 {
                self.has_work.notify_one();
            }
        }
    }
}

impl State {
    /// The first job of the requests that have the fewest running, if that is below `limit`.
    fn take_next(&mut self, limit: usize) -> Option<Job> {
        let loads = || self.queued.iter().map(|job| self.running.get(&job.request_id).copied().unwrap_or(0));
        let least = (0..limit).find_map(|least| loads().position(|load| load == least))?;
        let job = self.queued.remove(least)?;
        *self.running.entry(job.request_id).or_default() += 1;
        Some(job)
    }

    fn finish(&mut self, request_id: u64) {
        if let Some(others @ 1..) = self.running.remove(&request_id).map(|count| count - 1) {
            self.running.insert(request_id, others);
        }
        // The sort is stable, and puts this request's other jobs last.
        self.queued.make_contiguous().sort_by_key(|job| job.request_id == request_id);
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    /// Only keeps a broken pool from hanging the test.
    const PATIENCE: Duration = Duration::from_secs(60);

    #[test]
    fn a_request_whose_jobs_block_leaves_threads_to_the_others() {
        let mut pool = JobPool::new("test", 4);
        let ((release, gate), (begin, begun)) = (flume::unbounded::<()>(), flume::unbounded());
        let blocking = |index| {
            let (gate, begin) = (gate.clone(), begin.clone());
            Job::new(1, move || begin.send(()).ok().and(gate.recv().err()).map(|_| index))
        };
        let (jobs, blocked): (Vec<_>, Vec<_>) = (0..10).map(blocking).unzip();
        pool.start(jobs);
        // Two have begun side by side.
        (0..2).for_each(|_| begun.recv_timeout(PATIENCE).unwrap());

        for round in 0..20 {
            let (job, result) = Job::new(2, move || round);
            pool.start(vec![job]);
            assert_eq!(result.recv_timeout(PATIENCE), Ok(round));
        }
        assert!(begun.is_empty() && blocked.iter().all(flume::Receiver::is_empty));
        drop(release);
        (0..).zip(blocked).for_each(|(index, result)| assert_eq!(result.recv_timeout(PATIENCE), Ok(Some(index))));
    }

    #[test]
    fn requests_take_turns_however_many_jobs_they_have_queued() {
        let queued = [1, 1, 1, 2, 2, 2, 3].map(|request_id| Job::new(request_id, || ()).0).into();
        let mut state = State { queued, ..State::default() };
        let turns = std::iter::from_fn(|| state.take_next(1).map(|job| job.request_id).inspect(|&id| state.finish(id)));
        assert_eq!(Vec::from_iter(turns), [1, 2, 3, 1, 2, 1, 2]);
    }

    #[test]
    fn a_job_whose_result_nobody_awaits_is_not_done() {
        let (sender, done) = flume::unbounded();
        let (job, _) = Job::new(1, move || sender.send(()));
        (job.work)();
        assert_eq!(done.try_recv(), Err(flume::TryRecvError::Disconnected));
    }

    #[test]
    fn a_job_that_panics_closes_its_channel_and_spares_the_next() {
        let mut pool = JobPool::new("test", 2);
        let ((failing, failed), (next, result)) = (Job::new::<()>(1, || panic!("the job panics")), Job::new(1, || 7));
        pool.start(vec![failing, next]);
        assert_eq!(failed.recv_timeout(PATIENCE), Err(flume::RecvTimeoutError::Disconnected));
        assert_eq!(result.recv_timeout(PATIENCE), Ok(7));
    }
}
