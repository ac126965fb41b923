//! The three ways in which Arm processors multiply bytes. All take both sides as signed.
//!
//! Rust has no stable intrinsics for `sdot` and `smmla`. No assembly here is marked pure, so the compiler keeps its
//! order and does not take it out of the loop that measures it.

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};

use crate::cpu::quant::block_layout::STEPS;
use crate::cpu::quant::inputs::HALF;

/// Holding a value proves that the processor has the instructions.
pub trait Instructions: Copy + Send + Sync + 'static {
    const EXTENSION: Option<&'static str>;
    /// The most rows whose sums for two vectors of outputs fit in the registers beside one vector's codes for a block.
    const TILE_ROWS: usize;
    /// Whether it has [`add_half_of_pair`](Self::add_half_of_pair).
    const PAIRS_ROWS: bool = false;

    /// Calls `f`, compiled for these instructions.
    fn vectorize<R>(self, f: impl FnOnce() -> R) -> R;

    /// Adds the products of one or both halves of a block to `start`, for one row and four outputs. `wide` says
    /// whether the codes may take all of their 8 bits.
    fn add_run(self, start: int32x4_t, codes: &[[int32x4_t; HALF]], inputs: &[[u32; HALF]], wide: bool) -> int32x4_t;

    /// Adds the products of half a block for two rows and four outputs. See [`block`](super::block) for the order of
    /// the operands.
    fn add_half_of_pair(self, _sums: [int32x4_t; 2], _codes: &[int32x4_t; HALF], _: &[u32; STEPS]) -> [int32x4_t; 2] {
        unreachable!("these instructions take one row at a time")
    }

    /// One round of its fastest multiplication, for measuring it. The result means nothing.
    fn accumulate(self, sums: int32x4_t, weights: int32x4_t, inputs: int32x4_t) -> int32x4_t;
}

/// NEON alone, which multiplies bytes into sums of 16 bits.
#[derive(Clone, Copy)]
pub struct Widening;

impl Instructions for Widening {
    const EXTENSION: Option<&'static str> = None;
    /// More would save little, since the multiplications outweigh the unpacking.
    const TILE_ROWS: usize = 4;

    #[inline(always)]
    fn vectorize<R>(self, f: impl FnOnce() -> R) -> R {
        f()
    }

    /// A sum of 16 bits takes one byte of each step. That is less than a run of AVX2, which the
    /// [inputs](crate::cpu::quant::inputs) are rounded to fit.
    #[inline(always)]
    fn add_run(self, start: int32x4_t, codes: &[[int32x4_t; HALF]], inputs: &[[u32; HALF]], wide: bool) -> int32x4_t {
        // SAFETY: the instructions are NEON's.
        unsafe {
            let mut narrow = add_widening(None, &codes[0], &inputs[0]);
            if codes.len() == 2 && !wide {
                narrow = add_widening(Some(narrow), &codes[1], &inputs[1]);
            }
            let mut sums = [vpaddlq_s16(narrow[0]), vpaddlq_s16(narrow[1])];
            if codes.len() == 2 && wide {
                narrow = add_widening(None, &codes[1], &inputs[1]);
                sums = [vpadalq_s16(sums[0], narrow[0]), vpadalq_s16(sums[1], narrow[1])];
            }
            vaddq_s32(start, vpaddq_s32(sums[0], sums[1]))
        }
    }

    #[inline(always)]
    fn accumulate(self, mut sums: int32x4_t, weights: int32x4_t, inputs: int32x4_t) -> int32x4_t {
        // SAFETY: the instructions are NEON's, and touch only these registers.
        unsafe {
            asm!(
                "smlal {sums:v}.8h, {weights:v}.8b, {inputs:v}.8b",
                "smlal2 {sums:v}.8h, {weights:v}.16b, {inputs:v}.16b",
                sums = inout(vreg) sums,
                weights = in(vreg) weights,
                inputs = in(vreg) inputs,
                options(nomem, nostack, preserves_flags),
            );
        }
        sums
    }
}

/// Adds half a block's products to any `sums`, which hold each byte of the first two outputs and of the last two.
#[inline(always)]
fn add_widening(sums: Option<[int16x8_t; 2]>, codes: &[int32x4_t; HALF], inputs: &[u32; HALF]) -> [int16x8_t; 2] {
    // SAFETY: the instruction is NEON's.
    let [mut low, mut high] = sums.unwrap_or(unsafe { [vdupq_n_s16(0); 2] });
    macro_rules! half_block {
        ($first:literal, $direction:ident) => {
            asm!(
                "dup {four:v}.4s, {inputs:v}.s[0]",
                concat!($first, " {low:v}.8h, {0:v}.8b, {four:v}.8b"),
                concat!($first, "2 {high:v}.8h, {0:v}.16b, {four:v}.16b"),
                "dup {four:v}.4s, {inputs:v}.s[1]",
                "smlal {low:v}.8h, {1:v}.8b, {four:v}.8b",
                "smlal2 {high:v}.8h, {1:v}.16b, {four:v}.16b",
                "dup {four:v}.4s, {inputs:v}.s[2]",
                "smlal {low:v}.8h, {2:v}.8b, {four:v}.8b",
                "smlal2 {high:v}.8h, {2:v}.16b, {four:v}.16b",
                "dup {four:v}.4s, {inputs:v}.s[3]",
                "smlal {low:v}.8h, {3:v}.8b, {four:v}.8b",
                "smlal2 {high:v}.8h, {3:v}.16b, {four:v}.16b",
                in(vreg) codes[0],
                in(vreg) codes[1],
                in(vreg) codes[2],
                in(vreg) codes[3],
                low = $direction(vreg) low,
                high = $direction(vreg) high,
                inputs = in(vreg) vld1q_u32(inputs.as_ptr()),
                four = out(vreg) _,
                options(nomem, nostack, preserves_flags),
            )
        };
    }
    // SAFETY: the instructions are NEON's, and touch only these registers.
    unsafe { if sums.is_some() { half_block!("smlal", inout) } else { half_block!("smull", out) } }
    [low, high]
}

