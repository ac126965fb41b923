//! Lets the segments of one matrix run side by side. See `Turn` in quantized_product.cu.

use std::cell::Cell;

use crate::Result;
use crate::cuda::memory::Memory;
use crate::cuda::stream::Stream;

/// More than the kernels that a card can hold at once, so no two of those have the same counter.
const COUNTERS: usize = 256;

/// See quantized_product.cu.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Turn {
    pub awaited: u64,
    pub passed: u64,
    pub next_blocks: u32,
}

/// Counters that are zero whenever no product uses them.
pub struct TurnCounters {
    memory: Memory,
    next: Cell<usize>,
}

impl TurnCounters {
    pub fn new(stream: &Stream) -> Result<Self> {
        Ok(Self { memory: stream.zeroed(4 * COUNTERS, "counters")?, next: Cell::new(0) })
    }

    /// The address of one, for work on `stream`.
    pub fn take(&self, stream: &Stream) -> u64 {
        let index = self.next.replace((self.next.get() + 1) % COUNTERS);
        stream.address(self.memory.at(4 * index), 4)
    }
}
