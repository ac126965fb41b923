//! [`Dot`] on Arm: with NEON alone, with the dot product, and with the matrix product of i8mm.

mod block;
mod instructions;
mod round;

use std::arch::aarch64::*;
use std::arch::asm;
use std::array::from_fn;

pub use instructions::{DotProduct, I8mm, Instructions, Widening};

use super::block_layout::{STEPS, Steps, input_at};
use super::dot::{Dot, Vector, operations};
use super::inputs::{InputBlock, Rounded};
use super::weights::Weights;
use crate::cpu::simd::Neon;
use crate::quant::{BLOCK, Quant};

/// The integer kernels with these [`Instructions`].
#[derive(Clone, Copy)]
pub struct Arm<I>(pub I);

impl<I: Instructions> Dot for Arm<I> {
    type Simd = Neon;
    type Words = int32x4_t;
    const TILE_ROWS: usize = I::TILE_ROWS;
    const NARROW: bool = false;
    const SIGNED: bool = true;
    const LANE_PRODUCTS: usize = if I::PAIRS_ROWS { 8 } else { 4 };
    const EXTENSION: Option<&'static str> = I::EXTENSION;

    #[inline(always)]
    fn simd(self) -> Neon {
        Neon
    }

    #[inline(always)]
    fn vectorize<R>(self, f: impl FnOnce() -> R) -> R {
        self.0.vectorize(f)
    }

    #[inline(always)]
    fn round(self, values: &[f32; BLOCK], for_bytes: bool) -> Rounded {
        round::round(values, for_bytes)
    }

    #[inline(always)]
    fn arrange_inputs(self, quant: Quant, tile: &mut [InputBlock], rows: usize) {
        if block::pairs_rows::<I>(rows) {
            let pairs = tile.chunks_exact_mut(rows).flat_map(|block| block.as_chunks_mut().0);
            pairs.for_each(|pair| block::interleave_rows(quant, pair));
        }
    }

    #[inline(always)]
    fn arrange_unpacked(self, codes: [int32x4_t; STEPS]) -> [int32x4_t; STEPS] {
        if I::PAIRS_ROWS { block::pair_outputs(codes) } else { codes }
    }

    #[inline(always)]
    fn add_block<'a, const QUANT: usize, W: Weights<'a, Self, QUANT>, const ROWS: usize>(
        self,
        weights: W,
        inputs: &[InputBlock; ROWS],
        sums: &mut [[float32x4_t; 2]; ROWS],
    ) {
        block::add_block(self, weights, inputs, sums)
    }

    #[inline(always)]
    fn accumulate(self, partial: int32x4_t, weights: int32x4_t, inputs: int32x4_t) -> int32x4_t {
        self.0.accumulate(partial, weights, inputs)
    }

    operations! {
        fn order_codes(codes: [u8; BLOCK]) -> Steps {
            let sources: [u8; 16] = from_fn(|index| input_at(index / 4, index % 4) as u8);
            let halves: [uint8x16_t; 2] = bytemuck::cast(codes);
            bytemuck::cast(halves.map(|half| vqtbl1q_u8(half, bytemuck::cast(sources))))
        }
        fn splat(word: u32) -> int32x4_t { vdupq_n_s32(word as i32) }
        fn load(bytes: &[u8]) -> int32x4_t { vreinterpretq_s32_u8(vld1q_u8(bytes[..16].as_ptr())) }
        fn store(x: int32x4_t, out: &mut [u8]) { vst1q_u8(out[..16].as_mut_ptr(), vreinterpretq_u8_s32(x)) }
        fn load_signed(bytes: &[u8]) -> int32x4_t {
            // Given intrinsics, the compiler takes five instructions.
            let widened;
            asm!(
                "sxtl {widened:v}.8h, {bytes:v}.8b",
                "sxtl {widened:v}.4s, {widened:v}.4h",
                widened = lateout(vreg) widened,
                bytes = in(vreg) bytemuck::pod_read_unaligned::<f32>(&bytes[..4]),
                options(pure, nomem, nostack, preserves_flags),
            );
            widened
        }
        fn load_powers(bytes: &[u8]) -> Vector<Self> {
            let four = vdup_n_u32(bytemuck::pod_read_unaligned(&bytes[..4]));
            let exponents = vqsub_u8(vreinterpret_u8_u32(four), vdup_n_u8(1));
            vreinterpretq_f32_u32(vshll_n_u16::<16>(vget_low_u16(vshll_n_u8::<7>(exponents))))
        }
        fn look_up(table: &[u8; 16], codes: int32x4_t) -> int32x4_t {
            vreinterpretq_s32_u8(vqtbl1q_u8(vld1q_u8(table.as_ptr()), vreinterpretq_u8_s32(codes)))
        }
        fn and(a: int32x4_t, b: int32x4_t) -> int32x4_t { vandq_s32(a, b) }
        fn or(a: int32x4_t, b: int32x4_t) -> int32x4_t { vorrq_s32(a, b) }
        fn shift_right(x: int32x4_t, bits: u32) -> int32x4_t {
            vreinterpretq_s32_u32(vshlq_u32(vreinterpretq_u32_s32(x), vdupq_n_s32(-(bits as i32))))
        }
        fn code_bits(word: int32x4_t, shift: u32, mask: u32) -> int32x4_t {
            // Shifting bytes, where x86 can only shift words, saves the mask of a byte's top bits.
            let shifted = vshlq_u8(vreinterpretq_u8_s32(word), vdupq_n_s8(-(shift as i8)));
            vreinterpretq_s32_u8(vandq_u8(shifted, vdupq_n_u8(mask as u8)))
        }
        fn add(a: int32x4_t, b: int32x4_t) -> int32x4_t { vaddq_s32(a, b) }
        fn to_float(x: int32x4_t) -> Vector<Self> { vcvtq_f32_s32(x) }
        fn widen_times(partial: int32x4_t, factors: int32x4_t) -> int32x4_t { vmulq_s32(partial, factors) }
    }
}
