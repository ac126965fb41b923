//! One block of a tile, in the order that suits Arm.
//!
//! Arm multiplies by any element of a register, so half a block of a row's inputs is one load. One vector's codes for
//! the whole block stay in eight registers while the rows pass, and a row's integer sums take a register only until
//! they are scaled. That leaves half of the registers to the sums of eight rows.
//!
//! `smmla` multiplies two steps of two outputs with two steps of two rows. So tiles that use it have their
//! [outputs paired](pair_outputs) and their [rows interleaved](interleave_rows). The integer sums are the same.

use std::arch::aarch64::*;
use std::arch::asm;
use std::array::from_fn;

use bytemuck::Pod;

use super::Arm;
use super::instructions::Instructions;
use crate::cpu::quant::block_layout::STEPS;
use crate::cpu::quant::dot::Dot;
use crate::cpu::quant::inputs::{HALF, InputBlock, center};
use crate::cpu::quant::weights::Weights;
use crate::cpu::simd::{Neon, Simd};
use crate::quant::Quant;

/// A single pair of rows does not repay pairing the outputs.
const LEAST_PAIRED_ROWS: usize = 4;

/// Whether a tile of so many rows multiplies them in pairs, but for an odd one at the end.
pub const fn pairs_rows<I: Instructions>(rows: usize) -> bool {
    I::PAIRS_ROWS && rows >= LEAST_PAIRED_ROWS
}

/// Whether the sums of runs start from the inputs' `starts`. Signed codes, and those that need no center, do not.
const fn has_starts(quant: Quant) -> bool {
    center(quant) != 0 && quant.table().is_none() && quant.bits() < 8
}

/// Gives the first of two rows the first half of the block for both, and the second the second half: the first row's
/// two steps, the second row's two, and so on. Their `starts` go the same way.
#[inline(always)]
pub fn interleave_rows(quant: Quant, [first, second]: &mut [InputBlock; 2]) {
    let ([a, b, c, d], [e, f, g, h]): ([u64; 4], [u64; 4]) =
        (bytemuck::cast(first.steps), bytemuck::cast(second.steps));
    (first.steps, second.steps) = (bytemuck::cast([a, e, b, f]), bytemuck::cast([c, g, d, h]));
    if has_starts(quant) {
        std::mem::swap(&mut first.starts[1], &mut second.starts[0]);
    }
}

/// Turns every two steps of four outputs into both steps of the first two outputs, and both of the last two.
#[inline(always)]
pub fn pair_outputs(codes: [int32x4_t; STEPS]) -> [int32x4_t; STEPS] {
    from_fn(|index| {
        let (even, odd) = (codes[index & !1], codes[index | 1]);
        // SAFETY: the instructions are NEON's.
        unsafe { if index % 2 == 0 { vzip1q_s32(even, odd) } else { vzip2q_s32(even, odd) } }
    })
}

#[inline(always)]
pub fn add_block<'a, I: Instructions, const QUANT: usize, W: Weights<'a, Arm<I>, QUANT>, const ROWS: usize>(
    dot: Arm<I>,
    weights: W,
    inputs: &[InputBlock; ROWS],
    sums: &mut [[float32x4_t; 2]; ROWS],
) {
    Outputs::<I, W, QUANT, 0>::new(dot, weights).add(inputs, sums);
    Outputs::<I, W, QUANT, 1>::new(dot, weights).add(inputs, sums);
}

/// Makes the compiler finish `value` here, and begin no later load before. Left to itself, it loads the inputs of all
/// rows first, keeps them for the second vector and scales all sums last, for which the registers do not suffice.
#[inline(always)]
fn finished<T: Pod>(value: T) -> T {
    let mut bits: int32x4_t = bytemuck::cast(value);
    // SAFETY: there is no instruction.
    unsafe { asm!("/* {:v} */", inout(vreg) bits, options(nostack, preserves_flags)) };
    bytemuck::cast(bits)
}

/// One vector of a block's outputs.
struct Outputs<I, W, const QUANT: usize, const VECTOR: usize> {
    dot: Arm<I>,
    weights: W,
    scales: float32x4_t,
    offsets: [float32x4_t; 2],
    factors: [int32x4_t; 2],
}

