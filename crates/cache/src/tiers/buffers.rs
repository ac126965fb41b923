//! Page-sized host buffers. Pinning memory is slow, so they are made as needed and then reused.

use std::sync::{Arc, Mutex};

use rekindle_kernels::{HostMemory, PageIo};

use super::checked_store::SEAL_BYTES;
use crate::lock;

/// The most loads that hold a buffer at once, over all requests.
pub(super) const LOAD_BUFFERS: usize = 8;

pub(super) struct Buffers {
    io: Arc<dyn PageIo>,
    free: Mutex<Vec<HostMemory>>,
    /// A semaphore: a message in it is a load that holds a buffer.
    loads: (flume::Sender<()>, flume::Receiver<()>),
}

/// A page, followed by space for its seal. It goes back to its [`Buffers`] when dropped.
pub(super) struct Buffer {
    memory: Option<HostMemory>,
    source: Arc<Buffers>,
    for_load: bool,
}

impl Buffers {
    pub fn new(io: Arc<dyn PageIo>) -> Arc<Self> {
        Arc::new(Self { io, free: Mutex::default(), loads: flume::bounded(LOAD_BUFFERS) })
    }

    /// `None` if the host has no memory to spare.
    pub fn take(self: &Arc<Self>) -> Option<Buffer> {
        let reused = lock(&self.free).pop();
        let memory = reused.or_else(|| self.io.allocate(self.io.page_bytes() + SEAL_BYTES).ok())?;
        Some(Buffer { memory: Some(memory), source: self.clone(), for_load: false })
    }

    /// The same, after waiting for one of the [`LOAD_BUFFERS`] turns.
    pub fn take_for_load(self: &Arc<Self>) -> Option<Buffer> {
        self.loads.0.send(()).ok()?;
        let Some(mut buffer) = self.take() else {
            self.end_turn();
            return None;
        };
        buffer.for_load = true;
        Some(buffer)
    }

    fn end_turn(&self) {
        let _ = self.loads.1.try_recv();
    }
}

impl Buffer {
    pub fn sealed(&self) -> &[u8] {
        self.memory.as_ref().map_or(&[], |memory| memory)
    }

    pub fn sealed_mut(&mut self) -> &mut [u8] {
        self.memory.as_mut().map_or(&mut [], |memory| memory)
    }

    pub fn page(&self) -> &[u8] {
        &self.sealed()[..self.source.io.page_bytes()]
    }

    pub fn page_mut(&mut self) -> &mut [u8] {
        let bytes = self.source.io.page_bytes();
        &mut self.sealed_mut()[..bytes]
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        lock(&self.source.free).extend(self.memory.take());
        if self.for_load {
            self.source.end_turn();
        }
    }
}
