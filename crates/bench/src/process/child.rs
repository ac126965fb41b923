//! A child process that does not outlive the run.

use std::process::{self, ChildStdin, ChildStdout, Command};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{env, thread};

use anyhow::{Context, Result};
use sysinfo::{Pid, ProcessRefreshKind, ProcessesToUpdate, Signal, System};

use super::interrupt::{kill, leftovers, lock};

/// Rekindle keeps its weights and KV in huge pages. With this setting glibc's `malloc` asks for them too, so that a
/// peer has equal memory. A value of the user's own comes later in the list, and so wins.
pub(crate) fn with_huge_pages(command: &mut Command) -> &mut Command {
    let own = env::var("GLIBC_TUNABLES").map(|tunables| format!(":{tunables}")).unwrap_or_default();
    command.env("GLIBC_TUNABLES", format!("glibc.malloc.hugetlb=1{own}"))
}

/// Without the user's own settings, which might name a shared store that the benchmark would fill or empty.
pub(crate) fn this_program() -> Result<Command> {
    let mut command = Command::new(env::current_exe().context("cannot find this program's file, to start it again")?);
    for (name, _) in env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"REKINDLE_")) {
        command.env_remove(name);
    }
    Ok(command)
}

/// Is killed when dropped.
pub(crate) struct Child(Arc<Mutex<process::Child>>);

impl Child {
    pub fn spawn(command: &mut Command) -> Result<Self> {
        let mut leftovers = leftovers();
        let child = command.spawn().with_context(|| format!("cannot run {}", command.get_program().display()))?;
        let child = Arc::new(Mutex::new(child));
        leftovers.children.push(Arc::downgrade(&child));
        Ok(Self(child))
    }

    /// `None` unless both were piped, and not taken before.
    pub fn take_pipes(&self) -> Option<(ChildStdin, ChildStdout)> {
        let mut child = lock(&self.0);
        child.stdin.take().zip(child.stdout.take())
    }

    pub fn has_ended(&self) -> Result<bool> {
        Ok(lock(&self.0).try_wait()?.is_some())
    }

    /// Sends SIGKILL, and waits for the end.
    pub fn kill(&self) {
        kill(&self.0);
    }

    /// Whether this system has the signal. A process that has ended needs none.
    pub fn signal(&self, signal: Signal) -> bool {
        self.look_up(ProcessRefreshKind::nothing(), |process| process.kill_with(signal).is_some()).unwrap_or(true)
    }

    /// `None` once it has ended.
    pub fn resident_bytes(&self) -> Option<u64> {
        self.look_up(ProcessRefreshKind::nothing().with_memory(), sysinfo::Process::memory).filter(|&bytes| bytes > 0)
    }

    /// Waits until it stops using the processor, for at most ten seconds.
    pub fn wait_until_idle(&self) {
        // Several of the ticks in which the system counts a process's time.
        const POLL: Duration = Duration::from_millis(40);
        let used = || self.look_up(ProcessRefreshKind::nothing().with_cpu(), sysinfo::Process::accumulated_cpu_time);
        for _ in 0..250 {
            let before = used();
            thread::sleep(POLL);
            if used() == before {
                return;
            }
        }
    }

    fn look_up<T>(&self, wanted: ProcessRefreshKind, then: impl FnOnce(&sysinfo::Process) -> T) -> Option<T> {
        let (id, mut system) = (Pid::from_u32(lock(&self.0).id()), System::new());
        system.refresh_processes_specifics(ProcessesToUpdate::Some(&[id]), false, wanted);
        system.process(id).map(then)
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        self.kill();
    }
}
