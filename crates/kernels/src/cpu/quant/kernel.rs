//! The integer kernel that is chosen at run time: everything that depends on the instruction set and the block type.

use std::hint::black_box;
use std::ops::Range;

#[cfg(target_arch = "aarch64")]
use super::arm::{Arm, DotProduct, I8mm, Widening};
use super::block_layout::BlockLayout;
use super::dot::Dot;
use super::inputs::InputBlock;
use super::tile::{self, Tile};
use super::weights::{Scheme, Unpacked};
#[cfg(target_arch = "x86_64")]
use super::x86::Vnni;
use crate::cpu::buffers::Operand;
use crate::cpu::isa::Isa;
use crate::cpu::panel_layout::{LINE, Order};
#[cfg(target_arch = "x86_64")]
use crate::cpu::simd::Avx2;
#[cfg(not(target_arch = "aarch64"))]
use crate::cpu::simd::Portable;
use crate::cpu::simd::Simd;
use crate::quant::{BLOCK, Quant};

/// The inner loops. They know nothing of threads or cache blocking.
pub trait IntegerKernel: Send + Sync {
    fn layout(&self) -> BlockLayout;
    fn tile_rows(&self) -> usize;
    /// See [`Dot::EXTENSION`].
    fn extension(&self) -> Option<&'static str>;

    /// Writes a row of a tensor, which is `blocks` long, as one of a panel's outputs.
    fn put_output(&self, panel: &mut [u8], output: usize, row: &[u8], blocks: usize);
    /// Reads one output's weights back.
    fn get_output(&self, panel: &[u8], output: usize, out: &mut [f32]);
    /// Rounds some `blocks` of a row of `x` into every `stride`th block of `out`.
    fn round_inputs(&self, x: &Operand, row: usize, blocks: Range<usize>, out: &mut [InputBlock], stride: usize);
    /// Puts some blocks of a tile's rounded inputs into the order that [`multiply`](Self::multiply) reads.
    fn arrange_inputs(&self, tile: &mut [InputBlock], rows: usize);
    /// Fills `out` with the first blocks of `panel`, as [`Unpacked`] weights.
    fn unpack(&self, panel: &[u8], out: &mut [f32]);
    fn multiply(&self, tile: &mut Tile);
    /// Runs the product's instructions on registers alone, and returns the number of operations.
    fn multiply_in_registers(&self, turns: usize) -> usize;
}

