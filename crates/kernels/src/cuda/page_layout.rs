//! How keys and values lie in a page and in a packed prefix. kv.cu and kv_q8.cu say the same for the kernels.

use super::buffers::encode;
use super::defines::HEAD_DIMS;
use crate::{AttentionShape, Format, KvFormat, KvTileMap, PAGE_TOKENS, PackedKv, Q8Block};

/// The dimensions in a panel.
const PANEL_WIDTH: usize = 64;
/// The most dimensions in a slice of a tile. A warp has registers for the sums of one slice; wider heads need a team.
pub const SLICE: usize = 128;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct PageLayout {
    pub shape: AttentionShape,
    pub format: Format,
    pub kv: KvFormat,
}

impl PageLayout {
    /// The padded width of a head. Kernels exist only for [`HEAD_DIMS`].
    pub fn head_dim(self) -> usize {
        self.shape.head_dim.next_power_of_two().max(HEAD_DIMS[0])
    }

    /// Of the keys that one head has in a page.
    pub fn tile_bytes(self) -> usize {
        PAGE_TOKENS * self.kv.head_bytes(self.format, self.head_dim())
    }

    pub fn page_bytes(self) -> usize {
        self.shape.layers * self.shape.kv_heads * 2 * self.tile_bytes()
    }

    fn slice_width(self) -> usize {
        self.head_dim().min(SLICE)
    }

    pub fn slice_bytes(self) -> usize {
        PAGE_TOKENS * self.kv.head_bytes(self.format, self.slice_width())
    }

    pub fn tile_map(self) -> KvTileMap {
        let (width, slice_bytes) = (self.slice_width(), self.slice_bytes());
        let row_start = |slot: usize, dimension: usize| (dimension / PANEL_WIDTH * PAGE_TOKENS + slot) * PANEL_WIDTH;
        match self.kv {
            KvFormat::Full => KvTileMap::new(self.shape.head_dim, |slot, dimension| {
                let key = row_start(slot, dimension) + ((dimension % PANEL_WIDTH) ^ (slot % 8 * 8));
                (key, PAGE_TOKENS * self.head_dim() + key)
            }),
            KvFormat::Q8 => {
                let in_slice = |dimension: usize, offset: usize| {
                    let key = dimension / width * slice_bytes + offset;
                    (key, self.tile_bytes() + key)
                };
                let integer = |slot: usize, dimension: usize| {
                    let column = 16 * ((dimension / 16 % 4) ^ (slot / 2 % 4)) + dimension % 8 * 2 + dimension / 8 % 2;
                    in_slice(dimension, row_start(slot, dimension % width) + column)
                };
                let exponent = |slot: usize, block: usize| {
                    let dimension = block * Q8Block::LENGTH;
                    in_slice(dimension, PAGE_TOKENS * (width + dimension % width / Q8Block::LENGTH) + slot)
                };
                KvTileMap::q8(self.shape.head_dim, integer, exponent)
            }
        }
    }

    /// Zeroes the slots of a page's bytes from `first` on.
    pub fn clear_slots(self, page: &mut [u8], first: usize) {
        let clear = |runs: &mut [u8], slot_bytes: usize| {
            runs.chunks_mut(PAGE_TOKENS * slot_bytes).for_each(|run| run[first * slot_bytes..].fill(0));
        };
        match self.kv {
            KvFormat::Full => clear(page, PANEL_WIDTH * self.format.size()),
            KvFormat::Q8 => page.chunks_mut(self.slice_bytes()).for_each(|slice| {
                let (integers, exponents) = slice.split_at_mut(PAGE_TOKENS * self.slice_width());
                clear(integers, PANEL_WIDTH);
                clear(exponents, 1);
            }),
        }
    }

    /// A list of each head's first pair of tiles and its length, and then those pairs.
    pub fn pack(self, kv: &PackedKv) -> Vec<u8> {
        let (head_dim, pair_bytes, map) = (self.shape.head_dim, 2 * self.tile_bytes(), self.tile_map());
        assert_eq!(kv.lengths.len(), self.shape.layers * self.shape.kv_heads);
        let mut bytes = vec![0; (8 * kv.lengths.len()).next_multiple_of(pair_bytes)];
        let mut entries = kv.keys.chunks(head_dim).zip(kv.values.chunks(head_dim));
        for (head, &length) in kv.lengths.iter().enumerate() {
            let start = bytes.len();
            bytes[8 * head..][..8].copy_from_slice(bytemuck::bytes_of(&[(start / pair_bytes) as u32, length as u32]));
            bytes.resize(start + length.div_ceil(PAGE_TOKENS) * pair_bytes, 0);
            let mut entries = entries.by_ref().take(length);
            for pair in bytes[start..].chunks_mut(pair_bytes) {
                let [keys, values] = self.encode_entries(entries.by_ref().take(PAGE_TOKENS));
                map.keys.scatter(self.format, &keys, pair);
                map.values.scatter(self.format, &values, pair);
            }
        }
        bytes
    }

    /// The keys and the values in the model's format. An entry whose value is not finite there gets a key of NaN.
    fn encode_entries<'a>(self, entries: impl Iterator<Item = (&'a [f32], &'a [f32])>) -> [Vec<u8>; 2] {
        let (mut encoded, size) = ([Vec::new(), Vec::new()], self.format.size());
        for (key, value) in entries {
            let damaged = value.iter().any(|&x| !self.format.round(x).is_finite());
            for (bytes, (head, if_damaged)) in encoded.iter_mut().zip([(key, f32::NAN), (value, 0.0)]) {
                let start = bytes.len();
                bytes.resize(start + head.len() * size, 0);
                for (&x, element) in head.iter().zip(bytes[start..].chunks_exact_mut(size)) {
                    encode(if damaged { if_damaged } else { x }, self.format, element);
                }
            }
        }
        encoded
    }
}
