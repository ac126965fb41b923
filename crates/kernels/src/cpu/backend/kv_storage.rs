//! The memory of the KV cache.

use std::sync::Arc;

use crate::cpu::Cpu;
use crate::cpu::kv_tile::KvTileLayout;
use crate::cpu::page_store::PageStore;
use crate::cpu::pages::Pages;
use crate::cpu::slabs::SlabMemory;
use crate::{AttentionShape, KvFormat, KvStorage, KvTileMap, PackedKv, PageCopy, PageIo, Result, Slabs};

impl Cpu {
    fn kv_tile(&self, shape: AttentionShape) -> KvTileLayout {
        KvTileLayout::new(self.kernel.layout(), self.kv, shape.head_dim)
    }
}

impl KvStorage for Cpu {
    type Pages = Pages;

    fn kv_format(&self) -> KvFormat {
        self.kv
    }

    fn set_kv_format(&mut self, kv: KvFormat) -> Result<()> {
        self.kv = kv;
        Ok(())
    }

    fn page_bytes(&self, shape: AttentionShape) -> usize {
        PageStore::page_bytes(self.kv_tile(shape), shape)
    }

    fn shared_pages(&mut self, shapes: &[AttentionShape], slabs: Slabs) -> Result<Vec<Pages>> {
        let memory = Arc::new(SlabMemory::new(slabs)?);
        Ok(shapes.iter().map(|&shape| Pages::new(self.kv_tile(shape), shape, memory.clone())).collect())
    }

    fn page_io(&mut self, pages: &Pages) -> Result<Arc<dyn PageIo>> {
        Ok(pages.store.clone())
    }

    fn tile_map(&self, shape: AttentionShape) -> Result<KvTileMap> {
        Ok(self.kv_tile(shape).map())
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
