//! Standard output and standard error. `println!` and `eprintln!` panic when a write fails, so commands use these.

use std::fmt::Display;
use std::fs::File;
use std::io::{self, Seek, SeekFrom, Write};
use std::os::fd::AsFd;

use anyhow::{Context, Result};
use tokio::signal::unix::{SignalKind, signal};

use super::stderr::Stderr;

/// The program that reads standard output has what it wanted, as in `rekindle ask … | head -1`. This is no failure.
#[derive(Debug, thiserror::Error)]
#[error("the reader of standard output has closed it")]
pub struct ReaderClosed;

/// Writes a result to standard output at once. Nothing waits in a buffer, whose failure at exit would go unnoticed.
pub fn print(bytes: impl AsRef<[u8]>) -> Result<()> {
    stdout_outcome(as_file(io::stdout()).and_then(|mut file| write_whole(&mut file, bytes.as_ref())))
}

/// Turns the outcome of a write to standard output into that of the command.
pub fn stdout_outcome(outcome: io::Result<()>) -> Result<()> {
    match outcome {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Err(ReaderClosed.into()),
        other => other.context("cannot write to standard output"),
    }
}

/// Writes a line to standard error. A message that cannot be shown is no reason to lose the command's results.
pub fn message(line: impl Display) {
    prompt(&format!("{line}\n"));
}

/// The same without a line break.
pub fn prompt(text: &str) {
    let _ = Stderr.write_all(text.as_bytes());
}

/// The file, pipe or device behind a standard stream.
pub fn as_file(stream: impl AsFd) -> io::Result<File> {
    stream.as_fd().try_clone_to_owned().map(File::from)
}

/// If a regular file takes only the start of `bytes`, as on a full disk, that start is removed again.
pub fn write_whole(file: &mut File, bytes: &[u8]) -> io::Result<()> {
    let mut written = 0;
    while written < bytes.len() {
        let error = match file.write(&bytes[written..]) {
            Ok(0) => io::ErrorKind::WriteZero.into(),
            Ok(count) => {
                written += count;
                continue;
            }
            Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
            Err(error) => error,
        };
        // A pipe or a device cannot give bytes back, and the write's own error is the one to report.
        let _ = remove_tail(file, written as u64);
        return Err(error);
    }
    Ok(())
}

/// Removes the `count` bytes that were written last, unless other data follows them.
fn remove_tail(file: &mut File, count: u64) -> io::Result<()> {
    let end = file.stream_position()?;
    if file.metadata()?.len() == end
        && let Some(start) = end.checked_sub(count)
    {
        file.set_len(start)?;
        file.seek(SeekFrom::Start(start))?;
    }
    Ok(())
}

/// Makes a write beyond `ulimit -f` fail as one on a full disk does. By default SIGXFSZ ends the process in the middle
/// of that write. Tokio's handler outlives the runtime that installed it.
pub fn survive_file_size_limit() -> io::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
    runtime.block_on(async { signal(SignalKind::from_raw(libc::SIGXFSZ)).map(drop) })
}