/// The dot product of Armv8.2, which adds four products to each lane.
#[derive(Clone, Copy)]
pub struct DotProduct(());

impl DotProduct {
    pub fn detect() -> Option<Self> {
        is_aarch64_feature_detected!("dotprod").then_some(Self(()))
    }
}

impl Instructions for DotProduct {
    const EXTENSION: Option<&'static str> = Some("dotprod");
    const TILE_ROWS: usize = 8;

    #[inline(always)]
    fn vectorize<R>(self, f: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "dotprod")]
        fn call<R>(f: impl FnOnce() -> R) -> R {
            f()
        }
        // SAFETY: `self` proves that the processor has this feature.
        unsafe { call(f) }
    }

    #[inline(always)]
    fn add_run(self, start: int32x4_t, codes: &[[int32x4_t; HALF]], inputs: &[[u32; HALF]], _: bool) -> int32x4_t {
        let mut sums = start;
        for half in 0..codes.len() {
            // SAFETY: `self` proves the instruction, and these touch only their registers.
            unsafe {
                asm!(
                    "sdot {sums:v}.4s, {0:v}.16b, {inputs:v}.4b[0]",
                    "sdot {sums:v}.4s, {1:v}.16b, {inputs:v}.4b[1]",
                    "sdot {sums:v}.4s, {2:v}.16b, {inputs:v}.4b[2]",
                    "sdot {sums:v}.4s, {3:v}.16b, {inputs:v}.4b[3]",
                    in(vreg) codes[half][0],
                    in(vreg) codes[half][1],
                    in(vreg) codes[half][2],
                    in(vreg) codes[half][3],
                    sums = inout(vreg) sums,
                    inputs = in(vreg) vld1q_u32(inputs[half].as_ptr()),
                    options(nomem, nostack, preserves_flags),
                );
            }
        }
        sums
    }

    #[inline(always)]
    fn accumulate(self, mut sums: int32x4_t, weights: int32x4_t, inputs: int32x4_t) -> int32x4_t {
        // SAFETY: `self` proves the instruction, and it touches only these registers.
        unsafe {
            asm!(
                "sdot {:v}.4s, {:v}.16b, {:v}.16b",
                inout(vreg) sums,
                in(vreg) weights,
                in(vreg) inputs,
                options(nomem, nostack, preserves_flags),
            );
        }
        sums
    }
}

/// The matrix product of Armv8.6, which adds eight products to each lane. Single rows take the dot product.
#[derive(Clone, Copy)]
pub struct I8mm(DotProduct);

impl I8mm {
    pub fn detect() -> Option<Self> {
        DotProduct::detect().filter(|_| is_aarch64_feature_detected!("i8mm")).map(Self)
    }
}

impl Instructions for I8mm {
    const EXTENSION: Option<&'static str> = Some("i8mm");
    const TILE_ROWS: usize = 8;
    const PAIRS_ROWS: bool = true;

    #[inline(always)]
    fn vectorize<R>(self, f: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "dotprod,i8mm")]
        fn call<R>(f: impl FnOnce() -> R) -> R {
            f()
        }
        // SAFETY: `self` proves that the processor has these features.
        unsafe { call(f) }
    }

    #[inline(always)]
    fn add_run(self, start: int32x4_t, codes: &[[int32x4_t; HALF]], inputs: &[[u32; HALF]], wide: bool) -> int32x4_t {
        self.0.add_run(start, codes, inputs, wide)
    }

    #[inline(always)]
    fn add_half_of_pair(
        self,
        sums: [int32x4_t; 2],
        codes: &[int32x4_t; HALF],
        inputs: &[u32; STEPS],
    ) -> [int32x4_t; 2] {
        let [mut low, mut high] = sums;
        // SAFETY: `self` proves the instruction, these touch only their registers, and the loads end with `inputs`.
        unsafe {
            asm!(
                "smmla {low:v}.4s, {0:v}.16b, {first:v}.16b",
                "smmla {high:v}.4s, {1:v}.16b, {first:v}.16b",
                "smmla {low:v}.4s, {2:v}.16b, {second:v}.16b",
                "smmla {high:v}.4s, {3:v}.16b, {second:v}.16b",
                in(vreg) codes[0],
                in(vreg) codes[1],
                in(vreg) codes[2],
                in(vreg) codes[3],
                low = inout(vreg) low,
                high = inout(vreg) high,
                first = in(vreg) vld1q_u32(inputs.as_ptr()),
                second = in(vreg) vld1q_u32(inputs[HALF..].as_ptr()),
                options(nomem, nostack, preserves_flags),
            );
        }
        [low, high]
    }

    #[inline(always)]
    fn accumulate(self, mut sums: int32x4_t, weights: int32x4_t, inputs: int32x4_t) -> int32x4_t {
        // SAFETY: `self` proves the instruction, and it touches only these registers.
        unsafe {
            asm!(
                "smmla {:v}.4s, {:v}.16b, {:v}.16b",
                inout(vreg) sums,
                in(vreg) weights,
                in(vreg) inputs,
                options(nomem, nostack, preserves_flags),
            );
        }
        sums
    }
}
