//! Lays quantized weights out as the tensor cores' lanes read them. See form.rs for tiles and panels.
//!
//! In a step of 16 columns, lane `l` has row `l / 4` of each group, and there the columns `2 × (l % 4)`, the next, and
//! the two that are 8 further on. Their codes are a *quad*. A panel is:
//!
//! - for each lane, as many words of codes as the type has bits;
//! - for each row of a group, the words of scales of both groups. Scales and offsets are rounded to the operands'
//!   format, and a scale holds the powers of two that quantized.cu expects.

use std::array::from_fn;
use std::num::NonZeroUsize;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use half::{bf16, f16};

use super::form::{Form, Scales, TILE_ROWS, byte_factor};
use crate::Format;
use crate::quant::{BLOCK, Block, Pieces, Quant, Scaling, pack_codes, pieces};

const LARGEST_BF16_POWER: f32 = (1u128 << 127) as f32;
/// Where an E2M1 number's sign, exponent and mantissa lie in both halves of a pair of bf16s.
const E2M1_BITS: u32 = 0x81C0_81C0;
const E2M1_MANTISSAS: u32 = 0x0040_0040;

/// One row's part of a panel: for each of its two blocks, that of both groups.
type PanelBlocks = [[Block; 2]; 2];
/// One lane's codes in a panel: for each step, the quad of both groups.
type Quads = [[u8; 4]; 8];

pub struct Packed {
    pub form: Form,
    pub tiles: usize,
    /// The tiles, and then a span of zeros.
    pub bytes: Vec<u8>,
}

/// `source` gives the bytes of each row of the tiles. Rows without any, and the columns past theirs, become zeros.
pub fn pack<'t>(
    quant: Quant,
    format: Format,
    [tiles, columns]: [usize; 2],
    source: impl Fn(usize) -> Option<&'t [u8]> + Sync,
) -> Packed {
    let form = Form::of(quant, false);
    let (span_bytes, tile_bytes) = (form.span_bytes(), form.tile_bytes(columns));
    let mut bytes = vec![0; tiles * tile_bytes + span_bytes];
    let share = tiles.div_ceil(thread::available_parallelism().map_or(1, NonZeroUsize::get)).max(1);
    let mut pack_with = |small_scales| {
        let packer = Packer {
            quant,
            form: Form { small_scales, ..form },
            format,
            pieces: pieces(form.bits),
            blocks: columns / BLOCK,
            overflowed: AtomicBool::new(false),
        };
        let pack_tiles = |first: usize, out: &mut [u8]| {
            for (tile, out) in (first..).zip(out.chunks_exact_mut(tile_bytes)) {
                if small_scales && packer.overflowed.load(Ordering::Relaxed) {
                    return;
                }
                for row in 0..8 {
                    packer.pack_rows([0, 8].map(|group| source(TILE_ROWS * tile + group + row)), row, out);
                }
            }
        };
        thread::scope(|scope| {
            for (index, out) in bytes[..tiles * tile_bytes].chunks_mut(share * tile_bytes).enumerate() {
                scope.spawn(move || pack_tiles(index * share, out));
            }
        });
        !packer.overflowed.into_inner()
    };
    let small_scales = format == Format::Bf16 && pack_with(true);
    if !small_scales {
        pack_with(false);
    }
    Packed { form: Form { small_scales, ..form }, tiles, bytes }
}

struct Packer {
    quant: Quant,
    form: Form,
    format: Format,
    pieces: Pieces,
    /// In a row.
    blocks: usize,
    /// Whether a scale was too large to store.
    overflowed: AtomicBool,
}

impl Packer {
    /// Writes the same `row` of both groups, which four lanes share.
    fn pack_rows(&self, rows: [Option<&[u8]>; 2], row: usize, tile: &mut [u8]) {
        let Self { quant, form, .. } = *self;
        for (panel, out) in tile.chunks_exact_mut(form.panel_bytes()).enumerate() {
            let mut blocks = PanelBlocks::default();
            for (index, both) in (2 * panel..self.blocks).zip(&mut blocks) {
                for (block, bytes) in both.iter_mut().zip(rows) {
                    if let Some(bytes) = bytes {
                        *block = quant.block(bytes, index);
                    }
                }
            }
            let (codes, scales) = out.split_at_mut(128 * form.bits);
            put_words(&self.scale_words(&blocks)[..form.scale_words()], row, 8, scales);
            for lane in 0..4 {
                let quads = from_fn(|quad| {
                    let (step, group) = (quad / 2, quad % 2);
                    let codes = &blocks[step / 2][group].codes[step % 2 * 16 + 2 * lane..];
                    [codes[0], codes[1], codes[8], codes[9]]
                });
                put_words(&self.code_words(quads)[..form.bits], 4 * row + lane, 32, codes);
            }
        }
    }

    #[inline(always)]
    fn code_words(&self, quads: Quads) -> [u32; 8] {
        let by_step = |word: fn([u8; 4], [u8; 4]) -> u32| {
            from_fn(|step| if step < 4 { word(quads[2 * step], quads[2 * step + 1]) } else { 0 })
        };
        match self.form {
            Form { scales: Scales::Exponent, .. } => by_step(e2m1_word),
            Form { table: Some(_), .. } => by_step(selector_word),
            _ => pack_codes(&self.pieces, quads),
        }
    }

