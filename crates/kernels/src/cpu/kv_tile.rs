//! For each layer and KV head, a page holds one *KV tile*: its keys and its values as two packed matrices, so that
//! attention is two ordinary products. For the keys, a token is an output; for the values, it is an input.
//!
//! In the model's format, both matrices are panels of weights. Under q8, each has its integers and then its exponents,
//! with heads padded to whole [`Q8Block`]s:
//!
//! | | Integers | Exponents |
//! |---|---|---|
//! | Keys | `[dimension, token]` | `[block, token]` |
//! | Values | `[block, token, dimension]` | `[block, token]` |

use super::panel_layout::PanelLayout;
use crate::{KvFormat, KvTileMap, PAGE_TOKENS, Q8Block};

/// One of a KV tile's matrices. Its panels and blocks are those of the product, whatever the KV format.
#[derive(Clone, Copy)]
pub struct Extent {
    pub panels: usize,
    pub blocks: usize,
    /// Where it starts in the tile.
    pub start: usize,
    pub bytes: usize,
    /// In the model's format, the bytes of a panel.
    pub panel_stride: usize,
    /// Under q8, the bytes of its integers.
    pub integer_bytes: usize,
}

impl Extent {
    /// Under q8, where the tile keeps a token's exponent for the block that has `dimension`.
    #[inline(always)]
    pub fn exponent(&self, token: usize, dimension: usize) -> usize {
        self.start + self.integer_bytes + dimension / Q8Block::LENGTH * PAGE_TOKENS + token
    }

    /// Under q8, where the tile keeps a key's integer.
    #[inline(always)]
    pub fn key_integer(&self, token: usize, dimension: usize) -> usize {
        self.start + dimension * PAGE_TOKENS + token
    }

    /// Under q8, where the tile keeps a value's integer.
    #[inline(always)]
    pub fn value_integer(&self, token: usize, dimension: usize) -> usize {
        let (block, within) = (dimension / Q8Block::LENGTH, dimension % Q8Block::LENGTH);
        self.start + (block * PAGE_TOKENS + token) * Q8Block::LENGTH + within
    }
}

#[derive(Clone, Copy)]
pub struct KvTileLayout {
    pub layout: PanelLayout,
    pub kv: KvFormat,
    pub keys: Extent,
    pub values: Extent,
    head_dim: usize,
}

impl KvTileLayout {
    pub fn new(layout: PanelLayout, kv: KvFormat, head_dim: usize) -> Self {
        let extent = |start: usize, outputs: usize, inputs: usize| {
            let (panels, blocks) = (outputs.div_ceil(layout.panel_width()), layout.blocks(inputs));
            let integer_bytes = PAGE_TOKENS * head_dim.next_multiple_of(Q8Block::LENGTH);
            let bytes = match kv {
                KvFormat::Full => panels * layout.panel_bytes(blocks),
                KvFormat::Q8 => integer_bytes + integer_bytes / Q8Block::LENGTH,
            };
            Extent { panels, blocks, start, bytes, panel_stride: layout.panel_bytes(blocks), integer_bytes }
        };
        let keys = extent(0, PAGE_TOKENS, head_dim);
        Self { layout, kv, keys, values: extent(keys.bytes, head_dim, PAGE_TOKENS), head_dim }
    }

    pub fn bytes(&self) -> usize {
        self.keys.bytes + self.values.bytes
    }

    /// A head's values, padded to whole panels.
    pub fn value_width(&self) -> usize {
        self.values.panels * self.layout.panel_width()
    }

    /// Stores one token's key and value. `staging` is as long as they are.
    pub fn store(&self, kv_tile: &mut [u8], token: usize, key: &[f32], value: &[f32], staging: &mut [f32]) {
        if self.kv == KvFormat::Full {
            self.put_key(kv_tile, token, self.layout.encode(key, staging));
            return self.put_value(kv_tile, token, self.layout.encode(value, staging));
        }
        for (block, (key, value)) in key.chunks(Q8Block::LENGTH).zip(value.chunks(Q8Block::LENGTH)).enumerate() {
            self.put_blocks(kv_tile, token, block, self.round(key), self.round(value));
        }
    }

    /// A KV tile in which the bits of the first `tokens` slots are set, and no others.
    pub fn mask(&self, tokens: usize) -> Vec<u8> {
        let (mut kv_tile, ones) = (vec![0; self.bytes()], vec![u8::MAX; self.head_dim * self.layout.format.size()]);
        let block_of_ones = Q8Block { exponent: u8::MAX, integers: [-1; Q8Block::LENGTH] };
        for token in 0..tokens {
            match self.kv {
                KvFormat::Full => {
                    self.put_key(&mut kv_tile, token, &ones);
                    self.put_value(&mut kv_tile, token, &ones);
                }
                KvFormat::Q8 => (0..self.head_dim.div_ceil(Q8Block::LENGTH))
                    .for_each(|block| self.put_blocks(&mut kv_tile, token, block, block_of_ones, block_of_ones)),
            }
        }
        kv_tile
    }

    pub fn map(&self) -> KvTileMap {
        let Self { keys, values, layout, .. } = self;
        if self.kv == KvFormat::Q8 {
            let exponent = |matrix: &Extent, token, block| matrix.exponent(token, block * Q8Block::LENGTH);
            return KvTileMap::q8(
                self.head_dim,
                |token, dimension| (keys.key_integer(token, dimension), values.value_integer(token, dimension)),
                |token, block| (exponent(keys, token, block), exponent(values, token, block)),
            );
        }
        let (width, size) = (layout.panel_width(), layout.format.size());
        let index = |matrix: &Extent, output: usize, input: usize| {
            (matrix.start + output / width * matrix.panel_stride) / size + layout.weight_index(output % width, input)
        };
        KvTileMap::new(self.head_dim, |token, dimension| {
            (index(keys, token, dimension), index(values, dimension, token))
        })
    }

    fn put_key(&self, kv_tile: &mut [u8], token: usize, elements: &[u8]) {
        let width = self.layout.panel_width();
        self.layout.put_output(&mut kv_tile[token / width * self.keys.panel_stride..], token % width, elements);
    }

    fn put_value(&self, kv_tile: &mut [u8], token: usize, elements: &[u8]) {
        let panels = kv_tile[self.values.start..].chunks_exact_mut(self.values.panel_stride);
        for (panel, elements) in panels.zip(elements.chunks(self.layout.panel_width() * self.layout.format.size())) {
            self.layout.put_input(panel, token, elements);
        }
    }

    /// Rounds to the model's format, and then to a block.
    fn round(&self, values: &[f32]) -> Q8Block {
        let mut rounded = [0.0; Q8Block::LENGTH];
        super::convolution::round(self.layout.format, values, &mut rounded[..values.len()]);
        Q8Block::round(self.layout.format, &rounded)
    }

    fn put_blocks(&self, kv_tile: &mut [u8], token: usize, block: usize, key: Q8Block, value: Q8Block) {
        let first = block * Q8Block::LENGTH;
        kv_tile[self.keys.exponent(token, first)] = key.exponent;
        let lines = kv_tile[self.keys.key_integer(0, first)..].as_chunks_mut::<PAGE_TOKENS>().0;
        lines.iter_mut().zip(key.integers).for_each(|(line, integer)| line[token] = integer as u8);
        kv_tile[self.values.exponent(token, first)] = value.exponent;
        kv_tile[self.values.value_integer(token, first)..][..Q8Block::LENGTH]
            .copy_from_slice(bytemuck::cast_slice(&value.integers));
    }
}
