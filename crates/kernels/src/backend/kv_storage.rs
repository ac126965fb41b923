//! The memory of the KV cache.

use std::sync::Arc;

use super::DeviceOps;
use crate::{AttentionShape, KvFormat, KvTileMap, PackedKv, PageCopy, PageIo, Result, Slabs};

/// Rounds and lays out a packed prefix as one pool does its pages, in the device's memory. Any thread may call it while
/// steps run.
pub type PrefixPacker<P> = Box<dyn Fn(&PackedKv) -> Result<P> + Send + Sync>;

pub trait KvStorage: DeviceOps {
    /// The page pool of one group, and its packed prefixes.
    type Pages: Send;
    /// A packed prefix that is ready to be added to its pool.
    type Packed: Send + 'static;

    /// How pages hold keys and values. It starts as [`KvFormat::Full`].
    fn kv_format(&self) -> KvFormat;
    /// Changes that, and with it the [`arithmetic`](DeviceOps::arithmetic). A pool or a batch may be used only under the
    /// KV format that it was made under.
    fn set_kv_format(&mut self, kv: KvFormat) -> Result<()>;

    /// The memory that one page takes, padding included.
    fn page_bytes(&self, shape: AttentionShape) -> usize;
    /// A pool for each of `shapes`, all in the same zeroed `slabs`. Host memory is taken only as it is first written.
    fn shared_pages(&mut self, shapes: &[AttentionShape], slabs: Slabs) -> Result<Vec<Self::Pages>>;

    /// A pool of `count` pages that has its memory to itself.
    fn pages(&mut self, shape: AttentionShape, count: usize) -> Result<Self::Pages> {
        let slabs = Slabs { count, bytes: self.page_bytes(shape) };
        Ok(self.shared_pages(&[shape], slabs)?.remove(0))
    }

    /// The way in and out of `pages` for other threads. It keeps the pool's memory alive.
    fn page_io(&mut self, pages: &Self::Pages) -> Result<Arc<dyn PageIo>>;
    /// How the bytes that pass through [`PageIo`] are laid out.
    fn tile_map(&self, shape: AttentionShape) -> Result<KvTileMap>;
    /// Makes the copies one after another, so a later one may overwrite an earlier one's source.
    fn copy_pages(&mut self, pages: &mut Self::Pages, copies: &[PageCopy]) -> Result<()>;
    fn prefix_packer(&self, pages: &Self::Pages) -> PrefixPacker<Self::Packed>;
    /// Adds a prefix from the pool's [packer](Self::prefix_packer), which copies nothing, and returns its id.
    fn insert_packed(&mut self, pages: &mut Self::Pages, packed: Self::Packed) -> u32;

    /// Both at once.
    fn add_packed(&mut self, pages: &mut Self::Pages, kv: &PackedKv) -> Result<u32> {
        let packed = self.prefix_packer(pages)(kv)?;
        Ok(self.insert_packed(pages, packed))
    }

    fn remove_packed(&mut self, pages: &mut Self::Pages, id: u32) -> Result<()>;
}
