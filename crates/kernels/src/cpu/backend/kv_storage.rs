//! The memory of the KV cache.

use std::sync::Arc;

use crate::cpu::Cpu;
use crate::cpu::kv_tile::KvTileLayout;
use crate::cpu::page_store::PageStore;
use crate::cpu::pages::{Packed, Pages};
use crate::cpu::slabs::SlabMemory;
use crate::cpu::thread_pool::ThreadPool;
use crate::{AttentionShape, KvFormat, KvStorage, KvTileMap, PageCopy, PageIo, PrefixPacker, Result, Slabs};

impl Cpu {
    fn kv_tile(&self, shape: AttentionShape) -> KvTileLayout {
        KvTileLayout::new(self.kernel.layout(), self.kv, shape.head_dim)
    }
}

impl KvStorage for Cpu {
    type Pages = Pages;
    type Packed = Packed;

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

    fn prefix_packer(&self, pages: &Pages) -> PrefixPacker<Packed> {
        // Half as many threads as a step has leave the steps that run meanwhile most of their speed.
        let (kv_tile, shape, threads) = (pages.kv_tile, pages.shape, self.threads().div_ceil(2));
        Box::new(move |kv| Pages::pack(kv_tile, shape, &mut ThreadPool::new(threads)?, kv))
    }

    fn insert_packed(&mut self, pages: &mut Pages, packed: Packed) -> u32 {
        pages.insert_packed(packed)
    }

    fn remove_packed(&mut self, pages: &mut Pages, id: u32) -> Result<()> {
        pages.remove_packed(id);
        Ok(())
    }
}
