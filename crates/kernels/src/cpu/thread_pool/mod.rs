//! The threads that share each operation.
//!
//! A job is a count of tasks. Each thread has a consecutive share of them, so that it reads memory in order and knows
//! what to prefetch, and then takes what is left of a few other shares. The caller works too, takes what is left of
//! all, and waits only for tasks that have begun: a thread that is asleep or descheduled delays nobody.

mod board;
#[cfg(test)]
mod tests;
#[cfg(test)]
mod traffic_tests;

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::thread::{self, JoinHandle, Thread};
use std::time::{Duration, Instant};

use board::{Board, Job, JobEnd, Posting};

use super::memory::Scratch;
use crate::{Error, Result};

/// Longer than the gaps within a step, and short enough not to matter to others who need the core.
const SPIN: Duration = Duration::from_micros(200);
/// Each thread of a job wakes so many others, since waking one that sleeps takes microseconds.
const WAKES: usize = 4;

struct Shared {
    board: Board,
    /// The workers, from thread 1 on. It is set before the first job.
    workers: OnceLock<Vec<Thread>>,
    /// In an allocation of its own, since the caller locks it after each job while workers read the other fields.
    panic: Box<Mutex<Option<Box<dyn Any + Send>>>>,
    stop: AtomicBool,
}

pub struct ThreadPool {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
    scratch: Scratch,
    /// The tasks of each job so far.
    #[cfg(test)]
    pub jobs: Vec<usize>,
}

impl ThreadPool {
    /// The calling thread counts as one of `threads`.
    pub fn new(threads: usize) -> Result<Self> {
        let (board, workers, panic, stop) = (Board::new(threads), OnceLock::new(), Box::default(), false.into());
        let mut pool = Self {
            shared: Arc::new(Shared { board, workers, panic, stop }),
            workers: Vec::new(),
            scratch: Scratch::default(),
            #[cfg(test)]
            jobs: Vec::new(),
        };
        for index in 1..threads {
            let shared = Arc::clone(&pool.shared);
            let worker =
                thread::Builder::new().name(format!("rekindle-cpu-{index}")).spawn(move || shared.serve(index));
            pool.workers.push(worker.map_err(|error| {
                Error::Unavailable(format!("could not start {threads} threads ({error}); ask for fewer"))
            })?);
        }
        pool.shared.workers.get_or_init(|| pool.workers.iter().map(|worker| worker.thread().clone()).collect());
        Ok(pool)
    }

    pub fn threads(&self) -> usize {
        self.shared.board.threads()
    }

    /// Calls `job` once for each task below `tasks`, and returns when all are done. A task's panic is passed on.
    pub fn run(&mut self, tasks: usize, job: impl Fn(usize, &mut Scratch) + Sync) {
        self.run_erased(tasks, &job);
    }

    /// The results of `job` for each task below `tasks`.
    pub fn map<T: Send + Sync>(&mut self, tasks: usize, job: impl Fn(usize, &mut Scratch) -> T + Sync) -> Vec<T> {
        let results = Vec::from_iter((0..tasks).map(|_| OnceLock::new()));
        self.run(tasks, |task, scratch| _ = results[task].set(job(task, scratch)));
        results.into_iter().map(|result| result.into_inner().expect("every task has run")).collect()
    }

    /// Calls `job` for each row, in tasks of `grain` rows.
    pub fn run_rows(&mut self, rows: usize, grain: usize, job: impl Fn(usize, &mut Scratch) + Sync) {
        self.run(rows.div_ceil(grain), |task, scratch| {
            (task * grain..rows.min((task + 1) * grain)).for_each(|row| job(row, scratch));
        });
    }

    fn run_erased(&mut self, tasks: usize, job: Job) {
        #[cfg(test)]
        self.jobs.push(tasks);
        if tasks <= 1 || self.workers.is_empty() {
            return (0..tasks).for_each(|task| job(task, &mut self.scratch));
        }
        let shared = &*self.shared;
        // SAFETY: the pool is borrowed exclusively, and this function neither returns nor unwinds before a job is done.
        let posting = unsafe { shared.board.post(tasks, job) };
        shared.work(0, posting, &mut self.scratch);
        while !spin_until(|| shared.board.is_done(posting)) {
            // A worker may be waiting for this very core.
            thread::yield_now();
        }
        let panic = shared.panic.lock().unwrap_or_else(PoisonError::into_inner).take();
        if let Some(panic) = panic {
            resume_unwind(panic);
        }
    }
}

impl Drop for ThreadPool {
    fn drop(&mut self) {
        self.shared.stop.store(true, Release);
        self.workers.iter().for_each(|worker| worker.thread().unpark());
        for worker in self.workers.drain(..) {
            // A worker catches its tasks' panics, so it has none to report.
            let _ = worker.join();
        }
    }
}

impl Shared {
    fn serve(&self, thread: usize) {
        let mut scratch = Scratch::default();
        let mut seen = JobEnd::default();
        while !self.stop.load(Acquire) {
            spin_until(|| self.board.latest() != seen);
            // A wake-up that came while the thread was awake ends the first sleep at once.
            while self.board.latest() == seen {
                if self.stop.load(Acquire) {
                    return;
                }
                thread::park();
            }
            seen = self.board.latest();
            if let Some(posting) = self.board.job_ending_at(seen).filter(|posting| thread < posting.threads) {
                self.work(thread, posting, &mut scratch);
            }
        }
    }

    /// Runs tasks until this thread finds none to take. Never unwinds.
    fn work(&self, thread: usize, posting: Posting, scratch: &mut Scratch) {
        (WAKES * thread + 1..posting.threads).take(WAKES).for_each(|other| self.wake(other));
        let run = |job: Job, task| {
            if let Err(panic) = catch_unwind(AssertUnwindSafe(|| job(task, scratch))) {
                self.panic.lock().unwrap_or_else(PoisonError::into_inner).get_or_insert(panic);
            }
        };
        // The thread that was to wake an absent one may be descheduled.
        self.board.work(thread, posting, run, |absent| self.wake(absent));
    }

    fn wake(&self, thread: usize) {
        if let (Some(workers), Some(index)) = (self.workers.get(), thread.checked_sub(1)) {
            workers[index].unpark();
        }
    }
}

/// Whether `done` came true within [`SPIN`].
fn spin_until(done: impl Fn() -> bool) -> bool {
    if done() {
        return true;
    }
    let start = Instant::now();
    while start.elapsed() < SPIN {
        for _ in 0..32 {
            if done() {
                return true;
            }
            std::hint::spin_loop();
        }
    }
    done()
}
