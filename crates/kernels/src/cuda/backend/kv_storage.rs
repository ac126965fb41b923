//! The memory of the KV cache.

use std::sync::Arc;

use crate::cuda::Cuda;
use crate::cuda::pages::Pages;
use crate::{AttentionShape, Error, KvStorage, KvTileMap, PackedKv, PageCopy, PageIo, Result, Slabs};

impl KvStorage for Cuda {
    type Pages = Pages;

    fn page_bytes(&self, shape: AttentionShape) -> usize {
        self.layout(shape).page_bytes()
    }

    fn shared_pages(&mut self, shapes: &[AttentionShape], slabs: Slabs) -> Result<Vec<Pages>> {
        let &[shape] = shapes else {
            return Err(Error::Unsupported("this back end has no kernel for shared slabs".to_owned()));
        };
        Ok(vec![Pages::new(&self.stream, self.layout(shape), slabs.count)?])
    }

    fn page_io(&mut self, pages: &Pages) -> Result<Arc<dyn PageIo>> {
        Ok(Arc::new(pages.pool.clone()))
    }

    fn tile_map(&self, shape: AttentionShape) -> Result<KvTileMap> {
        Ok(self.layout(shape).sheet_map())
    }

    fn copy_pages(&mut self, pages: &mut Pages, copies: &[PageCopy]) -> Result<()> {
        pages.copy(&self.stream, copies)
    }

    fn add_packed(&mut self, pages: &mut Pages, kv: &PackedKv) -> Result<u32> {
        self.prefixes.add(&self.stream, pages, kv)
    }

    fn remove_packed(&mut self, pages: &mut Pages, id: u32) -> Result<()> {
        self.prefixes.remove(pages, id);
        Ok(())
    }
}
