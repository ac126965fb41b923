//! For each layer and KV head, a page holds one *KV tile*: its keys and its values as two packed matrices, so that
//! attention is two ordinary products. For the keys, a token is an output; for the values, it is an input.

use super::panel_layout::PanelLayout;
use crate::{KvTileMap, PAGE_TOKENS};

/// The size of one of a KV tile's matrices.
#[derive(Clone, Copy)]
pub struct Extent {
    pub panels: usize,
    pub blocks: usize,
    pub panel_stride: usize,
}

impl Extent {
    fn new(layout: &PanelLayout, outputs: usize, inputs: usize) -> Self {
        let blocks = layout.blocks(inputs);
        Self { panels: outputs.div_ceil(layout.panel_width()), blocks, panel_stride: layout.panel_bytes(blocks) }
    }

    pub fn bytes(&self) -> usize {
        self.panels * self.panel_stride
    }
}

#[derive(Clone, Copy)]
pub struct KvTileLayout {
    pub layout: PanelLayout,
    pub keys: Extent,
    pub values: Extent,
    head_dim: usize,
}

impl KvTileLayout {
    pub fn new(layout: PanelLayout, head_dim: usize) -> Self {
        let (keys, values) = (Extent::new(&layout, PAGE_TOKENS, head_dim), Extent::new(&layout, head_dim, PAGE_TOKENS));
        Self { layout, keys, values, head_dim }
    }

    pub fn bytes(&self) -> usize {
        self.keys.bytes() + self.values.bytes()
    }

    /// Stores one token's key and value. `staging` is as long as they are.
    pub fn store(&self, kv_tile: &mut [u8], token: usize, key: &[f32], value: &[f32], staging: &mut [f32]) {
        self.put_key(kv_tile, token, self.layout.encode(key, staging));
        self.put_value(kv_tile, token, self.layout.encode(value, staging));
    }

    /// A KV tile in which the bits of the first `tokens` slots are set, and no others.
    pub fn mask(&self, tokens: usize) -> Vec<u8> {
        let (mut kv_tile, ones) = (vec![0; self.bytes()], vec![u8::MAX; self.head_dim * self.layout.format.size()]);
        for token in 0..tokens {
            self.put_key(&mut kv_tile, token, &ones);
            self.put_value(&mut kv_tile, token, &ones);
        }
        kv_tile
    }

    pub fn map(&self) -> KvTileMap {
        let (width, size) = (self.layout.panel_width(), self.layout.format.size());
        let index = |matrix: Extent, output: usize, input: usize| {
            output / width * matrix.panel_stride / size + self.layout.weight_index(output % width, input)
        };
        KvTileMap::new(self.head_dim, |token, dimension| {
            (index(self.keys, token, dimension), self.keys.bytes() / size + index(self.values, dimension, token))
        })
    }

    fn put_key(&self, kv_tile: &mut [u8], token: usize, elements: &[u8]) {
        let width = self.layout.panel_width();
        self.layout.put_output(&mut kv_tile[token / width * self.keys.panel_stride..], token % width, elements);
    }

    fn put_value(&self, kv_tile: &mut [u8], token: usize, elements: &[u8]) {
        let panels = kv_tile[self.keys.bytes()..].chunks_exact_mut(self.values.panel_stride);
        for (panel, elements) in panels.zip(elements.chunks(self.layout.panel_width() * self.layout.format.size())) {
            self.layout.put_input(panel, token, elements);
        }
    }
}
