//! Where a back end keeps each key and value in a page, and the conversion that follows from it.

use crate::{Conversion, Encoding, Format, PAGE_TOKENS, Q8Block, Tensor};

/// A page holds one *KV tile* for each layer and KV head, in that order. This says where a tile keeps each element.
pub struct KvTileMap {
    pub(crate) keys: Places,
    pub(crate) values: Places,
}

/// Where a tile keeps its keys, or its values.
pub(crate) struct Places {
    head_dim: usize,
    /// For each slot and then each dimension, an index in elements.
    elements: Vec<u32>,
    /// In a tile of [`Q8Block`]s, whose elements are bytes: for each slot and then each block, the index of its exponent.
    exponents: Option<Vec<u32>>,
}

impl KvTileMap {
    /// For pages in the model's format. `place` gives the indices, in elements, of a slot's key and value in one
    /// dimension.
    pub fn new(head_dim: usize, place: impl Fn(usize, usize) -> (usize, usize)) -> Self {
        let [keys, values] = tabulate(head_dim, place).map(|elements| Places { head_dim, elements, exponents: None });
        Self { keys, values }
    }

    /// For pages of [`Q8Block`]s. `integer` gives the byte offsets of a slot's key and value in one dimension, and
    /// `exponent` those of a slot's exponents for one block.
    pub fn q8(
        head_dim: usize,
        integer: impl Fn(usize, usize) -> (usize, usize),
        exponent: impl Fn(usize, usize) -> (usize, usize),
    ) -> Self {
        let mut map = Self::new(head_dim, integer);
        [map.keys.exponents, map.values.exponents] = tabulate(head_dim.div_ceil(Q8Block::LENGTH), exponent).map(Some);
        map
    }
}

fn tabulate(per_slot: usize, place: impl Fn(usize, usize) -> (usize, usize)) -> [Vec<u32>; 2] {
    let places = (0..PAGE_TOKENS * per_slot).map(|index| place(index / per_slot, index % per_slot));
    let (keys, values) = places.map(|(key, value)| (key as u32, value as u32)).unzip();
    [keys, values]
}

impl Places {
    /// Fills `run`, whose elements are in `format` and in the order `[slot, dimension]`, from the tile's first slots.
    pub fn gather(&self, format: Format, tile: &[u8], run: &mut [u8]) {
        let Some(exponents) = &self.exponents else {
            let gather = if format.size() == 2 { gather::<2> } else { gather::<4> };
            return gather(tile, &self.elements, run);
        };
        let heads = run.chunks_exact_mut(self.head_dim * format.size());
        let blocks = heads.flat_map(|head| head.chunks_mut(Q8Block::LENGTH * format.size()));
        for ((elements, places), &exponent) in blocks.zip(self.block_elements()).zip(exponents) {
            let mut block = Q8Block { exponent: tile[exponent as usize], integers: [0; Q8Block::LENGTH] };
            for (integer, &place) in block.integers.iter_mut().zip(places) {
                *integer = tile[place as usize] as i8;
            }
            Tensor::from_f32(&block.values()[..places.len()], places.len())
                .convert(Conversion::Float(format), elements);
        }
    }

    /// The reverse of [`gather`](Self::gather). It rounds the elements if the tile holds blocks.
    pub fn scatter(&self, format: Format, run: &[u8], tile: &mut [u8]) {
        let Some(exponents) = &self.exponents else {
            let scatter = if format.size() == 2 { scatter::<2> } else { scatter::<4> };
            return scatter(run, &self.elements, tile);
        };
        let mut values = vec![0f32; run.len() / format.size()];
        Tensor { encoding: Encoding::Float(format), rows: 1, columns: values.len(), bytes: run }
            .convert(Conversion::Float(Format::F32), bytemuck::cast_slice_mut(&mut values));
        let blocks = values.chunks_exact(self.head_dim).flat_map(|head| head.chunks(Q8Block::LENGTH));
        for ((values, places), &exponent) in blocks.zip(self.block_elements()).zip(exponents) {
            let block = Q8Block::round(format, values);
            tile[exponent as usize] = block.exponent;
            for (&integer, &place) in block.integers.iter().zip(places) {
                tile[place as usize] = integer as u8;
            }
        }
    }

    /// The places of each block's elements, slot by slot.
    fn block_elements(&self) -> impl Iterator<Item = &[u32]> {
        self.elements.chunks_exact(self.head_dim).flat_map(|head| head.chunks(Q8Block::LENGTH))
    }
}

fn gather<const SIZE: usize>(tile: &[u8], places: &[u32], run: &mut [u8]) {
    let tile = tile.as_chunks::<SIZE>().0;
    run.as_chunks_mut().0.iter_mut().zip(places).for_each(|(element, &place)| *element = tile[place as usize]);
}

fn scatter<const SIZE: usize>(run: &[u8], places: &[u32], tile: &mut [u8]) {
    let tile = tile.as_chunks_mut::<SIZE>().0;
    run.as_chunks().0.iter().zip(places).for_each(|(element, &place)| tile[place as usize] = *element);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tile_of_blocks_holds_the_stated_bytes_at_the_stated_places() {
        let values = [-127.0, 0.5, -0.25, 3.0, 2.0, -1.0];
        let map = KvTileMap::q8(3, |slot, dimension| (4 * slot + dimension, 0), |slot, _| (4 * slot + 3, 0));
        let (mut tile, mut back) = ([0; 8], [0f32; 6]);
        map.keys.scatter(Format::F32, bytemuck::cast_slice::<f32, u8>(&values), &mut tile);
        assert_eq!(tile, [0x81, 0, 0, 127, 96, 64, 0xE0, 122]);
        map.keys.gather(Format::F32, &tile, bytemuck::cast_slice_mut(&mut back));
        assert_eq!(back, [-127.0, 0.0, 0.0, 3.0, 2.0, -1.0]);
    }
}
