//! The threads that share each operation.
//!
//! A job is a count of tasks. Each thread has a consecutive share of them, so that it reads memory in order and knows
//! what to prefetch, and then takes what is left of the others' shares. The caller works too, and waits only for
//! threads that have joined the job: one that is asleep or descheduled delays nobody.

use std::any::Any;
use std::cell::UnsafeCell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use super::memory::Scratch;
use crate::{Error, Result};

/// Longer than the gaps within a step, and short enough not to matter to others who need the core.
const SPIN: Duration = Duration::from_micros(200);

// The state holds the number of workers in the job, whether more may join, and the job's serial number.
const WORKERS: u64 = OPEN - 1;
const OPEN: u64 = 1 << 24;
const SERIAL: u64 = OPEN << 1;

type Job<'a> = &'a (dyn Fn(usize, &mut Scratch) + Sync);

/// The tasks of one thread that nobody has taken yet, in cache lines of their own.
#[derive(Default)]
#[repr(align(128))]
struct Share {
    next: AtomicUsize,
    end: AtomicUsize,
}

struct Shared {
    state: AtomicU64,
    job: UnsafeCell<Job<'static>>,
    shares: Box<[Share]>,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
    stop: AtomicBool,
}

// SAFETY: `job` is written only while no worker is in a job and none can join, and is read only from within one.
unsafe impl Sync for Shared {}

pub struct ThreadPool {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
    scratch: Scratch,
}

impl ThreadPool {
    /// The calling thread counts as one of `threads`.
    pub fn new(threads: usize) -> Result<Self> {
        let shared = Arc::new(Shared {
            state: AtomicU64::new(0),
            job: UnsafeCell::new(&|_, _| ()),
            shares: (0..threads).map(|_| Share::default()).collect(),
            panic: Mutex::new(None),
            stop: AtomicBool::new(false),
        });
        let mut pool = Self { shared, workers: Vec::new(), scratch: Scratch::default() };
        for index in 1..threads {
            let shared = Arc::clone(&pool.shared);
            let worker =
                thread::Builder::new().name(format!("rekindle-cpu-{index}")).spawn(move || shared.serve(index));
            pool.workers.push(worker.map_err(|error| {
                Error::Unavailable(format!("could not start {threads} threads ({error}); ask for fewer"))
            })?);
        }
        Ok(pool)
    }

    pub fn threads(&self) -> usize {
        self.shared.shares.len()
    }

    /// Calls `job` once for each task below `tasks`, and returns when all are done. A task's panic is passed on.
    pub fn run(&mut self, tasks: usize, job: impl Fn(usize, &mut Scratch) + Sync) {
        self.run_erased(tasks, &job);
    }

    /// Calls `job` for each row, in tasks of `grain` rows.
    pub fn run_rows(&mut self, rows: usize, grain: usize, job: impl Fn(usize, &mut Scratch) + Sync) {
        self.run(rows.div_ceil(grain), |task, scratch| {
            (task * grain..rows.min((task + 1) * grain)).for_each(|row| job(row, scratch));
        });
    }

    fn run_erased(&mut self, tasks: usize, job: Job) {
        if tasks <= 1 || self.workers.is_empty() {
            return (0..tasks).for_each(|task| job(task, &mut self.scratch));
        }
        let (shared, threads) = (&*self.shared, self.threads());
        for (index, share) in shared.shares.iter().enumerate() {
            share.next.store((index * tasks).div_ceil(threads), Relaxed);
            share.end.store(((index + 1) * tasks).div_ceil(threads), Relaxed);
        }
        // SAFETY: the last job is closed and every worker has left it. This one is closed and left in turn before
        // the function returns or unwinds, so its borrows outlive every use.
        unsafe { *shared.job.get() = std::mem::transmute::<Job<'_>, Job<'static>>(job) };
        shared.state.fetch_add(SERIAL + OPEN, Release);
        self.workers.iter().for_each(|worker| worker.thread().unpark());

        shared.work(0, job, &mut self.scratch);
        shared.state.fetch_sub(OPEN, Relaxed);
        while !spin_until(|| shared.state.load(Acquire) & WORKERS == 0) {
            // The worker may be waiting for this very core.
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
        for worker in self.workers.drain(..) {
            worker.thread().unpark();
            // A worker catches its tasks' panics, so it has none to report.
            let _ = worker.join();
        }
    }
}

impl Shared {
    fn serve(&self, index: usize) {
        let mut scratch = Scratch::default();
        let mut seen = 0;
        while !self.stop.load(Acquire) {
            if !spin_until(|| self.state.load(Relaxed) / SERIAL != seen) {
                thread::park();
                continue;
            }
            let state = self.state.fetch_add(1, Acquire);
            seen = state / SERIAL;
            if state & OPEN != 0 {
                // SAFETY: this worker joined an open job, which stays in place until the worker leaves.
                self.work(index, unsafe { *self.job.get() }, &mut scratch);
            }
            self.state.fetch_sub(1, Release);
        }
    }

    /// Runs tasks until none is left to take, starting with the share at `index`. Never unwinds.
    fn work(&self, index: usize, job: Job, scratch: &mut Scratch) {
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            for share in self.shares[index..].iter().chain(&self.shares[..index]) {
                let end = share.end.load(Relaxed);
                while share.next.load(Relaxed) < end {
                    let task = share.next.fetch_add(1, Relaxed);
                    if task < end {
                        job(task, scratch);
                    }
                }
            }
        }));
        if let Err(panic) = outcome {
            self.panic.lock().unwrap_or_else(PoisonError::into_inner).get_or_insert(panic);
        }
    }
}

/// Whether `done` came true within [`SPIN`].
fn spin_until(done: impl Fn() -> bool) -> bool {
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

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use super::*;

    fn assert_each_task_runs_once(pool: &mut ThreadPool, tasks: usize) {
        let counts: Vec<_> = (0..tasks).map(|_| AtomicUsize::new(0)).collect();
        pool.run(tasks, |task, _| _ = counts[task].fetch_add(1, Relaxed));
        assert!(counts.iter().all(|count| count.load(Relaxed) == 1), "{counts:?}");
    }

    #[test]
    fn every_task_runs_exactly_once() {
        for threads in [1, 2, 5] {
            let mut pool = ThreadPool::new(threads).unwrap();
            (0..2000).for_each(|job| assert_each_task_runs_once(&mut pool, job % 41));
        }
    }

    #[test]
    fn parked_workers_wake_for_a_job() {
        let mut pool = ThreadPool::new(3).unwrap();
        thread::sleep(100 * SPIN);
        let (all, threads) = (Barrier::new(3), Mutex::new(std::collections::HashSet::new()));
        pool.run(3, |_, _| {
            all.wait();
            threads.lock().unwrap().insert(thread::current().id());
        });
        assert_eq!(threads.into_inner().unwrap().len(), 3);
    }

    #[test]
    fn a_panic_on_any_thread_reaches_the_caller_and_the_pool_goes_on() {
        let mut pool = ThreadPool::new(2).unwrap();
        for failing in 0..2 {
            let both = Barrier::new(2);
            let job = |task, _: &mut Scratch| {
                both.wait();
                assert!(task != failing, "the task failed");
            };
            let panic = catch_unwind(AssertUnwindSafe(|| pool.run(2, job))).unwrap_err();
            assert_eq!(panic.downcast_ref(), Some(&"the task failed"));
            assert_each_task_runs_once(&mut pool, 9);
        }
    }
}
