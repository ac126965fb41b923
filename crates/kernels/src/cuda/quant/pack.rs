//! Lays quantized weights out as the tensor cores' lanes read them.
//!
//! A *tile* is two groups of 8 rows, and is a run of *chunks* of 128 columns. In a step of 16 columns, lane `l` has row
//! `l / 4` of each group, and there the columns `2 × (l % 4)`, the next, and the two that are 8 further on. A chunk is:
//!
//! - for each of the type's bits and for each lane, a word of codes for the first 64 columns and one for the others;
//! - for each row of a group, for each block and for each group, an f16 scale, and a second number if the form has one.

use std::array::from_fn;
use std::num::NonZeroUsize;
use std::thread;

use half::f16;

use crate::quant::{BLOCK, Block, Quant, Scaling, pack_codes, pieces};

pub const CHUNK_COLUMNS: usize = 128;
const CHUNK_BLOCKS: usize = CHUNK_COLUMNS / BLOCK;

/// What the kernels tell apart. A K type's factors are multiplied into its scales.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Form {
    pub bits: usize,
    /// Its name in quantized.cu.
    pub scaling: &'static str,
}

impl Form {
    pub fn of(quant: Quant) -> Self {
        let scaling = match quant.scaling() {
            Scaling::Centered => "CENTERED",
            Scaling::Offset | Scaling::Nested => "OFFSET",
            Scaling::Halves => "HALVES",
        };
        Self { bits: quant.bits(), scaling }
    }
}

fn scale_count(quant: Quant) -> usize {
    if quant.scaling() == Scaling::Centered { 1 } else { 2 }
}

fn chunk_bytes(quant: Quant) -> usize {
    256 * quant.bits() + 128 * scale_count(quant)
}

fn scales(quant: Quant, block: &Block) -> [f16; 2] {
    let times = |scale: f16, factor: i8| f16::from_f32(scale.to_f32() * f32::from(factor));
    match quant.scaling() {
        Scaling::Centered | Scaling::Offset => [block.scale, block.offset],
        Scaling::Nested => [times(block.scale, block.factors[0]), -times(block.offset, block.factors[1])],
        Scaling::Halves => block.factors.map(|factor| times(block.scale, factor)),
    }
}

/// `source` gives the bytes of each row of the tiles. Rows without any, and the columns past theirs, become zeros.
pub fn pack<'t>(
    quant: Quant,
    tiles: usize,
    columns: usize,
    source: impl Fn(usize) -> Option<&'t [u8]> + Sync,
) -> Vec<u8> {
    let tile_bytes = columns.div_ceil(CHUNK_COLUMNS) * chunk_bytes(quant);
    let mut packed = vec![0; tiles * tile_bytes];
    let share = tiles.div_ceil(thread::available_parallelism().map_or(1, NonZeroUsize::get)).max(1);
    let pack_tiles = |first: usize, out: &mut [u8]| {
        for (tile, out) in (first..).zip(out.chunks_exact_mut(tile_bytes)) {
            for row in 0..8 {
                pack_rows(quant, [0, 8].map(|group| source(16 * tile + group + row)), columns / BLOCK, row, out);
            }
        }
    };
    thread::scope(|scope| {
        for (index, out) in packed.chunks_mut(share * tile_bytes).enumerate() {
            scope.spawn(move || pack_tiles(index * share, out));
        }
    });
    packed
}

/// Writes the same `row` of both groups, which four lanes share.
fn pack_rows(quant: Quant, rows: [Option<&[u8]>; 2], blocks: usize, row: usize, tile: &mut [u8]) {
    let (bits, pieces, scale_bytes) = (quant.bits(), pieces(quant.bits()), 2 * scale_count(quant));
    for (chunk, out) in tile.chunks_exact_mut(chunk_bytes(quant)).enumerate() {
        let read: [[Block; 2]; CHUNK_BLOCKS] = from_fn(|block| {
            let index = chunk * CHUNK_BLOCKS + block;
            rows.map(|bytes| {
                bytes.filter(|_| index < blocks).map_or(Block::default(), |bytes| quant.block(bytes, index))
            })
        });
        let (codes, all_scales) = out.split_at_mut(256 * bits);
        let row_scales = all_scales[row * 2 * CHUNK_BLOCKS * scale_bytes..].chunks_exact_mut(scale_bytes);
        for (block, to) in read.as_flattened().iter().zip(row_scales) {
            to.copy_from_slice(&bytemuck::cast_slice(&scales(quant, block))[..scale_bytes]);
        }
        for (lane, side) in (4 * row..4 * row + 4).flat_map(|lane| [(lane, 0), (lane, 1)]) {
            let quads = from_fn(|quad| {
                let (step, group) = (4 * side + quad / 2, quad % 2);
                [0, 1, 8, 9].map(|column| read[step / 2][group].codes[step % 2 * 16 + lane % 4 * 2 + column])
            });
            for (index, word) in pack_codes(&pieces, quads)[..bits].iter().enumerate() {
                codes[256 * index + 8 * lane + 4 * side..][..4].copy_from_slice(&word.to_le_bytes());
            }
        }
    }
}
