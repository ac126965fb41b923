//! Four lanes in thirty-two registers.

use std::arch::aarch64::*;
use std::arch::asm;
use std::mem::transmute;

use super::{Simd, intrinsics};

/// NEON, which every 64-bit Arm processor has.
#[derive(Clone, Copy)]
pub struct Neon;

impl Simd for Neon {
    type Vector = float32x4_t;
    const LANES: usize = 4;
    const TILE_ROWS: usize = 12;
    const MULTIPLIES_BY_ELEMENT: bool = true;

    #[inline(always)]
    fn vectorize<R>(self, f: impl FnOnce() -> R) -> R {
        f()
    }

    intrinsics! {
        add(a, b) = vaddq_f32;
        sub(a, b) = vsubq_f32;
        mul(a, b) = vmulq_f32;
        div(a, b) = vdivq_f32;
    }

    #[inline(always)]
    fn mul_add(self, a: float32x4_t, b: float32x4_t, c: float32x4_t) -> float32x4_t {
        // SAFETY: the instruction is NEON's.
        unsafe { vfmaq_f32(c, a, b) }
    }

    /// Neither `fmax` nor `fmaxnm` gives `b` for a NaN on both sides.
    #[inline(always)]
    fn max(self, a: float32x4_t, b: float32x4_t) -> float32x4_t {
        // SAFETY: the instructions are NEON's.
        unsafe { vbslq_f32(vcgtq_f32(a, b), a, b) }
    }

    #[inline(always)]
    fn min(self, a: float32x4_t, b: float32x4_t) -> float32x4_t {
        // SAFETY: the instructions are NEON's.
        unsafe { vbslq_f32(vcltq_f32(a, b), a, b) }
    }

    #[inline(always)]
    fn splat(self, x: f32) -> float32x4_t {
        // SAFETY: the instruction is NEON's.
        unsafe { vdupq_n_f32(x) }
    }

    #[inline(always)]
    fn load(self, values: &[f32]) -> float32x4_t {
        // SAFETY: the instruction is NEON's, and slicing checks the length.
        unsafe { vld1q_f32(values[..Self::LANES].as_ptr()) }
    }

    #[inline(always)]
    fn load_f16(self, bits: &[u16]) -> float32x4_t {
        // SAFETY: the instructions are NEON's, slicing checks the length, and any bits are a valid vector.
        unsafe { vcvt_f32_f16(transmute::<uint16x4_t, float16x4_t>(vld1_u16(bits[..Self::LANES].as_ptr()))) }
    }

    /// Each byte goes to the top of its lane, and is converted as a fixed-point number.
    #[inline(always)]
    fn load_i8(self, integers: &[i8]) -> float32x4_t {
        // Indices past the table give zeros.
        const PLACES: [u32; 4] = [0x00FF_FFFF, 0x01FF_FFFF, 0x02FF_FFFF, 0x03FF_FFFF];
        let widened;
        // SAFETY: the instructions are NEON's and touch only these registers, and slicing checks the length.
        unsafe {
            asm!(
                "tbl {widened:v}.16b, {{ {bytes:v}.16b }}, {places:v}.16b",
                "scvtf {widened:v}.4s, {widened:v}.4s, #24",
                widened = lateout(vreg) widened,
                bytes = in(vreg) integers[..Self::LANES].as_ptr().cast::<f32>().read_unaligned(),
                places = in(vreg) vld1q_u32(PLACES.as_ptr()),
                options(pure, nomem, nostack, preserves_flags),
            );
        }
        widened
    }

    #[inline(always)]
    fn store(self, x: float32x4_t, out: &mut [f32]) {
        // SAFETY: the instruction is NEON's, and slicing checks the length.
        unsafe { vst1q_f32(out[..Self::LANES].as_mut_ptr(), x) }
    }

    #[inline(always)]
    fn shift_left(self, x: float32x4_t, bits: u32) -> float32x4_t {
        // SAFETY: the instructions are NEON's.
        unsafe { vreinterpretq_f32_u32(vshlq_u32(vreinterpretq_u32_f32(x), vdupq_n_s32(bits as i32))) }
    }

    #[inline(always)]
    fn high_half(self, x: float32x4_t) -> float32x4_t {
        // SAFETY: the instructions are NEON's.
        unsafe { vreinterpretq_f32_u32(vandq_u32(vreinterpretq_u32_f32(x), vdupq_n_u32(!0xFFFF))) }
    }

    #[inline(always)]
    fn sum_lanes(self, x: float32x4_t) -> f32 {
        // SAFETY: the instructions are NEON's.
        unsafe { vpadds_f32(vadd_f32(vget_low_f32(x), vget_high_f32(x))) }
    }

    #[inline(always)]
    fn max_lane(self, x: float32x4_t) -> f32 {
        // SAFETY: the instruction is NEON's.
        unsafe { vmaxnmvq_f32(x) }
    }

    /// Given intrinsics, the compiler loads many rows' inputs early and keeps sums on the stack to make space.
    #[inline(always)]
    fn add_two_steps(
        self,
        [[first_low, first_high], [second_low, second_high]]: [[float32x4_t; 2]; 2],
        inputs: &[f32; 2],
        [mut low, mut high]: [float32x4_t; 2],
    ) -> [float32x4_t; 2] {
        // SAFETY: the instructions are NEON's, and touch only these registers.
        unsafe {
            asm!(
                "fmla {low:v}.4s, {first_low:v}.4s, {inputs:v}.s[0]",
                "fmla {high:v}.4s, {first_high:v}.4s, {inputs:v}.s[0]",
                "fmla {low:v}.4s, {second_low:v}.4s, {inputs:v}.s[1]",
                "fmla {high:v}.4s, {second_high:v}.4s, {inputs:v}.s[1]",
                low = inout(vreg) low,
                high = inout(vreg) high,
                first_low = in(vreg) first_low,
                first_high = in(vreg) first_high,
                second_low = in(vreg) second_low,
                second_high = in(vreg) second_high,
                inputs = in(vreg) vld1_f32(inputs.as_ptr()),
                options(nomem, nostack, preserves_flags),
            );
        }
        [low, high]
    }
}
