//! The KV cache: a pool of pages, and the packed prefixes beside it.

use std::sync::Arc;

use super::memory::Region;
use super::pool::Pool;
use super::sheet::SheetLayout;
use super::store::Store;
use crate::{AttentionShape, PAGE_TOKENS, PackedKv, PageCopy, Result};

/// A [`PackedKv`] as sheets.
struct Packed {
    memory: Region,
    /// For each layer and head, the index of its first sheet and its number of tokens.
    heads: Vec<(usize, usize)>,
}

/// A pool of pages, and the packed prefixes beside it.
pub struct Pages {
    packed: Vec<Option<Packed>>,
    pub(super) store: Arc<Store>,
    pub(super) shape: AttentionShape,
    pub(super) sheet: SheetLayout,
}

impl Pages {
    pub(super) fn new(sheet: SheetLayout, shape: AttentionShape, count: usize) -> Result<Self> {
        Ok(Self { packed: Vec::new(), store: Arc::new(Store::new(sheet, shape, count)?), shape, sheet })
    }

    pub(super) fn copy(&mut self, pool: &mut Pool, copies: &[PageCopy]) {
        let (store, heads) = (&self.store, self.shape.kv_heads);
        for &PageCopy { from, to, .. } in copies.iter().filter(|copy| copy.from != copy.to) {
            let _held = (store.share(from), store.own(to));
            // SAFETY: both pages are held, they differ, and each task has one layer.
            pool.run(self.shape.layers, |layer, _| unsafe {
                store.claim_sheets(to, layer, 0..heads).copy_from_slice(store.sheets(from, layer, 0..heads));
            });
        }
    }

    pub(super) fn add_packed(&mut self, pool: &mut Pool, kv: &PackedKv) -> Result<u32> {
        let (sheet, head_dim) = (self.sheet, self.shape.head_dim);
        assert_eq!(kv.lengths.len(), self.shape.layers * self.shape.kv_heads, "the prefix has another shape");
        let (mut heads, mut first_tokens, mut sheets, mut tokens) = (Vec::new(), Vec::new(), 0, 0);
        for &length in &kv.lengths {
            heads.push((sheets, length));
            first_tokens.push(tokens);
            (sheets, tokens) = (sheets + length.div_ceil(PAGE_TOKENS), tokens + length);
        }
        let memory = Region::new(sheets.saturating_mul(sheet.bytes()), "a packed prefix")?;
        pool.run(heads.len(), |head, scratch| {
            let ((first_sheet, length), [room]) = (heads[head], scratch.split([head_dim]));
            for token in 0..length {
                let start = (first_sheet + token / PAGE_TOKENS) * sheet.bytes();
                // SAFETY: each task has one head's sheets.
                let to = unsafe { memory.claim(start..start + sheet.bytes()) };
                let from = (first_tokens[head] + token) * head_dim;
                let (key, value) = (&kv.keys[from..][..head_dim], &kv.values[from..][..head_dim]);
                sheet.store(to, token % PAGE_TOKENS, key, value, room);
            }
        });
        let id = self.packed.iter().position(Option::is_none).unwrap_or_else(|| {
            self.packed.push(None);
            self.packed.len() - 1
        });
        self.packed[id] = Some(Packed { memory, heads });
        Ok(id as u32)
    }

    pub(super) fn remove_packed(&mut self, id: u32) {
        self.packed[id as usize].take().expect("the packed prefix was removed already");
    }

    /// One head's sheets in a packed prefix, and how many tokens they hold.
    pub(super) fn packed_sheets(&self, id: u32, layer: usize, head: usize) -> (&[u8], usize) {
        let packed = self.packed[id as usize].as_ref().expect("the packed prefix was removed");
        let (first, length) = packed.heads[layer * self.shape.kv_heads + head];
        let end = first + length.div_ceil(PAGE_TOKENS);
        (packed.memory.get(first * self.sheet.bytes()..end * self.sheet.bytes()), length)
    }
}