impl<'a, I: Instructions, W: Weights<'a, Arm<I>, QUANT>, const QUANT: usize, const VECTOR: usize>
    Outputs<I, W, QUANT, VECTOR>
{
    const QUANT: Quant = Quant::ALL[QUANT];
    /// Whether each row loads its scales again. Those of halves need the registers, and unpacked ones cost only a load.
    const RELOADS_SCALES: bool = !W::STREAMED && Self::QUANT.scaling().has_halves();

    #[inline(always)]
    fn new(dot: Arm<I>, weights: W) -> Self {
        let (scaling, zero) = (Self::QUANT.scaling(), Neon.splat(0.0));
        let mut outputs = Self { dot, weights, scales: zero, offsets: [zero; 2], factors: [dot.splat(0); 2] };
        if !Self::RELOADS_SCALES {
            outputs.scales = finished(weights.scales(dot, VECTOR));
            for offset in 0..scaling.offsets() {
                outputs.offsets[offset] = finished(weights.offsets(dot, offset, VECTOR));
            }
        }
        if scaling.has_halves() {
            outputs.factors = [finished(weights.factors(dot, 0, VECTOR)), finished(weights.factors(dot, 1, VECTOR))];
        }
        outputs
    }

    #[inline(always)]
    fn add<const ROWS: usize>(&self, inputs: &[InputBlock; ROWS], sums: &mut [[float32x4_t; 2]; ROWS]) {
        // Written out, since each step unpacks its codes in another way.
        macro_rules! steps {
            ($($step:literal)+) => { [$(self.weights.codes(self.dot, $step, VECTOR)),+] };
        }
        let codes = steps!(0 1 2 3 4 5 6 7);

        let paired_rows = const { if pairs_rows::<I>(ROWS) { ROWS / 2 * 2 } else { 0 } };
        for row in paired_rows..ROWS {
            self.add_scaled(self.row_total(&codes, &inputs[row]), &inputs[row], &mut sums[row][VECTOR]);
        }
        let codes = if W::STREAMED { pair_outputs(codes) } else { codes };
        for (pair, inputs) in inputs[..paired_rows].as_chunks().0.iter().enumerate() {
            let totals = self.pair_totals(&codes, inputs);
            for row in 0..2 {
                self.add_scaled(totals[row], &inputs[row], &mut sums[2 * pair + row][VECTOR]);
            }
        }
    }

    /// One row's integer sums.
    #[inline(always)]
    fn row_total(&self, codes: &[int32x4_t; STEPS], input: &InputBlock) -> int32x4_t {
        let (dot, wide) = (self.dot, Self::QUANT.level_bits() == 8);
        let (codes, steps) = (codes.as_chunks::<HALF>().0, input.steps.as_chunks().0);
        let start = |run: usize| dot.splat(if has_starts(Self::QUANT) { input.starts[run] } else { 0 });
        if !Self::QUANT.scaling().has_halves() {
            return dot.0.add_run(start(0), codes, steps, wide);
        }
        let first = finished(dot.widen_times(dot.0.add_run(start(0), &codes[..1], &steps[..1], wide), self.factors[0]));
        dot.add(first, dot.widen_times(dot.0.add_run(start(1), &codes[1..], &steps[1..], wide), self.factors[1]))
    }

    /// The integer sums of two interleaved rows, for paired outputs.
    #[inline(always)]
    fn pair_totals(&self, codes: &[int32x4_t; STEPS], halves: &[InputBlock; 2]) -> [int32x4_t; 2] {
        let (dot, codes) = (self.dot, codes.as_chunks::<HALF>().0);
        let start = |run: usize| {
            let both: u64 = if has_starts(Self::QUANT) { bytemuck::cast(halves[run].starts) } else { 0 };
            // SAFETY: the instruction is NEON's.
            [unsafe { vreinterpretq_s32_u64(vdupq_n_u64(both)) }; 2]
        };
        // The lanes of a sum take turns between the rows.
        // SAFETY: the instructions are NEON's.
        let by_row = |[low, high]: [int32x4_t; 2]| unsafe { [vuzp1q_s32(low, high), vuzp2q_s32(low, high)] };
        let first = dot.0.add_half_of_pair(start(0), &codes[0], &halves[0].steps);
        if !Self::QUANT.scaling().has_halves() {
            return by_row(dot.0.add_half_of_pair(first, &codes[1], &halves[1].steps));
        }
        let first = by_row(first).map(|sums| finished(dot.widen_times(sums, self.factors[0])));
        let second = by_row(dot.0.add_half_of_pair(start(1), &codes[1], &halves[1].steps));
        from_fn(|row| dot.add(first[row], dot.widen_times(second[row], self.factors[1])))
    }

    /// Adds a row's integer `total` to its `sum`, with the operations that x86 takes and in their order.
    #[inline(always)]
    fn add_scaled(&self, total: int32x4_t, input: &InputBlock, sum: &mut float32x4_t) {
        let (dot, weights, scaling) = (self.dot, self.weights, Self::QUANT.scaling());
        let scales = if Self::RELOADS_SCALES { weights.scales(dot, VECTOR) } else { self.scales };
        *sum = Neon.mul_add(dot.to_float(total), Neon.mul(scales, Neon.splat(input.scale)), *sum);
        for offset in 0..scaling.offsets() {
            let offsets =
                if Self::RELOADS_SCALES { weights.offsets(dot, offset, VECTOR) } else { self.offsets[offset] };
            *sum = Neon.mul_add(offsets, Neon.splat(input.sum_for_offset(scaling, offset)), *sum);
        }
        *sum = finished(*sum);
    }
}