/// The fastest kernel for `quant` that goes with `isa`.
pub fn choose(isa: Isa, quant: Quant) -> Box<dyn IntegerKernel> {
    fn with<D: Dot>(dot: D, quant: Quant) -> Box<dyn IntegerKernel> {
        macro_rules! by_type {
            ($($quant:ident)+) => {
                match quant {
                    $(Quant::$quant => Box::new(Typed::<D, { Quant::$quant as usize }>(dot)),)+
                }
            };
        }
        by_type!(Q8_0 Q4_0 Q4_1 Q5_0 Q5_1 Q4_K Q5_K Q6_K IQ4_NL IQ4_XS MXFP4 Q3_K Q2_K IQ3_S)
    }
    #[cfg(target_arch = "x86_64")]
    match (isa, Vnni::detect(), Avx2::detect()) {
        (Isa::Avx512Bf16 | Isa::Avx512, Some(vnni), _) => return with(vnni, quant),
        (Isa::Avx512Bf16 | Isa::Avx512 | Isa::Avx2, _, Some(avx2)) => return with(avx2, quant),
        _ => {}
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = isa;
    #[cfg(target_arch = "aarch64")]
    match (I8mm::detect(), DotProduct::detect()) {
        (Some(i8mm), _) => with(Arm(i8mm), quant),
        (_, Some(dot_product)) => with(Arm(dot_product), quant),
        _ => with(Arm(Widening), quant),
    }
    #[cfg(not(target_arch = "aarch64"))]
    with(Portable, quant)
}

struct Typed<D, const QUANT: usize>(D);

impl<D: Dot, const QUANT: usize> IntegerKernel for Typed<D, QUANT> {
    fn layout(&self) -> BlockLayout {
        Scheme::<D, QUANT>::LAYOUT
    }

    fn tile_rows(&self) -> usize {
        D::TILE_ROWS
    }

    fn extension(&self) -> Option<&'static str> {
        D::EXTENSION
    }

    fn put_output(&self, panel: &mut [u8], output: usize, row: &[u8], blocks: usize) {
        self.0.vectorize(
            #[inline(always)]
            || {
                let layout = Scheme::<D, QUANT>::LAYOUT;
                for index in 0..blocks {
                    let block = layout.quant.block(row, index);
                    let steps = self.0.order_codes(block.codes.map(|code| code ^ Scheme::<D, QUANT>::SIGN_BIT));
                    layout.put(&Scheme::<D, QUANT>::PIECES, panel, output, index, &block, steps);
                }
            },
        )
    }

    fn get_output(&self, panel: &[u8], output: usize, out: &mut [f32]) {
        let layout = self.layout();
        for (index, out) in out.as_chunks_mut().0.iter_mut().enumerate() {
            let mut block = layout.get(&Scheme::<D, QUANT>::PIECES, panel, output, index);
            block.codes = block.codes.map(|code| code ^ Scheme::<D, QUANT>::SIGN_BIT);
            *out = layout.quant.weights(&block);
        }
    }

    fn round_inputs(&self, x: &Operand, row: usize, blocks: Range<usize>, out: &mut [InputBlock], stride: usize) {
        self.0.vectorize(
            #[inline(always)]
            || {
                let (quant, lines) = (Scheme::<D, QUANT>::QUANT, x.lines(row));
                for first in (blocks.start..blocks.end).step_by(4) {
                    // The last block stands in for those after it.
                    let index = |offset: usize| (first + offset).min(blocks.end - 1);
                    let mut values = [[0.0; BLOCK]; 4];
                    for (offset, values) in values.iter_mut().enumerate() {
                        *values = read_block(x, lines, index(offset));
                    }
                    let rounded = self.0.round_four(&values, quant.level_bits() == 8);
                    for (offset, rounded) in rounded.iter().enumerate() {
                        out[(index(offset) - blocks.start) * stride] = rounded.for_kernel(quant, D::NARROW);
                    }
                }
            },
        )
    }

    fn arrange_inputs(&self, tile: &mut [InputBlock], rows: usize) {
        self.0.arrange_inputs(Scheme::<D, QUANT>::QUANT, tile, rows)
    }

    fn unpack(&self, panel: &[u8], out: &mut [f32]) {
        self.0.vectorize(
            #[inline(always)]
            || Unpacked::fill::<D, QUANT>(self.0, panel, out),
        )
    }

    fn multiply(&self, tile: &mut Tile) {
        tile::multiply::<D, QUANT>(self.0, tile)
    }

    fn multiply_in_registers(&self, turns: usize) -> usize {
        // Four pipelines with a latency of four cycles need sixteen, for which AVX2 lacks the registers.
        const CHAINS: usize = if cfg!(target_arch = "aarch64") { 24 } else { 12 };
        let dot = self.0;
        dot.vectorize(
            #[inline(always)]
            || {
                let (inputs, mut sums) = (dot.splat(black_box(1)), [dot.splat(0); CHAINS]);
                for (index, sum) in sums.iter_mut().enumerate() {
                    *sum = dot.splat(black_box(index as u32));
                }
                for _ in 0..turns {
                    for sum in &mut sums {
                        // Portable code would take a constant product out of the loop. Assembly stays.
                        *sum = dot.accumulate(*sum, if D::NARROW || D::SIGNED { inputs } else { *sum }, inputs);
                    }
                }
                for sum in sums {
                    black_box(dot.simd().sum_lanes(dot.to_float(sum)));
                }
            },
        );
        2 * turns * CHAINS * D::LANE_PRODUCTS * D::LANES
    }
}

/// A block of the row of `x` that has these `lines`.
#[inline(always)]
fn read_block(x: &Operand, lines: &[u8], index: usize) -> [f32; BLOCK] {
    let line = |line: usize| &lines[x.layout.tile_bytes(line)..][..LINE];
    let mut values = [0.0; BLOCK];
    if x.layout.order == Order::Pairs {
        for (value, half) in values.iter_mut().zip(line(index).as_chunks().0) {
            *value = f32::from_bits(u32::from(u16::from_le_bytes(*half)) << 16);
        }
    } else {
        let (first, second) = bytemuck::cast_slice_mut(&mut values).split_at_mut(LINE);
        first.copy_from_slice(line(2 * index));
        second.copy_from_slice(line(2 * index + 1));
    }
    values
}
