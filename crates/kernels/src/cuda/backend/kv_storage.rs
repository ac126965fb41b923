//! The memory of the KV cache.

use std::sync::Arc;

use crate::cuda::device::Cuda;
use crate::cuda::packed::Uploaded;
use crate::cuda::page_layout::PageLayout;
use crate::cuda::pages::Pages;
use crate::{AttentionShape, KvFormat, KvStorage, KvTileMap, PageCopy, PageIo, PrefixPacker, Result, Slabs};

impl Cuda {
    fn page_layout(&self, shape: AttentionShape) -> PageLayout {
        PageLayout { shape, format: self.target.format, kv: self.kv }
    }
}

impl KvStorage for Cuda {
    type Pages = Pages;
    type Packed = Uploaded;

    fn kv_format(&self) -> KvFormat {
        self.kv
    }

    fn set_kv_format(&mut self, kv: KvFormat) -> Result<()> {
        self.kv = kv;
        Ok(())
    }

    fn page_bytes(&self, shape: AttentionShape) -> usize {
        self.page_layout(shape).page_bytes()
    }

    fn shared_pages(&mut self, shapes: &[AttentionShape], slabs: Slabs) -> Result<Vec<Pages>> {
        Pages::shared(&self.stream, &Vec::from_iter(shapes.iter().map(|&shape| self.page_layout(shape))), slabs)
    }

    fn page_io(&mut self, pages: &Pages) -> Result<Arc<dyn PageIo>> {
        Ok(Arc::new(pages.pool.clone()))
    }

    fn tile_map(&self, shape: AttentionShape) -> Result<KvTileMap> {
        Ok(self.page_layout(shape).tile_map())
    }

    fn copy_pages(&mut self, pages: &mut Pages, copies: &[PageCopy]) -> Result<()> {
        pages.pool.pages.copy(&self.stream, copies)
    }

    fn prefix_packer(&self, pages: &Pages) -> PrefixPacker<Uploaded> {
        let (card, layout) = (self.stream.card, pages.pool.layout);
        Box::new(move |kv| Uploaded::new(card, layout, kv))
    }

    fn insert_packed(&mut self, pages: &mut Pages, packed: Uploaded) -> u32 {
        self.prefixes.add(pages, packed)
    }

    fn remove_packed(&mut self, pages: &mut Pages, id: u32) -> Result<()> {
        self.prefixes.remove(pages, id);
        Ok(())
    }
}
