//! Writes pages behind the requests. One thread copies them off the device, and each store has a thread of its own, so
//! a slow store delays neither the device nor, up to the length of its queue, the other tiers.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use flume::{RecvTimeoutError, SendTimeoutError};
use rekindle_kernels::{PageId, PageIo};

use super::buffers::Buffer;
use super::checked_store::{CheckedStore, seal};
use super::save_request::Save;
use super::shared::Shared;
use crate::{Owner, Tier};

/// The host memory that pages waiting for one store may take.
const QUEUE_BYTES: usize = 64 << 20;
/// The same in pages. Buffers are kept for reuse, so with small pages each longer backlog would take more memory for good.
const QUEUE_PAGES: usize = 256;
/// How often a store writes down the uses of its entries, for the other processes that evict from it.
const USES_PERIOD: Duration = Duration::from_secs(30);

enum Job<T> {
    Page(T),
    /// Is dropped once everything before it is done.
    Flush(flume::Sender<()>),
}

type Write = (Save, Arc<Buffer>);

pub(super) struct Saver {
    jobs: Option<flume::Sender<Job<Save>>>,
    copied: flume::Receiver<PageId>,
    pages_needed: Arc<AtomicBool>,
    threads: Vec<JoinHandle<()>>,
}

impl Saver {
    pub fn start(shared: &Arc<Shared>) -> Self {
        let (mut writers, mut threads) = (Vec::new(), Vec::new());
        for index in 0..shared.stores.len() {
            let (writer, writes) =
                flume::bounded::<Job<Write>>((QUEUE_BYTES / shared.io.page_bytes()).clamp(2, QUEUE_PAGES));
            let shared = shared.clone();
            writers.push(writer);
            threads.push(thread::spawn(move || write_to(&shared.stores[index], &writes)));
        }
        let ((jobs, inbox), (done, copied)) = (flume::unbounded(), flume::unbounded());
        let pages_needed = Arc::new(AtomicBool::new(false));
        let copier = Copier { shared: shared.clone(), inbox, done, writers, pages_needed: pages_needed.clone() };
        threads.push(thread::spawn(move || copier.run()));
        Self { jobs: Some(jobs), copied, pages_needed, threads }
    }

    pub fn save(&self, save: Save) -> bool {
        self.send(Job::Page(save))
    }

    pub fn copied(&self) -> impl Iterator<Item = PageId> {
        self.copied.try_iter()
    }

    pub fn next_copied(&self) -> Option<PageId> {
        self.pages_needed.store(true, Relaxed);
        let page = self.copied.recv().ok();
        self.pages_needed.store(false, Relaxed);
        page
    }

    /// Returns a channel that disconnects when everything that is queued now has been written.
    pub fn barrier(&self) -> flume::Receiver<()> {
        let (token, all_dropped) = flume::bounded(0);
        self.send(Job::Flush(token));
        all_dropped
    }

    fn send(&self, job: Job<Save>) -> bool {
        self.jobs.as_ref().is_some_and(|jobs| jobs.send(job).is_ok())
    }
}

impl Drop for Saver {
    fn drop(&mut self) {
        self.jobs = None;
        self.threads.drain(..).for_each(|thread| drop(thread.join()));
    }
}

/// A store's thread. It runs until its queue is closed.
fn write_to(store: &CheckedStore, writes: &flume::Receiver<Job<Write>>) {
    let mut uses_due = Instant::now() + USES_PERIOD;
    loop {
        match writes.recv_deadline(uses_due) {
            // The page's owner may have been erased while it was queued.
            Ok(Job::Page((save, buffer))) if save.goes_to(store.tier) => store.put(&save, buffer.sealed()),
            Ok(_) | Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return store.write_uses(),
        }
        if Instant::now() >= uses_due {
            store.write_uses();
            uses_due = Instant::now() + USES_PERIOD;
        }
    }
}

struct Copier {
    shared: Arc<Shared>,
    inbox: flume::Receiver<Job<Save>>,
    done: flume::Sender<PageId>,
    /// One for each store.
    writers: Vec<flume::Sender<Job<Write>>>,
    /// The device is waiting for a free page, so a store that cannot keep up goes without its page.
    pages_needed: Arc<AtomicBool>,
}

impl Copier {
    fn run(self) {
        for job in self.inbox.iter() {
            match job {
                Job::Page(save) => self.save(save),
                Job::Flush(token) => {
                    self.writers.iter().for_each(|writer| drop(writer.send(Job::Flush(token.clone()))))
                }
            }
        }
    }

    fn save(&self, save: Save) {
        let Shared { io, buffers, host, stores, .. } = &*self.shared;
        let mut start = Instant::now();
        let copy = buffers.take().and_then(|mut buffer| {
            start = Instant::now();
            io.read(save.page, save.content.tokens.len(), buffer.page_mut()).ok().map(|()| buffer)
        });
        let copy_time = start.elapsed();
        let _ = self.done.send(save.page);
        let Some(mut buffer) = copy else { return };

        let mut writers = stores.iter().zip(&self.writers).filter(|(store, _)| save.goes_to(store.tier)).peekable();
        if writers.peek().is_some() {
            seal(save.content.key(), buffer.sealed_mut());
        }
        let buffer = Arc::new(buffer);
        if let Some(host) = host.as_ref().filter(|_| save.goes_to(Tier::Host)) {
            host.insert(save.content.clone(), save.owner.as_ref().map(Owner::id), buffer.clone(), save.stamp);
            host.traffic.record_store(io.page_bytes(), copy_time);
        }
        for (_, writer) in writers {
            self.enqueue(writer, Job::Page((save.clone(), buffer.clone())));
        }
    }

    fn enqueue(&self, writer: &flume::Sender<Job<Write>>, mut job: Job<Write>) {
        while !self.pages_needed.load(Relaxed) {
            match writer.send_timeout(job, Duration::from_millis(1)) {
                Err(SendTimeoutError::Timeout(returned)) => job = returned,
                Ok(()) | Err(SendTimeoutError::Disconnected(_)) => return,
            }
        }
        let _ = writer.try_send(job);
    }
}
