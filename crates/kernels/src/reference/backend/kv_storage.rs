//! The memory of the KV cache.

use std::sync::Arc;

use crate::reference::Reference;
use crate::reference::attention::Pages;
use crate::{
    AttentionShape, Error, KvFormat, KvStorage, KvTileMap, PAGE_TOKENS, PackedKv, PageCopy, PageIo, PrefixPacker,
    Result, Slabs,
};

pub(super) fn no_layout() -> Error {
    Error::Unsupported("the reference's pages have no byte layout".to_owned())
}

impl KvStorage for Reference {
    type Pages = Pages;
    type Packed = PackedKv;

    fn kv_format(&self) -> KvFormat {
        self.kv
    }

    fn set_kv_format(&mut self, kv: KvFormat) -> Result<()> {
        self.kv = kv;
        Ok(())
    }

    fn page_bytes(&self, shape: AttentionShape) -> usize {
        PAGE_TOKENS * shape.paged_token_bytes(self.format, self.kv)
    }

    fn shared_pages(&mut self, shapes: &[AttentionShape], slabs: Slabs) -> Result<Vec<Pages>> {
        let page_count = |shape| slabs.count * slabs.pages_per_slab(self.page_bytes(shape));
        Ok(shapes.iter().map(|&shape| Pages::new(shape, self.format, self.kv, page_count(shape))).collect())
    }

    fn page_io(&mut self, _pages: &Pages) -> Result<Arc<dyn PageIo>> {
        Err(no_layout())
    }

    fn tile_map(&self, _shape: AttentionShape) -> Result<KvTileMap> {
        Err(no_layout())
    }

    fn copy_pages(&mut self, pages: &mut Pages, copies: &[PageCopy]) -> Result<()> {
        copies.iter().for_each(|copy| pages.copy(copy));
        Ok(())
    }

    fn prefix_packer(&self, _pages: &Pages) -> PrefixPacker<PackedKv> {
        Box::new(|kv| Ok(kv.clone()))
    }

    fn insert_packed(&mut self, pages: &mut Pages, packed: PackedKv) -> u32 {
        pages.add_packed(&packed)
    }

    fn remove_packed(&mut self, pages: &mut Pages, id: u32) -> Result<()> {
        pages.remove_packed(id);
        Ok(())
    }
}
