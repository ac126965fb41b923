//! Counts what a job costs in shared memory, on any number of threads. One real thread plays them all, in fixed orders.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::board::{Board, Counter, Posting, VICTIMS};
use crate::cpu::memory::Scratch;

#[derive(Default)]
struct Traffic {
    accesses: usize,
    /// The threads that wrote each pair of cache lines.
    writers: BTreeMap<usize, BTreeSet<usize>>,
}

thread_local! {
    static PLAYING: Cell<usize> = const { Cell::new(0) };
    static TRAFFIC: RefCell<Traffic> = RefCell::default();
}

#[derive(Default)]
struct Counted(AtomicU64);

impl Counted {
    fn record(&self, writes: bool) -> &AtomicU64 {
        TRAFFIC.with_borrow_mut(|traffic| {
            traffic.accesses += 1;
            if writes {
                traffic.writers.entry(self.0.as_ptr().addr() / 128).or_default().insert(PLAYING.get());
            }
        });
        &self.0
    }
}

impl Counter for Counted {
    fn get(&self) -> u64 {
        self.record(false).get()
    }

    fn set(&self, value: u64) {
        self.record(true).set(value)
    }

    fn replace(&self, old: u64, new: u64) -> Result<u64, u64> {
        self.record(true).replace(old, new)
    }
}

/// Has the first of `order` work. If they `overlap`, the others run within its first task, and otherwise after it.
fn play(board: &Board<Counted>, order: &[usize], overlap: bool) {
    let Some((&thread, mut later)) = order.split_first() else { return };
    PLAYING.set(thread);
    if let Some(posting) = board.job_ending_at(board.latest()).filter(|posting| thread < posting.threads) {
        let run = |job: super::Job, task| {
            job(task, &mut Scratch::default());
            if overlap {
                play(board, std::mem::take(&mut later), overlap);
                PLAYING.set(thread);
            }
        };
        board.work(thread, posting, run, |_| ());
    }
    play(board, later, overlap);
}

/// Runs one job with the threads of `order`, among which is the caller.
fn run_job(board: &Board<Counted>, tasks: usize, order: &[usize], overlap: bool) -> (Posting, Traffic) {
    let counts = Vec::from_iter((0..tasks).map(|_| AtomicU64::new(0)));
    let job = |task: usize, _: &mut Scratch| _ = counts[task].fetch_add(1, Relaxed);
    TRAFFIC.take();
    PLAYING.set(0);
    // SAFETY: no other thread uses the board, and no task is taken once the job is done.
    let posting = unsafe { board.post(tasks, &job) };
    assert!(!board.is_done(posting));
    play(board, order, overlap);
    assert!(board.is_done(posting) && counts.iter().all(|count| count.load(Relaxed) == 1));
    (posting, TRAFFIC.take())
}

#[test]
fn a_jobs_accesses_grow_linearly_and_each_line_has_few_writers() {
    for threads in [2, 8, 16, 64, 256] {
        let (board, rising) = (Board::new(threads), Vec::from_iter(0..threads));
        let (falling, mut shuffled) = (Vec::from_iter((0..threads).rev()), rising.clone());
        fastrand::Rng::with_seed(0).shuffle(&mut shuffled);
        let half_asleep = Vec::from_iter((0..threads).step_by(2).rev());
        for order in [&rising, &falling, &shuffled, &half_asleep, &vec![0]] {
            for (tasks, overlap) in [2, threads, 5 * threads + 3].into_iter().flat_map(|n| [(n, false), (n, true)]) {
                let (_, Traffic { accesses, writers }) = run_job(&board, tasks, order, overlap);
                // A task is a read and a swap, and at worst a report of its own. A thread reads the notice, its share
                // and its victims' once more each, and the caller reads its share and twice its count.
                assert!(accesses <= 4 * tasks + (VICTIMS + 6) * threads + 3, "{accesses} accesses, {threads} threads");
                // A share's line is written by its owner, the caller, and the workers whose victim it is.
                let most_writers = writers.values().map(BTreeSet::len).max().unwrap();
                assert!(most_writers <= VICTIMS + 2, "{most_writers} of {threads} threads write one line");
            }
        }
    }
}

#[test]
fn a_thread_that_comes_late_takes_nothing_from_a_later_job() {
    let board = Board::new(16);
    for (earlier_tasks, later_tasks) in [(40, 3), (3, 40), (16, 16)] {
        let ((earlier, _), earlier_end) = (run_job(&board, earlier_tasks, &[0], false), board.latest());
        // SAFETY: no other thread uses the board, and the job borrows nothing.
        let later = unsafe { board.post(later_tasks, &|_, _| ()) };
        assert!(board.job_ending_at(earlier_end).is_none());
        for thread in 0..earlier.threads {
            board.work(thread, earlier, |_, task| panic!("task {task} ran twice"), |_| ());
        }
        play(&board, &[0], false);
        assert!(board.is_done(later));
    }
}

#[test]
fn workers_take_over_the_shares_of_absent_threads_and_report_them() {
    let (board, mut absent) = (Board::<Counted>::new(64), BTreeSet::new());
    // SAFETY: no other thread uses the board, and the job borrows nothing.
    let posting = unsafe { board.post(256, &|_, _| ()) };
    // The caller and a run of 23 workers have lost their cores.
    (24..64).for_each(|thread| board.work(thread, posting, |_, _| (), |owner| _ = absent.insert(owner)));
    assert!(board.is_done(posting) && (0..24).all(|thread| absent.contains(&thread)));
}
