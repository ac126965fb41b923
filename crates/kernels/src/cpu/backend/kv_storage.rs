//! The memory of the KV cache.

use std::sync::Arc;

use crate::cpu::Cpu;
use crate::cpu::kv_tile::KvTileLayout;
use crate::cpu::page_store::PageStore;
use crate::cpu::pages::Pages;
use crate::cpu::slabs::SlabMemory;
use crate::{AttentionShape, Error, KvFormat, KvStorage, KvTileMap, PackedKv, PageCopy, PageIo, Result, Slabs};

impl KvStorage for Cpu {
    type Pages = Pages;

    fn kv_format(&self) -> KvFormat {
        KvFormat::Full
    }

    fn set_kv_format(&mut self, kv: KvFormat) -> Result<()> {
        match kv {
            KvFormat::Full => Ok(()),
            KvFormat::Q8 => Err(Error::Unsupported("the CPU has no kernels for q8 KV".to_owned())),
        }
    }

    fn page_bytes(&self, shape: AttentionShape) -> usize {
        PageStore::page_bytes(KvTileLayout::new(self.kernel.layout(), shape.head_dim), shape)
    }

    fn shared_pages(&mut self, shapes: &[AttentionShape], slabs: Slabs) -> Result<Vec<Pages>> {
        let (layout, memory) = (self.kernel.layout(), Arc::new(SlabMemory::new(slabs)?));
        let pool =
            |&shape: &AttentionShape| Pages::new(KvTileLayout::new(layout, shape.head_dim), shape, memory.clone());
        Ok(shapes.iter().map(pool).collect())
    }

    fn page_io(&mut self, pages: &Pages) -> Result<Arc<dyn PageIo>> {
        Ok(pages.store.clone())
    }

    fn tile_map(&self, shape: AttentionShape) -> Result<KvTileMap> {
        Ok(KvTileLayout::new(self.kernel.layout(), shape.head_dim).map())
    }

    fn copy_pages(&mut self, pages: &mut Pages, copies: &[PageCopy]) -> Result<()> {
        pages.store.slabs.copy(&mut self.pool, copies);
        Ok(())
    }

    fn add_packed(&mut self, pages: &mut Pages, kv: &PackedKv) -> Result<u32> {
        pages.add_packed(&mut self.pool, kv)
    }

    fn remove_packed(&mut self, pages: &mut Pages, id: u32) -> Result<()> {
        pages.remove_packed(id);
        Ok(())
    }
}
