//! The pool with real threads, and many more of them than cores.

use std::sync::Barrier;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::*;

fn assert_each_task_runs_once(pool: &mut ThreadPool, tasks: usize) {
    let counts: Vec<_> = (0..tasks).map(|_| AtomicUsize::new(0)).collect();
    pool.run(tasks, |task, _| _ = counts[task].fetch_add(1, Relaxed));
    assert!(counts.iter().all(|count| count.load(Relaxed) == 1), "{counts:?}");
}

#[test]
fn every_task_runs_exactly_once() {
    for threads in [1, 2, 5, 64] {
        let mut pool = ThreadPool::new(threads).unwrap();
        (0..2000).for_each(|job| assert_each_task_runs_once(&mut pool, job % 41 * (1 + job % 5)));
    }
}

#[test]
fn threads_that_lose_their_core_within_jobs_miss_no_task_and_run_none_late() {
    let rng = &mut fastrand::Rng::with_seed(0);
    for threads in [3, 17, 200] {
        let mut pool = ThreadPool::new(threads).unwrap();
        for job in 0..60 {
            let (tasks, yielding) = (rng.usize(..3 * threads), rng.usize(1..40));
            let ran = Vec::from_iter((0..tasks).map(|_| AtomicUsize::new(0)));
            pool.run(tasks, |task, _| {
                if task % yielding == 0 {
                    thread::yield_now();
                }
                ran[task].fetch_add(job + 1, Relaxed);
            });
            assert!(ran.iter().all(|ran| ran.load(Relaxed) == job + 1), "job {job} on {threads} threads");
            if job % 20 == 0 {
                thread::sleep(10 * SPIN);
            }
        }
    }
}

#[test]
fn parked_workers_wake_for_a_job() {
    for threads in [3, 64] {
        let mut pool = ThreadPool::new(threads).unwrap();
        thread::sleep(100 * SPIN);
        let all = Barrier::new(threads);
        let ids = pool.map(threads, |_, _| {
            all.wait();
            thread::current().id()
        });
        assert_eq!(std::collections::HashSet::<_>::from_iter(ids).len(), threads);
    }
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
