//! How threads share out a job's tasks and learn that it is done, with no cache line that all of them write.
//!
//! Tasks are numbered on from job to job, so no counter is ever reset, and what a late thread remembers of an earlier
//! job can claim nothing. Posting a job thus writes one line, whatever the number of threads.

use std::cell::UnsafeCell;
use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::cpu::memory::Scratch;

/// The other shares that a worker looks at when its own is used up. Only the caller looks at all of them.
pub const VICTIMS: usize = 8;

pub type Job<'a> = &'a (dyn Fn(usize, &mut Scratch) + Sync);

/// A number that threads share. It is a trait so that a test can count the traffic between their caches.
pub trait Counter: Default + Sync {
    fn get(&self) -> u64;
    /// Also shows the thread's earlier writes to whoever gets this value.
    fn set(&self, value: u64);
    /// Fails with the present value if that is not `old`.
    fn replace(&self, old: u64, new: u64) -> Result<u64, u64>;
}

impl Counter for AtomicU64 {
    fn get(&self) -> u64 {
        self.load(Acquire)
    }

    fn set(&self, value: u64) {
        self.store(value, Release);
    }

    fn replace(&self, old: u64, new: u64) -> Result<u64, u64> {
        self.compare_exchange(old, new, Relaxed, Relaxed)
    }
}

/// Keeps a value in cache lines of its own. Processors fetch lines in pairs.
#[derive(Default)]
#[repr(align(128))]
struct Padded<T>(T);

/// The latest job. Only the caller writes it.
struct Notice<C> {
    start: C,
    end: C,
    job: UnsafeCell<Job<'static>>,
}

// SAFETY: `job` is written only while every task is finished, and is read only by a thread that has an unfinished one.
unsafe impl<C: Sync> Sync for Notice<C> {}

#[derive(Default)]
struct Slot<C> {
    /// The number after that of the last task that anyone took from this thread's share.
    taken: Padded<C>,
    /// How many tasks this thread has finished, of any share and job. Only the thread itself writes it.
    finished: Padded<C>,
}

/// The numbers of a job's tasks, and the threads that have a share of them.
#[derive(Clone, Copy)]
pub struct Posting {
    start: u64,
    end: u64,
    pub threads: usize,
}

impl Posting {
    fn share(self, thread: usize) -> Range<u64> {
        let bound =
            |thread: usize| self.start + (thread as u64 * (self.end - self.start)).div_ceil(self.threads as u64);
        bound(thread)..bound(thread + 1)
    }

    /// The shares that a thread takes from, its own first. A worker's victims are spread evenly over the others, since
    /// long tasks tend to lie together.
    fn shares_for(self, thread: usize) -> impl Iterator<Item = usize> {
        let others = self.threads - 1;
        let victims = if thread == 0 { others } else { others.min(VICTIMS) };
        let distances = (0..victims).map(move |victim| 1 + victim * others / victims);
        [0].into_iter().chain(distances).map(move |distance| (thread + distance) % self.threads)
    }
}

/// Where a job's tasks end. Only the board makes one, so that nobody can claim a task that was never posted.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct JobEnd(u64);

/// Thread 0 is the caller.
pub struct Board<C = AtomicU64> {
    notice: Padded<Notice<C>>,
    slots: Box<[Slot<C>]>,
}

impl<C: Counter> Board<C> {
    pub fn new(threads: usize) -> Self {
        let notice = Notice { start: C::default(), end: C::default(), job: UnsafeCell::new(&|_, _| ()) };
        Self { notice: Padded(notice), slots: (0..threads).map(|_| Slot::default()).collect() }
    }

    pub fn threads(&self) -> usize {
        self.slots.len()
    }

    fn posting(&self, start: u64, end: u64) -> Posting {
        Posting { start, end, threads: self.threads().min((end - start) as usize) }
    }

    /// Posts a job of at least one task.
    ///
    /// # Safety
    /// Only one thread posts, and the last job [is done](Self::is_done). `job` lives until this one is.
    pub unsafe fn post(&self, tasks: usize, job: Job) -> Posting {
        let (notice, JobEnd(start)) = (&self.notice.0, self.latest());
        // SAFETY: no task is unfinished, so nobody reads the job. The caller promises that it outlives every use.
        unsafe { *notice.job.get() = std::mem::transmute::<Job<'_>, Job<'static>>(job) };
        notice.start.set(start);
        notice.end.set(start + tasks as u64);
        self.posting(start, start + tasks as u64)
    }

    /// It changes with every job.
    pub fn latest(&self) -> JobEnd {
        JobEnd(self.notice.0.end.get())
    }

    /// The job that was the [`latest`](Self::latest) at `end`, unless the next is being posted already.
    pub fn job_ending_at(&self, JobEnd(end): JobEnd) -> Option<Posting> {
        let start = self.notice.0.start.get();
        (start < end).then(|| self.posting(start, end))
    }

    /// Runs what `thread` can take of a job, which may be long done. `on_absent` learns of each other thread that has
    /// not begun its share. `run` must not unwind.
    pub fn work(
        &self,
        thread: usize,
        posting: Posting,
        mut run: impl FnMut(Job, usize),
        mut on_absent: impl FnMut(usize),
    ) {
        for owner in posting.shares_for(thread) {
            let (share, mut count) = (posting.share(owner), 0);
            while let Some(task) = self.take(owner, &share) {
                if task == share.start && owner != thread {
                    on_absent(owner);
                }
                // SAFETY: the job stays in place until this task is reported as finished.
                run(unsafe { *self.notice.0.job.get() }, (task - posting.start) as usize);
                count += 1;
            }
            if count > 0 {
                let finished = &self.slots[thread].finished.0;
                finished.set(finished.get() + count);
            }
        }
    }

    fn take(&self, owner: usize, share: &Range<u64>) -> Option<u64> {
        let taken = &self.slots[owner].taken.0;
        let mut seen = taken.get();
        loop {
            let task = seen.max(share.start);
            if task >= share.end {
                return None;
            }
            match taken.replace(seen, task + 1) {
                Ok(_) => return Some(task),
                Err(now) => seen = now,
            }
        }
    }

    /// Whether every task of the latest job is finished. If so, the thread sees all that they wrote.
    pub fn is_done(&self, posting: Posting) -> bool {
        self.slots.iter().map(|slot| slot.finished.0.get()).sum::<u64>() == posting.end
    }
}
