//! Pages of one size in slabs that other pools may share, whatever they hold.

use super::card::Card;
use super::memory::{Memory, Place, Registered};
use super::stream::Stream;
use crate::{Error, HostMemory, PageCopy, PageId, PageIo, Result, Slabs};

/// Every page starts at a multiple of this. Kernels need 16 bytes, and copy whole cache lines.
const PAGE_ALIGNMENT: usize = 128;

/// Page I/O runs on a stream of the calling thread's own.
#[derive(Clone)]
pub struct SlabPool {
    card: &'static Card,
    memory: Memory,
    pub(super) slabs: Slabs,
    page_bytes: usize,
}

impl SlabPool {
    /// Allocates zeroed slabs, as a pool in which each is one page.
    pub(super) fn of_whole_slabs(stream: &Stream, slabs: Slabs) -> Result<Self> {
        let what = "the KV cache";
        assert!(slabs.bytes.is_multiple_of(PAGE_ALIGNMENT), "slabs are aligned");
        let bytes = slabs.count.checked_mul(slabs.bytes).ok_or(Error::OutOfMemory { what, bytes: usize::MAX })?;
        let memory = stream.zeroed(bytes, what)?;
        stream.wait()?;
        Ok(Self { card: stream.card, memory, slabs, page_bytes: slabs.bytes })
    }

    /// Another pool in the same slabs.
    pub(super) fn with_pages_of(&self, page_bytes: usize) -> Self {
        assert!(page_bytes <= self.slabs.bytes, "a slab holds a page of every pool");
        assert!(page_bytes.is_multiple_of(PAGE_ALIGNMENT), "pages are aligned");
        Self { page_bytes, ..self.clone() }
    }

    pub(super) fn pages_per_slab(&self) -> usize {
        self.slabs.pages_per_slab(self.page_bytes)
    }

    pub(super) fn page_count(&self) -> usize {
        self.slabs.count * self.pages_per_slab()
    }

    /// Of the first slab, for a kernel on `stream`.
    pub(super) fn address(&self, stream: &Stream) -> u64 {
        stream.address(self.memory.start(), self.slabs.count * self.slabs.bytes)
    }

    /// Copies whole pages, one after another.
    pub(super) fn copy(&self, stream: &Stream, copies: &[PageCopy]) -> Result<()> {
        let mut needed = copies.iter().filter(|copy| copy.from != copy.to);
        needed.try_for_each(|copy| stream.copy(self.page(copy.from), self.page(copy.to), self.page_bytes))
    }

    fn page(&self, page: PageId) -> Place<'_> {
        self.memory.at(self.slabs.offset(page, self.page_bytes))
    }
}

impl PageIo for SlabPool {
    fn page_bytes(&self) -> usize {
        self.page_bytes
    }

    fn allocate(&self, bytes: usize) -> Result<HostMemory> {
        Ok(Box::new(Registered::zeroed(self.card, bytes)?))
    }

    fn read(&self, page: PageId, _tokens: usize, into: &mut [u8]) -> Result<()> {
        assert_eq!(into.len(), self.page_bytes);
        Stream::of_this_thread(self.card).download(self.page(page), into)
    }

    fn write(&self, page: PageId, from: &[u8]) -> Result<()> {
        assert_eq!(from.len(), self.page_bytes);
        let stream = Stream::of_this_thread(self.card);
        stream.upload(from, self.page(page))?;
        stream.wait()
    }

    fn zero(&self, page: PageId) -> Result<()> {
        let stream = Stream::of_this_thread(self.card);
        stream.zero(self.page(page), self.page_bytes)?;
        stream.wait()
    }
}
