//! The bytes of the page pools, which steps share with the threads of the lower cache tiers.
//!
//! Each slab has a lock, since pages of different pools overlap in it. An operation holds those of the pages that it
//! uses, and page I/O holds one while it copies a part of a page. A step waits only if both meet in a slab, and then
//! briefly.

use std::ops::Range;
use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

use super::memory::Region;
use super::panel_layout::LINE;
use super::thread_pool::ThreadPool;
use crate::{HostMemory, PageCopy, PageId, PageIo, Result, Slabs};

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

/// One pool's view of the slabs, in which a page is plain bytes.
pub struct SlabPages {
    pub memory: Arc<SlabMemory>,
    page_bytes: usize,
    /// What is copied in one task, or in one hold of a lock.
    part_bytes: usize,
    pages_per_slab: usize,
}

impl SlabPages {
    pub fn new(memory: Arc<SlabMemory>, page_bytes: usize, part_bytes: usize) -> Self {
        let pages_per_slab = memory.slabs.pages_per_slab(page_bytes);
        assert!(pages_per_slab > 0, "a page does not fit a slab");
        Self { memory, page_bytes, part_bytes, pages_per_slab }
    }

    /// The lock of each slab that has some of these rising `pages`.
    fn locks(&self, pages: impl IntoIterator<Item = PageId>) -> impl Iterator<Item = &RwLock<()>> {
        let (slabs, mut last) = (pages.into_iter().map(|page| page as usize / self.pages_per_slab), None);
        let slabs = slabs.filter(move |&slab| last.replace(slab) != Some(slab));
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

    fn range(&self, page: PageId, bytes: Range<usize>) -> Range<usize> {
        assert!(bytes.end <= self.page_bytes, "out of a page's bounds");
        let first = self.memory.slabs.offset(page, self.page_bytes);
        first + bytes.start..first + bytes.end
    }

    /// # Safety
    /// The page is held while the result lives, and its holder does not write these bytes.
    pub unsafe fn get(&self, page: PageId, bytes: Range<usize>) -> &[u8] {
        self.memory.bytes.get(self.range(page, bytes))
    }

    /// # Safety
    /// The page is owned while the result lives, and its owner makes no other use of these bytes.
    #[expect(clippy::mut_from_ref, reason = "the caller promises exclusive access")]
    pub unsafe fn claim(&self, page: PageId, bytes: Range<usize>) -> &mut [u8] {
        // SAFETY: the caller's promise.
        unsafe { self.memory.bytes.claim(self.range(page, bytes)) }
    }

    fn parts(&self) -> impl ExactSizeIterator<Item = Range<usize>> {
        (0..self.page_bytes).step_by(self.part_bytes).map(|start| start..self.page_bytes.min(start + self.part_bytes))
    }

    /// Copies whole pages, one after another.
    pub fn copy(&self, pool: &mut ThreadPool, copies: &[PageCopy]) {
        let parts = Vec::from_iter(self.parts());
        for &PageCopy { from, to, .. } in copies.iter().filter(|copy| copy.from != copy.to) {
            let _owned = self.own([from.min(to), from.max(to)]);
            // SAFETY: both pages are owned, they differ, and each task has one part.
            pool.run(parts.len(), |part, _| unsafe {
                self.claim(to, parts[part].clone()).copy_from_slice(self.get(from, parts[part].clone()));
            });
        }
    }

    /// Calls `fill` with each part's place in the page, and its bytes.
    fn overwrite(&self, page: PageId, fill: impl Fn(Range<usize>, &mut [u8])) {
        for part in self.parts() {
            let _owned = self.own([page]);
            // SAFETY: the page is owned.
            fill(part.clone(), unsafe { self.claim(page, part) });
        }
    }
}

/// It reads a page whole, whatever its number of tokens.
impl PageIo for SlabPages {
    fn page_bytes(&self) -> usize {
        self.page_bytes
    }

    fn allocate(&self, bytes: usize) -> Result<HostMemory> {
        Ok(Box::new(Region::new(bytes, "the host cache")?))
    }

    fn read(&self, page: PageId, _tokens: usize, into: &mut [u8]) -> Result<()> {
        assert_eq!(into.len(), self.page_bytes, "a page has another size");
        for part in self.parts() {
            let _held = self.share([page]);
            // SAFETY: the page is held.
            into[part.clone()].copy_from_slice(unsafe { self.get(page, part) });
        }
        Ok(())
    }

    fn write(&self, page: PageId, from: &[u8]) -> Result<()> {
        assert_eq!(from.len(), self.page_bytes, "a page has another size");
        self.overwrite(page, |part, bytes| bytes.copy_from_slice(&from[part]));
        Ok(())
    }

    fn zero(&self, page: PageId) -> Result<()> {
        self.overwrite(page, |_, bytes| bytes.fill(0));
        Ok(())
    }
}
