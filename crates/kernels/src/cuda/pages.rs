//! The page pools, and the way in and out of them.

use std::collections::HashMap;

use super::card::Card;
use super::memory::{Memory, Pinned, Place};
use super::page_layout::PageLayout;
use super::stream::Stream;
use crate::{AttentionShape, Error, HostMemory, PageCopy, PageId, PageIo, Result, Slabs};

/// See kv.cu.
#[repr(C)]
struct Divisor {
    reciprocal: u64,
    value: u32,
}

impl Divisor {
    fn new(value: usize) -> Self {
        Self { reciprocal: (1u64 << 63).div_ceil(value as u64), value: value as u32 }
    }
}

/// One layer of a pool. See kv.cu.
#[repr(C)]
pub struct PagePoolLayer {
    slabs: u64,
    slab_bytes: u64,
    pages_per_slab: Divisor,
    group: Divisor,
    page_count: u32,
    layers: u32,
    layer: u32,
    query_heads: u32,
    kv_heads: u32,
    head_dim: u32,
}

/// The pages of one group, in slabs that other pools may share. Page I/O runs on a stream of the calling thread's own.
#[derive(Clone)]
pub struct PagePool {
    card: &'static Card,
    memory: Memory,
    slabs: Slabs,
    pub layout: PageLayout,
}

impl PagePool {
    fn page(&self, page: PageId) -> Place<'_> {
        self.memory.at(self.slabs.offset(page, self.page_bytes()))
    }

    /// For a kernel on `stream`.
    pub fn layer(&self, stream: &Stream, layer: usize) -> PagePoolLayer {
        let AttentionShape { layers, query_heads, kv_heads, head_dim } = self.layout.shape;
        let pages_per_slab = self.slabs.pages_per_slab(self.page_bytes());
        PagePoolLayer {
            slabs: stream.address(self.memory.start(), self.slabs.count * self.slabs.bytes),
            slab_bytes: self.slabs.bytes as u64,
            pages_per_slab: Divisor::new(pages_per_slab),
            group: Divisor::new(query_heads / kv_heads),
            page_count: (self.slabs.count * pages_per_slab) as u32,
            layers: layers as u32,
            layer: layer as u32,
            query_heads: query_heads as u32,
            kv_heads: kv_heads as u32,
            head_dim: head_dim as u32,
        }
    }
}

impl PageIo for PagePool {
    fn page_bytes(&self) -> usize {
        self.layout.page_bytes()
    }

    fn allocate(&self, bytes: usize) -> Result<HostMemory> {
        Ok(Box::new(Pinned::zeroed(self.card, bytes)?))
    }

    fn read(&self, page: PageId, tokens: usize, into: &mut [u8]) -> Result<()> {
        assert_eq!(into.len(), self.page_bytes());
        Stream::of_this_thread(self.card).download(self.page(page), into)?;
        self.layout.clear_slots(into, tokens);
        Ok(())
    }

    fn write(&self, page: PageId, from: &[u8]) -> Result<()> {
        assert_eq!(from.len(), self.page_bytes());
        let stream = Stream::of_this_thread(self.card);
        stream.upload(from, self.page(page))?;
        stream.wait()
    }

    fn zero(&self, page: PageId) -> Result<()> {
        let stream = Stream::of_this_thread(self.card);
        stream.zero(self.page(page), self.page_bytes())?;
        stream.wait()
    }
}

pub struct Pages {
    pub(super) pool: PagePool,
    pub(super) packed: HashMap<u32, Memory>,
}

impl Pages {
    /// A pool for each of `layouts`, all in the same `slabs`.
    pub(super) fn shared(stream: &Stream, layouts: &[PageLayout], slabs: Slabs) -> Result<Vec<Self>> {
        let what = "the KV cache";
        assert!(layouts.iter().all(|layout| layout.page_bytes() <= slabs.bytes), "a slab holds a page of every pool");
        assert!(layouts.iter().any(|layout| slabs.bytes.is_multiple_of(layout.page_bytes())), "tiles are aligned");
        let bytes = slabs.count.checked_mul(slabs.bytes).ok_or(Error::OutOfMemory { what, bytes: usize::MAX })?;
        // Attention multiplies the values of unseen slots by zero, so they must be finite from the start.
        let memory = stream.zeroed(bytes, what)?;
        stream.wait()?;
        let pool = |layout| PagePool { card: stream.card, memory: memory.clone(), slabs, layout };
        Ok(layouts.iter().map(|&layout| Self { pool: pool(layout), packed: HashMap::new() }).collect())
    }

    pub(super) fn copy(&mut self, stream: &Stream, copies: &[PageCopy]) -> Result<()> {
        let pool = &self.pool;
        let mut needed = copies.iter().filter(|copy| copy.from != copy.to);
        needed.try_for_each(|copy| stream.copy(pool.page(copy.from), pool.page(copy.to), pool.page_bytes()))
    }
}
