//! Logs and counts the failed copies between the device and the host. To a request each is only a miss, but it is
//! also the first sign of a failing device.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use rekindle_kernels::{Error, HostMemory, PageId, PageIo, Result};

pub(super) struct CountingPageIo {
    io: Arc<dyn PageIo>,
    faults: AtomicU64,
}

impl CountingPageIo {
    pub fn new(io: Arc<dyn PageIo>) -> Arc<Self> {
        Arc::new(Self { io, faults: AtomicU64::new(0) })
    }

    pub fn faults(&self) -> u64 {
        self.faults.load(Relaxed)
    }

    fn record(&self, action: &str, error: &Error) {
        let faults = self.faults.fetch_add(1, Relaxed) + 1;
        // A broken device fails for every page, so the log thins out.
        if faults.is_power_of_two() {
            tracing::error!("the KV cache cannot {action}: {error} (failed copies so far: {faults})");
        }
    }
}

impl PageIo for CountingPageIo {
    fn page_bytes(&self) -> usize {
        self.io.page_bytes()
    }

    fn allocate(&self, bytes: usize) -> Result<HostMemory> {
        self.io.allocate(bytes).inspect_err(|error| self.record("get host memory for a page", error))
    }

    fn read(&self, page: PageId, tokens: usize, into: &mut [u8]) -> Result<()> {
        self.io.read(page, tokens, into).inspect_err(|error| self.record("copy a page from the device", error))
    }

    fn write(&self, page: PageId, from: &[u8]) -> Result<()> {
        self.io.write(page, from).inspect_err(|error| self.record("copy a page to the device", error))
    }
}
