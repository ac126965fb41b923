//! Lays quantized weights out as the tensor cores' lanes read them.
//!
//! A *tile* is two groups of 8 rows, and is a run of *spans*, each of two *chunks* of 128 columns. In a step of 16
//! columns, lane `l` has row `l / 4` of each group, and there the columns `2 × (l % 4)`, the next, and the two that are
//! 8 further on. A chunk is:
//!
//! - for each of the type's bits and for each lane, a word of codes for the first 64 columns and one for the others;
//! - for each row of a group, for each block and for each group, a scale, and a second number if the form has one. Both
//!   are rounded to the operands' format, and a scale holds the powers of two that quantized.cu expects.

use std::array::from_fn;
use std::num::NonZeroUsize;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use half::bf16;

use super::form::{Form, byte_factor};
use crate::Format;
use crate::cuda::buffers::encode;
use crate::quant::{BLOCK, Block, Quant, Scaling, pack_codes, pieces};

pub const CHUNK_COLUMNS: usize = 128;
pub const SPAN_COLUMNS: usize = 2 * CHUNK_COLUMNS;
const LARGEST_BF16_POWER: f32 = (1u128 << 127) as f32;
const CHUNK_BLOCKS: usize = CHUNK_COLUMNS / BLOCK;

pub struct Packed {
    pub form: Form,
    pub tiles: usize,
    pub span_bytes: usize,
    pub bytes: Vec<u8>,
}

fn scale_count(quant: Quant) -> usize {
    if quant.scaling() == Scaling::Centered { 1 } else { 2 }
}

fn chunk_bytes(quant: Quant) -> usize {
    256 * quant.bits() + 128 * scale_count(quant)
}

/// `source` gives the bytes of each row of the tiles. Rows without any, and the columns past theirs, become zeros.
pub fn pack<'t>(
    quant: Quant,
    format: Format,
    [tiles, columns]: [usize; 2],
    source: impl Fn(usize) -> Option<&'t [u8]> + Sync,
) -> Packed {
    let span_bytes = 2 * chunk_bytes(quant);
    let tile_bytes = columns.div_ceil(SPAN_COLUMNS) * span_bytes;
    let mut bytes = vec![0; tiles * tile_bytes];
    let share = tiles.div_ceil(thread::available_parallelism().map_or(1, NonZeroUsize::get)).max(1);
    let mut pack_with = |small_scales| {
        let packer =
            Packer { quant, format, small_scales, blocks: columns / BLOCK, overflowed: AtomicBool::new(false) };
        let pack_tiles = |first: usize, out: &mut [u8]| {
            for (tile, out) in (first..).zip(out.chunks_exact_mut(tile_bytes)) {
                for row in 0..8 {
                    packer.pack_rows([0, 8].map(|group| source(16 * tile + group + row)), row, out);
                }
            }
        };
        thread::scope(|scope| {
            for (index, out) in bytes.chunks_mut(share * tile_bytes).enumerate() {
                scope.spawn(move || pack_tiles(index * share, out));
            }
        });
        !packer.overflowed.into_inner()
    };
    let small_scales = format == Format::Bf16 && pack_with(true);
    if !small_scales {
        pack_with(false);
    }
    Packed { form: Form::of(quant, small_scales), tiles, span_bytes, bytes }
}

struct Packer {
    quant: Quant,
    format: Format,
    small_scales: bool,
    /// In a row.
    blocks: usize,
    /// Whether a scale was too large to store.
    overflowed: AtomicBool,
}

impl Packer {
    fn scales(&self, block: &Block) -> [f32; 2] {
        let Self { quant, format, .. } = *self;
        // The kernels move a code to the top of its byte.
        let scale = block.scale.to_f32() * byte_factor(format) / f32::from(1u8 << (8 - quant.bits()));
        let stored = |factor: i8| {
            let stored = scale * f32::from(factor) * if self.small_scales { LARGEST_BF16_POWER } else { 1.0 };
            if stored.abs() > bf16::MAX.to_f32() {
                self.overflowed.store(true, Ordering::Relaxed);
            }
            stored
        };
        match quant.scaling() {
            Scaling::Centered | Scaling::Offset => [stored(1), block.offset.to_f32()],
            Scaling::Nested => [stored(block.factors[0]), -block.offset.to_f32() * f32::from(block.factors[1])],
            Scaling::Halves => block.factors.map(stored),
            Scaling::Factor | Scaling::Power | Scaling::NestedHalves => unreachable!("the loader refuses {quant}"),
        }
    }

    /// Writes the same `row` of both groups, which four lanes share.
    fn pack_rows(&self, rows: [Option<&[u8]>; 2], row: usize, tile: &mut [u8]) {
        let Self { quant, format, blocks, .. } = *self;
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
                for (element, value) in to.chunks_exact_mut(2).zip(self.scales(block)) {
                    encode(value, format, element);
                }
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
}
