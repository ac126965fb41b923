//! The pages of a KV pool, as KV tiles.

use std::ops::Range;
use std::sync::Arc;

use super::kv_tile::KvTileLayout;
use super::slabs::{SlabMemory, SlabPages};
use crate::{AttentionShape, HostMemory, PAGE_TOKENS, PageId, PageIo, Result};

pub struct PageStore {
    /// They are copied a layer at a time.
    pub slabs: SlabPages,
    layers: usize,
    kv_heads: usize,
    kv_tile: KvTileLayout,
}

impl PageStore {
    pub fn page_bytes(kv_tile: KvTileLayout, shape: AttentionShape) -> usize {
        shape.layers * shape.kv_heads * kv_tile.bytes()
    }

    pub fn new(kv_tile: KvTileLayout, shape: AttentionShape, memory: Arc<SlabMemory>) -> Self {
        let slabs = SlabPages::new(memory, Self::page_bytes(kv_tile, shape), shape.kv_heads * kv_tile.bytes());
        Self { slabs, layers: shape.layers, kv_heads: shape.kv_heads, kv_tile }
    }

    fn range(&self, layer: usize, heads: Range<usize>) -> Range<usize> {
        assert!(layer < self.layers && heads.end <= self.kv_heads, "a page has no heads {heads:?} in layer {layer}");
        let offset = |head: usize| (layer * self.kv_heads + head) * self.kv_tile.bytes();
        offset(heads.start)..offset(heads.end)
    }

    /// # Safety
    /// The page is held while the result lives, and its holder does not write these KV tiles.
    pub unsafe fn kv_tiles(&self, page: PageId, layer: usize, heads: Range<usize>) -> &[u8] {
        // SAFETY: the caller's promise.
        unsafe { self.slabs.get(page, self.range(layer, heads)) }
    }

    /// # Safety
    /// The page is owned while the result lives, and its owner makes no other use of these KV tiles.
    #[expect(clippy::mut_from_ref, reason = "the caller promises exclusive access")]
    pub unsafe fn claim_kv_tiles(&self, page: PageId, layer: usize, heads: Range<usize>) -> &mut [u8] {
        // SAFETY: the caller's promise.
        unsafe { self.slabs.claim(page, self.range(layer, heads)) }
    }
}

impl PageIo for PageStore {
    fn page_bytes(&self) -> usize {
        self.slabs.page_bytes()
    }

    fn allocate(&self, bytes: usize) -> Result<HostMemory> {
        self.slabs.allocate(bytes)
    }

    fn read(&self, page: PageId, tokens: usize, into: &mut [u8]) -> Result<()> {
        assert!(tokens <= PAGE_TOKENS, "a page has another size");
        self.slabs.read(page, tokens, into)?;
        if tokens < PAGE_TOKENS {
            let mask = self.kv_tile.mask(tokens);
            for kv_tile in into.chunks_exact_mut(mask.len()) {
                kv_tile.iter_mut().zip(&mask).for_each(|(byte, mask)| *byte &= mask);
            }
        }
        Ok(())
    }

    fn write(&self, page: PageId, from: &[u8]) -> Result<()> {
        self.slabs.write(page, from)
    }

    fn zero(&self, page: PageId) -> Result<()> {
        self.slabs.zero(page)
    }
}
