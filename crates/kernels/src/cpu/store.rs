//! The bytes of a page pool, which steps share with the threads of the lower cache tiers.
//!
//! Each page has a lock. An operation holds those of its batch, and the port holds one while it copies one layer, so
//! a step waits only if it meets the port on the same page, and then briefly.

use std::ops::Range;
use std::sync::{PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

use super::memory::Region;
use super::sheet::SheetLayout;
use crate::{AttentionShape, HostMemory, PAGE_TOKENS, PageId, PageIo, Result};

pub struct Store {
    memory: Region,
    locks: Box<[RwLock<()>]>,
    layers: usize,
    kv_heads: usize,
    sheet: SheetLayout,
}

impl Store {
    pub fn page_bytes(sheet: SheetLayout, shape: AttentionShape) -> usize {
        shape.layers * shape.kv_heads * sheet.bytes()
    }

    pub fn new(sheet: SheetLayout, shape: AttentionShape, count: usize) -> Result<Self> {
        let memory = Region::new(count.saturating_mul(Self::page_bytes(sheet, shape)), "the KV cache")?;
        let locks = (0..count).map(|_| RwLock::new(())).collect();
        Ok(Self { memory, locks, layers: shape.layers, kv_heads: shape.kv_heads, sheet })
    }

    /// Keeps others from writing the page. A thread must not hold a page twice.
    pub fn share(&self, page: PageId) -> RwLockReadGuard<'_, ()> {
        self.locks[page as usize].read().unwrap_or_else(PoisonError::into_inner)
    }

    /// Keeps others from reading or writing the page. A thread must not hold a page twice.
    pub fn own(&self, page: PageId) -> RwLockWriteGuard<'_, ()> {
        self.locks[page as usize].write().unwrap_or_else(PoisonError::into_inner)
    }

    fn range(&self, page: PageId, layer: usize, heads: Range<usize>) -> Range<usize> {
        assert!(layer < self.layers && heads.end <= self.kv_heads, "a page has no heads {heads:?} in layer {layer}");
        let first = (page as usize * self.layers + layer) * self.kv_heads;
        (first + heads.start) * self.sheet.bytes()..(first + heads.end) * self.sheet.bytes()
    }

    /// # Safety
    /// The page is held while the result lives, and its holder does not write these sheets.
    pub unsafe fn sheets(&self, page: PageId, layer: usize, heads: Range<usize>) -> &[u8] {
        self.memory.get(self.range(page, layer, heads))
    }

    /// # Safety
    /// The page is owned while the result lives, and its owner makes no other use of these sheets.
    #[expect(clippy::mut_from_ref, reason = "the caller promises exclusive access")]
    pub unsafe fn claim_sheets(&self, page: PageId, layer: usize, heads: Range<usize>) -> &mut [u8] {
        // SAFETY: the caller's promise.
        unsafe { self.memory.claim(self.range(page, layer, heads)) }
    }

    fn layer_bytes(&self) -> usize {
        self.kv_heads * self.sheet.bytes()
    }
}

impl PageIo for Store {
    fn page_bytes(&self) -> usize {
        self.layers * self.layer_bytes()
    }

    fn allocate(&self, bytes: usize) -> Result<HostMemory> {
        Ok(Box::new(Region::new(bytes, "the host cache")?))
    }

    fn read(&self, page: PageId, tokens: usize, into: &mut [u8]) -> Result<()> {
        assert!(into.len() == self.page_bytes() && tokens <= PAGE_TOKENS, "a page has another size");
        let mask = (tokens < PAGE_TOKENS).then(|| self.sheet.mask(tokens));
        for (layer, into) in into.chunks_exact_mut(self.layer_bytes()).enumerate() {
            let held = self.share(page);
            // SAFETY: the page is held.
            into.copy_from_slice(unsafe { self.sheets(page, layer, 0..self.kv_heads) });
            drop(held);
            if let Some(mask) = &mask {
                for sheet in into.chunks_exact_mut(mask.len()) {
                    sheet.iter_mut().zip(mask).for_each(|(byte, mask)| *byte &= mask);
                }
            }
        }
        Ok(())
    }

    fn write(&self, page: PageId, from: &[u8]) -> Result<()> {
        assert_eq!(from.len(), self.page_bytes(), "a page has another size");
        for (layer, from) in from.chunks_exact(self.layer_bytes()).enumerate() {
            let _owned = self.own(page);
            // SAFETY: the page is owned.
            unsafe { self.claim_sheets(page, layer, 0..self.kv_heads) }.copy_from_slice(from);
        }
        Ok(())
    }
}
