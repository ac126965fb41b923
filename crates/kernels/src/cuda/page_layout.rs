//! How keys and values lie in a page and in a packed prefix. kv.cu says the same for the kernels.

use super::buffers::encode;
use super::defines::HEAD_DIMS;
use crate::{AttentionShape, Format, KvTileMap, PAGE_TOKENS, PackedKv};

/// The dimensions in a panel.
const PANEL_WIDTH: usize = 64;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct PageLayout {
    pub shape: AttentionShape,
    pub format: Format,
}

impl PageLayout {
    /// The padded width of a head. Kernels exist only for [`HEAD_DIMS`].
    pub fn head_dim(self) -> usize {
        self.shape.head_dim.next_power_of_two().max(HEAD_DIMS[0])
    }

    /// Of the keys that one head has in a page.
    pub fn tile_bytes(self) -> usize {
        PAGE_TOKENS * self.head_dim() * self.format.size()
    }

    pub fn page_bytes(self) -> usize {
        self.shape.layers * self.shape.kv_heads * 2 * self.tile_bytes()
    }

    fn offset_in_tile(self, slot: usize, dimension: usize) -> usize {
        let (panel, column) = (dimension / PANEL_WIDTH, (dimension % PANEL_WIDTH) ^ (slot % 8 * 8));
        ((panel * PAGE_TOKENS + slot) * PANEL_WIDTH + column) * self.format.size()
    }

    pub fn tile_map(self) -> KvTileMap {
        KvTileMap::new(self.shape.head_dim, |slot, dimension| {
            let (key, size) = (self.offset_in_tile(slot, dimension), self.format.size());
            (key / size, (self.tile_bytes() + key) / size)
        })
    }

    /// Zeroes the slots of a page's bytes from `first` on.
    pub fn clear_slots(self, page: &mut [u8], first: usize) {
        let slot_bytes = PANEL_WIDTH * self.format.size();
        page.chunks_mut(PAGE_TOKENS * slot_bytes).for_each(|panel| panel[first * slot_bytes..].fill(0));
    }

    /// A list of each head's first pair of tiles and its length, and then those pairs.
    pub fn pack(self, kv: &PackedKv) -> Vec<u8> {
        let (head_dim, pair_bytes) = (self.shape.head_dim, 2 * self.tile_bytes());
        assert_eq!(kv.lengths.len(), self.shape.layers * self.shape.kv_heads);
        let mut bytes = vec![0; (8 * kv.lengths.len()).next_multiple_of(pair_bytes)];
        let mut entries = kv.keys.chunks(head_dim).zip(kv.values.chunks(head_dim));
        for (head, &length) in kv.lengths.iter().enumerate() {
            let start = bytes.len();
            bytes[8 * head..][..8].copy_from_slice(bytemuck::bytes_of(&[(start / pair_bytes) as u32, length as u32]));
            bytes.resize(start + length.div_ceil(PAGE_TOKENS) * pair_bytes, 0);
            for (slot, (key, value)) in entries.by_ref().take(length).enumerate() {
                let (keys, values) = bytes[start + slot / PAGE_TOKENS * pair_bytes..].split_at_mut(self.tile_bytes());
                let damaged = value.iter().any(|&x| !self.format.round(x).is_finite());
                for (dimension, (&key, &value)) in key.iter().zip(value).enumerate() {
                    let (key, value) = if damaged { (f32::NAN, 0.0) } else { (key, value) };
                    let offset = self.offset_in_tile(slot % PAGE_TOKENS, dimension);
                    encode(key, self.format, &mut keys[offset..][..self.format.size()]);
                    encode(value, self.format, &mut values[offset..][..self.format.size()]);
                }
            }
        }
        bytes
    }
}
