//! The KV cache: a pool of pages, and the packed prefixes beside it.

use std::sync::Arc;

use super::kv_tile::KvTileLayout;
use super::memory::Region;
use super::page_store::PageStore;
use super::slabs::SlabMemory;
use super::thread_pool::ThreadPool;
use crate::{AttentionShape, PAGE_TOKENS, PackedKv, Result};

/// A [`PackedKv`] as KV tiles.
pub struct Packed {
    memory: Region,
    /// For each layer and head, the index of its first KV tile and its number of tokens.
    heads: Vec<(usize, usize)>,
}

/// A pool of pages, and the packed prefixes beside it.
pub struct Pages {
    packed: Vec<Option<Packed>>,
    pub(super) store: Arc<PageStore>,
    pub(super) shape: AttentionShape,
    pub(super) kv_tile: KvTileLayout,
}

impl Pages {
    pub(super) fn new(kv_tile: KvTileLayout, shape: AttentionShape, memory: Arc<SlabMemory>) -> Self {
        Self { packed: Vec::new(), store: Arc::new(PageStore::new(kv_tile, shape, memory)), shape, kv_tile }
    }

    pub(super) fn pack(
        kv_tile: KvTileLayout,
        shape: AttentionShape,
        pool: &mut ThreadPool,
        kv: &PackedKv,
    ) -> Result<Packed> {
        let head_dim = shape.head_dim;
        assert_eq!(kv.lengths.len(), shape.layers * shape.kv_heads, "the prefix has another shape");
        let (mut heads, mut first_tokens, mut kv_tiles, mut tokens) = (Vec::new(), Vec::new(), 0, 0);
        for &length in &kv.lengths {
            heads.push((kv_tiles, length));
            first_tokens.push(tokens);
            (kv_tiles, tokens) = (kv_tiles + length.div_ceil(PAGE_TOKENS), tokens + length);
        }
        let memory = Region::new(kv_tiles.saturating_mul(kv_tile.bytes()), "a packed prefix")?;
        pool.run(heads.len(), |head, scratch| {
            let ((first_kv_tile, length), [staging]) = (heads[head], scratch.split([head_dim]));
            for token in 0..length {
                let start = (first_kv_tile + token / PAGE_TOKENS) * kv_tile.bytes();
                // SAFETY: each task has one head's KV tiles.
                let to = unsafe { memory.claim(start..start + kv_tile.bytes()) };
                let from = (first_tokens[head] + token) * head_dim;
                let (key, value) = (&kv.keys[from..][..head_dim], &kv.values[from..][..head_dim]);
                kv_tile.store(to, token % PAGE_TOKENS, key, value, staging);
            }
        });
        Ok(Packed { memory, heads })
    }

    pub(super) fn insert_packed(&mut self, packed: Packed) -> u32 {
        let id = self.packed.iter().position(Option::is_none).unwrap_or_else(|| {
            self.packed.push(None);
            self.packed.len() - 1
        });
        self.packed[id] = Some(packed);
        id as u32
    }

    pub(super) fn remove_packed(&mut self, id: u32) {
        self.packed[id as usize].take().expect("the packed prefix was removed already");
    }

    /// One head's KV tiles in a packed prefix, and how many tokens they hold.
    pub(super) fn packed_kv_tiles(&self, id: u32, layer: usize, head: usize) -> (&[u8], usize) {
        let packed = self.packed[id as usize].as_ref().expect("the packed prefix was removed");
        let (first, length) = packed.heads[layer * self.shape.kv_heads + head];
        let end = first + length.div_ceil(PAGE_TOKENS);
        (packed.memory.get(first * self.kv_tile.bytes()..end * self.kv_tile.bytes()), length)
    }
}
