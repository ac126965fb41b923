//! The way in and out of a page pool for the lower cache tiers.

use std::ops::DerefMut;

use crate::{PageId, Result};

/// Host memory that the device copies at its full rate: pinned for a GPU, in huge pages for a CPU.
pub type HostMemory = Box<dyn DerefMut<Target = [u8]> + Send + Sync>;

/// Moves a pool's pages to and from the host. Any thread may use it while steps run, and each call returns when its
/// copy is done. A step must not be using the slots that a call writes, nor writing those that it reads.
pub trait PageIo: Send + Sync {
    fn page_bytes(&self) -> usize;
    fn allocate(&self, bytes: usize) -> Result<HostMemory>;
    /// Copies out a page whose first `tokens` slots are filled. The other slots come out as zeros, since they may
    /// hold what another tenant left.
    fn read(&self, page: PageId, tokens: usize, into: &mut [u8]) -> Result<()>;
    /// Overwrites a page with bytes that a back end of the same [`arithmetic`](crate::DeviceOps::arithmetic) gave.
    fn write(&self, page: PageId, from: &[u8]) -> Result<()>;
    /// Fills a page with zeros, as it must be before its first use in a slab that another pool has had.
    fn zero(&self, page: PageId) -> Result<()> {
        self.write(page, &vec![0; self.page_bytes()])
    }
}
