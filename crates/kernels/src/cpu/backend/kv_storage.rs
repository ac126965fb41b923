//! The memory of the KV cache.

use std::sync::Arc;

use crate::cpu::Cpu;
use crate::cpu::pages::Pages;
use crate::cpu::sheet::SheetLayout;
use crate::cpu::store::Store;
use crate::{AttentionShape, Error, KvStorage, KvTileMap, PackedKv, PageCopy, PageIo, Result, Slabs};

impl KvStorage for Cpu {
    type Pages = Pages;

    fn page_bytes(&self, shape: AttentionShape) -> usize {
        Store::page_bytes(SheetLayout::new(self.kernel.layout(), shape.head_dim), shape)
    }

    fn shared_pages(&mut self, shapes: &[AttentionShape], slabs: Slabs) -> Result<Vec<Pages>> {
        let &[shape] = shapes else {
            return Err(Error::Unsupported("this back end has no kernel for shared slabs".to_owned()));
        };
        Ok(vec![Pages::new(SheetLayout::new(self.kernel.layout(), shape.head_dim), shape, slabs.count)?])
    }

    fn page_io(&mut self, pages: &Pages) -> Result<Arc<dyn PageIo>> {
        Ok(pages.store.clone())
    }

    fn tile_map(&self, shape: AttentionShape) -> Result<KvTileMap> {
        Ok(SheetLayout::new(self.kernel.layout(), shape.head_dim).map())
    }

    fn copy_pages(&mut self, pages: &mut Pages, copies: &[PageCopy]) -> Result<()> {
        pages.copy(&mut self.pool, copies);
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
