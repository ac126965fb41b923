//! Memory on the card, and pinned memory on the host.

use std::ops::{Deref, DerefMut};
use std::slice;
use std::sync::{Arc, Weak};

use cudarc::driver::{DriverError, result, sys};

use super::card::Card;
use crate::cpu::Region;
use crate::{Error, Result};

fn allocation_error(error: DriverError, what: &'static str, bytes: usize) -> Error {
    match error.0 {
        sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY => Error::OutOfMemory { what, bytes },
        _ => error.into(),
    }
}

/// Device memory. Clones share it, which lets graphs and page I/O keep alive what they use.
#[derive(Clone)]
pub struct Memory(Arc<Allocation>);

pub struct Allocation {
    card: &'static Card,
    address: u64,
    bytes: usize,
}

impl Memory {
    pub fn uninitialized(card: &'static Card, bytes: usize, what: &'static str) -> Result<Self> {
        card.bind()?;
        // SAFETY: the host never dereferences the address.
        let address = unsafe { result::malloc_sync(bytes.max(1)) }.map_err(|e| allocation_error(e, what, bytes))?;
        Ok(Self(Arc::new(Allocation { card, address, bytes })))
    }

    pub fn bytes(&self) -> usize {
        self.0.bytes
    }

    pub fn start(&self) -> Place<'_> {
        self.at(0)
    }

    pub fn at(&self, offset: usize) -> Place<'_> {
        Place { memory: self, offset }
    }

    pub fn downgrade(&self) -> Weak<Allocation> {
        Arc::downgrade(&self.0)
    }

    pub fn upgrade(weak: &Weak<Allocation>) -> Option<Self> {
        weak.upgrade().map(Self)
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // Both calls fail only on a device that has failed already, which the next operation reports.
        let _ = self.card.bind();
        // SAFETY: this is the last owner, and the driver waits for work that still uses the memory.
        let _ = unsafe { result::free_sync(self.address) };
    }
}

/// A position in device memory.
#[derive(Clone, Copy)]
pub struct Place<'a> {
    pub memory: &'a Memory,
    offset: usize,
}

impl Place<'_> {
    /// Panics unless `bytes` bytes follow.
    pub fn address(self, bytes: usize) -> u64 {
        assert!(self.offset + bytes <= self.memory.bytes(), "out of the bounds of a device buffer");
        self.memory.0.address + self.offset as u64
    }
}

/// Host memory that kernels can address.
pub struct Pinned {
    card: &'static Card,
    start: *mut u8,
    bytes: usize,
}

// SAFETY: it owns its bytes as a `Box<[u8]>` does.
unsafe impl Send for Pinned {}
// SAFETY: as above.
unsafe impl Sync for Pinned {}

impl Pinned {
    pub fn zeroed(card: &'static Card, bytes: usize) -> Result<Self> {
        card.bind()?;
        // SAFETY: the allocation is initialized before a slice of it exists.
        unsafe {
            let start = result::malloc_host(bytes.max(1), sys::CU_MEMHOSTALLOC_PORTABLE)
                .map_err(|error| allocation_error(error, "pinned host memory", bytes))?;
            start.cast::<u8>().write_bytes(0, bytes);
            Ok(Self { card, start: start.cast(), bytes })
        }
    }

    /// The same on the host and on the card.
    pub fn address(&self) -> u64 {
        self.start as u64
    }
}

impl Deref for Pinned {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the bytes are initialized and owned.
        unsafe { slice::from_raw_parts(self.start, self.bytes) }
    }
}

impl DerefMut for Pinned {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: the bytes are initialized and owned.
        unsafe { slice::from_raw_parts_mut(self.start, self.bytes) }
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        let _ = self.card.bind();
        // SAFETY: every copy and kernel that uses pinned memory is awaited while that memory is still borrowed.
        let _ = unsafe { result::free_host(self.start.cast()) };
    }
}

/// Host memory that the card copies at its full rate, and whose allocation does not hold up the card's work.
///
/// The driver blocks all launches while it pins memory. That takes milliseconds if it also has to fault the pages in.
pub struct Registered {
    card: &'static Card,
    region: Region,
}

impl Registered {
    pub fn zeroed(card: &'static Card, bytes: usize) -> Result<Self> {
        let what = "pinned host memory";
        let mut region = Region::new(bytes, what)?;
        region.fill(0);
        card.bind()?;
        // SAFETY: the bytes are mapped, and stay so until `drop` has unregistered them.
        unsafe { sys::cuMemHostRegister_v2(region.as_mut_ptr().cast(), bytes, sys::CU_MEMHOSTREGISTER_PORTABLE) }
            .result()
            .map_err(|error| allocation_error(error, what, bytes))?;
        Ok(Self { card, region })
    }
}

impl Deref for Registered {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.region
    }
}

impl DerefMut for Registered {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.region
    }
}

impl Drop for Registered {
    fn drop(&mut self) {
        let _ = self.card.bind();
        // SAFETY: every copy that uses the memory is awaited while that memory is still borrowed.
        let _ = unsafe { sys::cuMemHostUnregister(self.region.as_mut_ptr().cast()) };
    }
}
