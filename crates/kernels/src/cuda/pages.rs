//! The KV page pools, and the way in and out of them.

use std::collections::HashMap;

use super::memory::Memory;
use super::page_layout::PageLayout;
use super::slab_pool::SlabPool;
use super::stream::Stream;
use crate::{AttentionShape, HostMemory, PageId, PageIo, Result, Slabs};

/// See kv.cu.
#[derive(Clone, Copy)]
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
#[derive(Clone, Copy)]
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

/// The pages of one group.
#[derive(Clone)]
pub struct PagePool {
    pub pages: SlabPool,
    pub layout: PageLayout,
}

impl PagePool {
    /// For a kernel on `stream`.
    pub fn layer(&self, stream: &Stream, layer: usize) -> PagePoolLayer {
        let AttentionShape { layers, query_heads, kv_heads, head_dim } = self.layout.shape;
        PagePoolLayer {
            slabs: self.pages.address(stream),
            slab_bytes: self.pages.slabs.bytes as u64,
            pages_per_slab: Divisor::new(self.pages.pages_per_slab()),
            group: Divisor::new(query_heads / kv_heads),
            page_count: self.pages.page_count() as u32,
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
        self.pages.allocate(bytes)
    }

    fn read(&self, page: PageId, tokens: usize, into: &mut [u8]) -> Result<()> {
        self.pages.read(page, tokens, into)?;
        self.layout.clear_slots(into, tokens);
        Ok(())
    }

    fn write(&self, page: PageId, from: &[u8]) -> Result<()> {
        self.pages.write(page, from)
    }

    fn zero(&self, page: PageId) -> Result<()> {
        self.pages.zero(page)
    }
}

pub struct Pages {
    pub(super) pool: PagePool,
    pub(super) packed: HashMap<u32, Memory>,
}

impl Pages {
    /// A pool for each of `layouts`, all in the same `slabs`.
    pub(super) fn shared(stream: &Stream, layouts: &[PageLayout], slabs: Slabs) -> Result<Vec<Self>> {
        // Attention multiplies the values of unseen slots by zero, so they must be finite from the start.
        let zeroed = SlabPool::of_whole_slabs(stream, slabs)?;
        let pool = |layout: PageLayout| PagePool { pages: zeroed.with_pages_of(layout.page_bytes()), layout };
        Ok(layouts.iter().map(|&layout| Self { pool: pool(layout), packed: HashMap::new() }).collect())
    }
}
