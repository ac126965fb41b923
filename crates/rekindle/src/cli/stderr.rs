//! Standard error, on which a server must never wait: a pipe that nobody reads fills up after a few hundred lines.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::sync::OnceLock;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::thread;
use std::time::{Duration, Instant};

/// About a megabyte of request lines.
const MAX_QUEUED_LINES: usize = 4096;
/// How long an exiting process waits for a reader to take the queued lines.
const EXIT_PATIENCE: Duration = Duration::from_secs(1);

static QUEUE: OnceLock<SyncSender<Vec<u8>>> = OnceLock::new();
static UNWRITTEN_LINES: AtomicUsize = AtomicUsize::new(0);
static DROPPED_LINES: AtomicUsize = AtomicUsize::new(0);

/// Takes a whole line in each write.
pub struct Stderr;

impl Write for Stderr {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let Some(queue) = QUEUE.get() else { return io::stderr().write_all(line).map(|()| line.len()) };
        UNWRITTEN_LINES.fetch_add(1, SeqCst);
        if queue.try_send(line.to_vec()).is_err() {
            DROPPED_LINES.fetch_add(1, SeqCst);
            UNWRITTEN_LINES.fetch_sub(1, SeqCst);
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// From now on a thread writes the lines, and those that do not fit its queue are dropped. A regular file needs no
/// reader, so it is still written directly, and loses no line if the process is killed.
pub fn stop_blocking() -> io::Result<()> {
    let file = File::from(io::stderr().as_fd().try_clone_to_owned()?);
    if !file.metadata()?.is_file() {
        let (queue, lines) = mpsc::sync_channel(MAX_QUEUED_LINES);
        thread::Builder::new().name("stderr".into()).spawn(move || write_queued(lines, file))?;
        QUEUE.get_or_init(|| queue);
    }
    Ok(())
}

fn write_queued(lines: Receiver<Vec<u8>>, mut file: File) {
    for line in lines {
        let _ = file.write_all(&line);
        if let dropped @ 1.. = DROPPED_LINES.swap(0, SeqCst) {
            let warning =
                format!(" WARN {dropped} log lines were dropped, because standard error was not being read\n");
            let _ = file.write_all(warning.as_bytes());
        }
        UNWRITTEN_LINES.fetch_sub(1, SeqCst);
    }
}

/// Call this before the process exits.
pub fn flush_queue() {
    let start = Instant::now();
    while UNWRITTEN_LINES.load(SeqCst) > 0 && start.elapsed() < EXIT_PATIENCE {
        thread::sleep(Duration::from_millis(1));
    }
}
