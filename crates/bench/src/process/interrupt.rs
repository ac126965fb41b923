//! What Ctrl-C and SIGTERM do. A benchmark's threads may be deep in minutes of work, so nothing waits for their drops.

use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard, PoisonError, Weak};
use std::{process, thread};

use tokio::signal::unix::{SignalKind, signal};

/// What the run would leave behind if it ended now.
pub(super) struct Leftovers {
    pub children: Vec<Weak<Mutex<process::Child>>>,
    pub folders: Vec<PathBuf>,
}

/// Hold it while making a child or a folder, so that no signal finds one unlisted.
pub(super) fn leftovers() -> MutexGuard<'static, Leftovers> {
    static LEFTOVERS: Mutex<Leftovers> = Mutex::new(Leftovers { children: Vec::new(), folders: Vec::new() });
    lock(&LEFTOVERS)
}

pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(super) fn kill(child: &Mutex<process::Child>) {
    let mut child = lock(child);
    // These fail only for a process that has ended already.
    let _ = child.kill();
    let _ = child.wait();
}

/// From now on, SIGINT and SIGTERM kill the benchmarks' children, remove their temporary folders, and end this process
/// with the status that a shell gives for the signal.
pub fn clean_up_on_signals() -> io::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
    for kind in [SignalKind::interrupt(), SignalKind::terminate()] {
        let mut signals = runtime.block_on(async { signal(kind) })?;
        runtime.spawn(async move {
            signals.recv().await;
            clean_up_and_exit(128 + kind.as_raw_value())
        });
    }
    thread::spawn(move || runtime.block_on(std::future::pending::<()>()));
    Ok(())
}

fn clean_up_and_exit(status: i32) {
    // Both locks are kept to the end, so other threads start nothing new, and report no faults that this causes.
    let (leftovers, mut stderr) = (leftovers(), io::stderr().lock());
    leftovers.children.iter().filter_map(Weak::upgrade).for_each(|child| kill(&child));
    // The signal may have ended the reader of standard error too, so a failed write is no reason to stop.
    let _ = writeln!(stderr, "interrupted, so there is no final report");
    // An engine's threads would write into a folder while it is being removed. Becoming a shell ends them first.
    let script = format!(r#"rm -rf -- "$@"; exit {status}"#);
    let error = process::Command::new("sh").args(["-c", &script, "sh"]).args(&leftovers.folders).exec();
    let _ = writeln!(stderr, "cannot remove {:?}: {error}", leftovers.folders);
    process::exit(status)
}
