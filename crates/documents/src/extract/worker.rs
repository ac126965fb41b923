//! Converts a file in a child process, so that a file which makes a parser hang, crash or swell costs only itself.
//!
//! The child gets the file on standard input, and answers in JSON on standard output.

use std::io::{self, Read, Write};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use rlimit::Resource;

use super::convert::{Converted, convert};
use super::{MAX_MEMORY, MAX_TIME};
use crate::Unreadable;

/// The hidden subcommand that calls [`run_worker`] with its one argument.
pub const WORKER_COMMAND: &str = "convert-worker";

/// The child's side.
pub fn run_worker(extension: &str) -> io::Result<()> {
    // The limit on processor time ends a worker whose parent was killed. A core dump would hold the user's file.
    let limits = [(Resource::DATA, MAX_MEMORY.as_u64()), (Resource::CPU, 2 * MAX_TIME.as_secs()), (Resource::CORE, 0)];
    for (resource, limit) in limits {
        let limit = limit.min(resource.get_soft()?);
        resource.set(limit, limit)?;
    }
    let mut bytes = Vec::new();
    io::stdin().read_to_end(&mut bytes)?;
    io::stdout().write_all(&serde_json::to_vec(&convert(extension, &bytes))?)
}

pub(super) fn convert_in(program: &Path, extension: &str, bytes: &[u8]) -> Result<Converted, Unreadable> {
    let mut command = Command::new(program);
    // The environment may hold the server's API key and a store's credentials.
    command.args([WORKER_COMMAND, extension]).env_clear().env("RAYON_NUM_THREADS", "1");
    serde_json::from_slice(&output_within(MAX_TIME, command, bytes)?).map_err(|_| Unreadable::Crashed)?
}

fn output_within(time: Duration, mut command: Command, input: &[u8]) -> Result<Vec<u8>, Unreadable> {
    // In a group of its own, it outlasts the Ctrl-C that asks a server to finish its requests.
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).process_group(0);
    let mut child = command.spawn().map_err(|error| Unreadable::Io(format!("its converter did not start: {error}")))?;
    let (mut stdin, mut stdout) = child.stdin.take().zip(child.stdout.take()).expect("both are piped");
    let (sender, finished) = mpsc::channel();
    thread::scope(|scope| {
        scope.spawn(move || {
            // A child that has died shows in its output.
            let _ = stdin.write_all(input);
            drop(stdin);
            let mut output = Vec::new();
            let _ = stdout.read_to_end(&mut output);
            let _ = sender.send(output);
        });
        let output = finished.recv_timeout(time);
        child.kill()?;
        child.wait()?;
        output.map_err(|_| Unreadable::TooSlow)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_worker_that_neither_reads_nor_answers_is_killed() {
        let mut sleeper = Command::new("sleep");
        sleeper.arg("600");
        let outcome = output_within(Duration::from_millis(50), sleeper, &vec![0; 1 << 20]);
        assert_eq!(outcome, Err(Unreadable::TooSlow));
    }
}
