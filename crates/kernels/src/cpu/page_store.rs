//! The bytes of the page pools, which steps share with the threads of the lower cache tiers.
//!
//! Each slab has a lock, since pages of different pools overlap in it. An operation holds those of the pages that it
//! uses, and page I/O holds one while it copies one layer. A step waits only if both meet in a slab, and then briefly.

use std::ops::Range;
use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

use super::kv_tile::KvTileLayout;
use super::memory::Region;
use super::panel_layout::LINE;
use crate::{AttentionShape, HostMemory, PAGE_TOKENS, PageId, PageIo, Result, Slabs};

/// The memory that some pools share.
pub struct SlabMemory {
    bytes: Region,
    locks: Box<[RwLock<()>]>,
    slabs: Slabs,
}

impl SlabMemory {
    pub fn new(slabs: Slabs) -> Result<Self> {
        assert!(slabs.bytes.is_multiple_of(LINE), "a slab is not whole pages of any pool");
        let bytes = Region::new(slabs.count.saturating_mul(slabs.bytes), "the KV cache")?;
        Ok(Self { bytes, locks: (0..slabs.count).map(|_| RwLock::new(())).collect(), slabs })
    }
}

/// One pool's view of the slabs.
pub struct PageStore {
    memory: Arc<SlabMemory>,
    pages_per_slab: usize,
    layers: usize,
    kv_heads: usize,
    kv_tile: KvTileLayout,
}

impl PageStore {
    pub fn page_bytes(kv_tile: KvTileLayout, shape: AttentionShape) -> usize {
        shape.layers * shape.kv_heads * kv_tile.bytes()
    }

    pub fn new(kv_tile: KvTileLayout, shape: AttentionShape, memory: Arc<SlabMemory>) -> Self {
        let pages_per_slab = memory.slabs.pages_per_slab(Self::page_bytes(kv_tile, shape));
        assert!(pages_per_slab > 0, "a page does not fit a slab");
        Self { memory, pages_per_slab, layers: shape.layers, kv_heads: shape.kv_heads, kv_tile }
    }

    pub fn slab(&self, page: PageId) -> usize {
        page as usize / self.pages_per_slab
    }

    /// The lock of each slab that has some of these rising `pages`.
    fn locks(&self, pages: impl IntoIterator<Item = PageId>) -> impl Iterator<Item = &RwLock<()>> {
        let mut last = None;
        let slabs = pages.into_iter().map(|page| self.slab(page)).filter(move |&slab| last.replace(slab) != Some(slab));
        slabs.map(|slab| self.memory.locks.get(slab).expect("a page is not in the pool"))
    }

    /// Keeps others from writing these rising `pages`. The thread must not hold their slabs already.
    pub fn share(&self, pages: impl IntoIterator<Item = PageId>) -> Vec<RwLockReadGuard<'_, ()>> {
        self.locks(pages).map(|lock| lock.read().unwrap_or_else(PoisonError::into_inner)).collect()
    }

    /// Keeps others from reading or writing these rising `pages`. The thread must not hold their slabs already.
    pub fn own(&self, pages: impl IntoIterator<Item = PageId>) -> Vec<RwLockWriteGuard<'_, ()>> {
        self.locks(pages).map(|lock| lock.write().unwrap_or_else(PoisonError::into_inner)).collect()
    }

    fn range(&self, page: PageId, layer: usize, heads: Range<usize>) -> Range<usize> {
        assert!(layer < self.layers && heads.end <= self.kv_heads, "a page has no heads {heads:?} in layer {layer}");
        let first = self.memory.slabs.offset(page, self.layers * self.layer_bytes()) + layer * self.layer_bytes();
        first + heads.start * self.kv_tile.bytes()..first + heads.end * self.kv_tile.bytes()
    }

    /// # Safety
    /// The page is held while the result lives, and its holder does not write these KV tiles.
    pub unsafe fn kv_tiles(&self, page: PageId, layer: usize, heads: Range<usize>) -> &[u8] {
        self.memory.bytes.get(self.range(page, layer, heads))
    }

    /// # Safety
    /// The page is owned while the result lives, and its owner makes no other use of these KV tiles.
    #[expect(clippy::mut_from_ref, reason = "the caller promises exclusive access")]
    pub unsafe fn claim_kv_tiles(&self, page: PageId, layer: usize, heads: Range<usize>) -> &mut [u8] {
        // SAFETY: the caller's promise.
        unsafe { self.memory.bytes.claim(self.range(page, layer, heads)) }
    }

    fn layer_bytes(&self) -> usize {
        self.kv_heads * self.kv_tile.bytes()
    }
}

impl PageIo for PageStore {
    fn page_bytes(&self) -> usize {
        self.layers * self.layer_bytes()
    }

    fn allocate(&self, bytes: usize) -> Result<HostMemory> {
        Ok(Box::new(Region::new(bytes, "the host cache")?))
    }

    fn read(&self, page: PageId, tokens: usize, into: &mut [u8]) -> Result<()> {
        assert!(into.len() == self.page_bytes() && tokens <= PAGE_TOKENS, "a page has another size");
        let mask = (tokens < PAGE_TOKENS).then(|| self.kv_tile.mask(tokens));
        for (layer, into) in into.chunks_exact_mut(self.layer_bytes()).enumerate() {
            let held = self.share([page]);
            // SAFETY: the page is held.
            into.copy_from_slice(unsafe { self.kv_tiles(page, layer, 0..self.kv_heads) });
            drop(held);
            if let Some(mask) = &mask {
                for kv_tile in into.chunks_exact_mut(mask.len()) {
                    kv_tile.iter_mut().zip(mask).for_each(|(byte, mask)| *byte &= mask);
                }
            }
        }
        Ok(())
    }

    fn write(&self, page: PageId, from: &[u8]) -> Result<()> {
        assert_eq!(from.len(), self.page_bytes(), "a page has another size");
        for (layer, from) in from.chunks_exact(self.layer_bytes()).enumerate() {
            let _owned = self.own([page]);
            // SAFETY: the page is owned.
            unsafe { self.claim_kv_tiles(page, layer, 0..self.kv_heads) }.copy_from_slice(from);
        }
        Ok(())
    }

    fn zero(&self, page: PageId) -> Result<()> {
        for layer in 0..self.layers {
            let _owned = self.own([page]);
            // SAFETY: the page is owned.
            unsafe { self.claim_kv_tiles(page, layer, 0..self.kv_heads) }.fill(0);
        }
        Ok(())
    }
}