    fn scale_words(&self, blocks: &PanelBlocks) -> [u32; 8] {
        let mut words = [0; 8];
        for (index, both) in blocks.iter().enumerate() {
            match self.form.scales {
                // Each block's exponents lie where a pair of bf16s has them, the second's after a rotation.
                Scales::Exponent => {
                    let pair = self.exponent(&both[0]) << 7 | self.exponent(&both[1]) << 23;
                    words[0] |= pair.rotate_left(8 * index as u32);
                }
                Scales::Centered => words[index] = self.pair(both.each_ref().map(|block| self.scale(block, 0))),
                Scales::Offset => {
                    for (group, block) in both.iter().enumerate() {
                        words[2 * index + group] = self.pair([self.scale(block, 0), self.offset(block, 0)]);
                    }
                }
                Scales::Halves => {
                    for (group, block) in both.iter().enumerate() {
                        words[2 * index + group] = self.pair([self.scale(block, 0), self.scale(block, 1)]);
                    }
                }
                Scales::OffsetHalves => {
                    for (half, group) in [(0, 0), (0, 1), (1, 0), (1, 1)] {
                        let pair = [self.scale(&both[group], half), self.offset(&both[group], half)];
                        words[4 * index + 2 * half + group] = self.pair(pair);
                    }
                }
            }
        }
        words
    }

    fn scale(&self, block: &Block, half: usize) -> f32 {
        let factor = match self.quant.scaling() {
            Scaling::Factor | Scaling::Nested | Scaling::Halves => f32::from(block.factors[half]),
            Scaling::NestedHalves => block.nibble_factors(half)[0],
            Scaling::Centered | Scaling::Offset | Scaling::Power => 1.0,
        };
        // The kernels move a code to the top of its byte. A table's levels stay as they are.
        let shift = if self.form.table.is_some() { 0 } else { 8 - self.form.bits };
        let scale = block.scale.to_f32() * byte_factor(self.format) / f32::from(1u8 << shift);
        let stored = scale * factor * if self.form.small_scales { LARGEST_BF16_POWER } else { 1.0 };
        if stored.abs() > bf16::MAX.to_f32() {
            self.overflowed.store(true, Ordering::Relaxed);
        }
        stored
    }

    fn offset(&self, block: &Block, half: usize) -> f32 {
        match self.quant.scaling() {
            Scaling::Nested => -block.offset.to_f32() * f32::from(block.factors[1]),
            Scaling::NestedHalves => -block.offset.to_f32() * block.nibble_factors(half)[1],
            _ => block.offset.to_f32(),
        }
    }

    /// The exponent field of an MXFP4 block's scale as a bf16. The two subnormal scales become zero, as on the CPU.
    fn exponent(&self, block: &Block) -> u32 {
        let field = block.power().to_bits() >> 23;
        if field == 0 || !self.form.small_scales {
            return field;
        }
        if field > 127 {
            self.overflowed.store(true, Ordering::Relaxed);
        }
        field + 127
    }

    fn pair(&self, values: [f32; 2]) -> u32 {
        let [low, high] = values.map(|value| match self.format {
            Format::Bf16 => bf16::from_f32(value).to_bits(),
            _ => f16::from_f32(value).to_bits(),
        });
        u32::from(low) | u32::from(high) << 16
    }
}

/// A step's codes as nibbles in their own order, which is how `prmt` takes its selectors.
fn selector_word(first_group: [u8; 4], second_group: [u8; 4]) -> u32 {
    first_group.iter().chain(&second_group).rev().fold(0, |word, &code| word << 4 | u32::from(code))
}

/// A step's E2M1 codes, placed so that a rotation and a mask make two of them bf16s. No four rotations of that mask fill
/// a word, so the last pair's mantissas lie apart.
fn e2m1_word(first_group: [u8; 4], second_group: [u8; 4]) -> u32 {
    let pair = |low: u8, high: u8| {
        let codes = u32::from(low) | u32::from(high) << 16;
        (codes & 0x0007_0007) << 6 | (codes & 0x0008_0008) << 12
    };
    let [a, c] = [0, 2].map(|at| pair(first_group[at], first_group[at + 1]));
    let [b, d] = [0, 2].map(|at| pair(second_group[at], second_group[at + 1]));
    a | b.rotate_left(4) | c >> 6 | (d & (E2M1_BITS - E2M1_MANTISSAS)).rotate_left(6) | (d & E2M1_MANTISSAS) >> 2
}

/// Writes the words of one of `owners` lanes or rows. They are cut into runs of 4, 2 and 1, each of which is one load,
/// and all owners' same runs lie side by side.
#[inline(always)]
fn put_words(mut words: &[u32], owner: usize, owners: usize, mut out: &mut [u8]) {
    for run in [4, 4, 2, 1] {
        if let Some((now, later)) = words.split_at_checked(run) {
            out[4 * run * owner..][..4 * run].copy_from_slice(bytemuck::cast_slice(now));
            (words, out) = (later, &mut out[4 * run * owners..]);
        }
    }
}
