//! KV in an order that is the same for every back end, and its way into and out of pages.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;

use crate::{AttentionShape, Format, KvStorage, KvTileMap, PAGE_TOKENS, PageId, PageIo, Result};

/// The KV of a sequence's first tokens in every layer and head, in the model's format whatever the pages hold. Clones
/// share the memory.
#[derive(Debug, Clone)]
pub struct DenseKv {
    pub format: Format,
    pub tokens: usize,
    /// Rotated keys, as little-endian elements in the order `[layer, head, token, dimension]`.
    pub keys: Bytes,
    /// Laid out as the keys are. They must be finite to enter a page.
    pub values: Bytes,
}

/// Converts between one pool's pages and [`DenseKv`]. The rules of [`PageIo`] apply.
pub struct DenseKvIo {
    io: Arc<dyn PageIo>,
    map: KvTileMap,
    shape: AttentionShape,
    format: Format,
}

impl DenseKvIo {
    pub fn new<B: KvStorage>(backend: &mut B, pages: &B::Pages, shape: AttentionShape) -> Result<Self> {
        Ok(Self { io: backend.page_io(pages)?, map: backend.tile_map(shape)?, shape, format: backend.format() })
    }

    /// The first `tokens` slots of the sequence whose pages are `table`.
    pub fn read(&self, table: &[PageId], tokens: usize) -> Result<DenseKv> {
        let length = tokens * self.shape.token_bytes(self.format) / 2;
        let (mut keys, mut values, mut page) = (vec![0; length], vec![0; length], vec![0; self.io.page_bytes()]);
        for (depth, &id) in table[..tokens.div_ceil(PAGE_TOKENS)].iter().enumerate() {
            self.io.read(id, PAGE_TOKENS, &mut page)?;
            for (head, tile) in page.chunks_exact(self.tile_bytes()).enumerate() {
                let run = self.run(head, depth, tokens);
                self.map.keys.gather(self.format, tile, &mut keys[run.clone()]);
                self.map.values.gather(self.format, tile, &mut values[run]);
            }
        }
        Ok(DenseKv { format: self.format, tokens, keys: keys.into(), values: values.into() })
    }

    /// Overwrites `pages`, each given by its depth in the sequence and its id, with their part of `kv`, rounded to the
    /// pages' [`KvFormat`](crate::KvFormat).
    pub fn write(&self, kv: &DenseKv, pages: &[(usize, PageId)]) -> Result<()> {
        assert_eq!(kv.format, self.format, "the KV has another format");
        let mut page = vec![0; self.io.page_bytes()];
        for &(depth, id) in pages {
            if (depth + 1) * PAGE_TOKENS > kv.tokens {
                page.fill(0);
            }
            for (head, tile) in page.chunks_exact_mut(self.tile_bytes()).enumerate() {
                let run = self.run(head, depth, kv.tokens);
                self.map.keys.scatter(self.format, &kv.keys[run.clone()], tile);
                self.map.values.scatter(self.format, &kv.values[run], tile);
            }
            self.io.write(id, &page)?;
        }
        Ok(())
    }

    fn tile_bytes(&self) -> usize {
        self.io.page_bytes() / (self.shape.layers * self.shape.kv_heads)
    }

    /// The bytes that one head of the page at `depth` has in the keys, or the values, of `tokens` tokens.
    fn run(&self, head: usize, depth: usize, tokens: usize) -> Range<usize> {
        let offset = |token: usize| (head * tokens + token.min(tokens)) * self.shape.head_dim * self.format.size();
        offset(depth * PAGE_TOKENS)..offset((depth + 1) * PAGE_TOKENS)
    }
}
