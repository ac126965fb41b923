//! Eight lanes in sixteen registers.

use std::arch::asm;
use std::arch::x86_64::*;

use super::{Simd, intrinsics};

/// AVX2 with FMA and F16C.
#[derive(Clone, Copy)]
pub struct Avx2(());

impl Avx2 {
    pub fn detect() -> Option<Self> {
        (is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c"))
            .then_some(Self(()))
    }
}

impl Simd for Avx2 {
    type Vector = __m256;
    const LANES: usize = 8;
    const TILE_ROWS: usize = 6;

    #[inline(always)]
    fn vectorize<R>(self, f: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,fma,f16c")]
        fn call<R>(f: impl FnOnce() -> R) -> R {
            f()
        }
        // SAFETY: `self` proves that the processor has these features.
        unsafe { call(f) }
    }

    intrinsics! {
        add(a, b) = _mm256_add_ps;
        sub(a, b) = _mm256_sub_ps;
        mul(a, b) = _mm256_mul_ps;
        div(a, b) = _mm256_div_ps;
        mul_add(a, b, c) = _mm256_fmadd_ps;
        max(a, b) = _mm256_max_ps;
        min(a, b) = _mm256_min_ps;
    }

    #[inline(always)]
    fn splat(self, x: f32) -> __m256 {
        // SAFETY: `self` proves the instruction.
        unsafe { _mm256_set1_ps(x) }
    }

    #[inline(always)]
    fn load(self, values: &[f32]) -> __m256 {
        // SAFETY: `self` proves the instruction, and slicing checks the length.
        unsafe { _mm256_loadu_ps(values[..Self::LANES].as_ptr()) }
    }

    #[inline(always)]
    fn load_f16(self, bits: &[u16]) -> __m256 {
        // SAFETY: `self` proves the instructions, and slicing checks the length.
        unsafe { _mm256_cvtph_ps(_mm_loadu_si128(bits[..Self::LANES].as_ptr().cast())) }
    }

    #[inline(always)]
    fn load_i8(self, integers: &[i8]) -> __m256 {
        // SAFETY: `self` proves the instructions, and slicing checks the length.
        unsafe { _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64(integers[..Self::LANES].as_ptr().cast()))) }
    }

    #[inline(always)]
    fn store(self, x: __m256, out: &mut [f32]) {
        // SAFETY: `self` proves the instruction, and slicing checks the length.
        unsafe { _mm256_storeu_ps(out[..Self::LANES].as_mut_ptr(), x) }
    }

    #[inline(always)]
    fn shift_left(self, x: __m256, bits: u32) -> __m256 {
        // SAFETY: `self` proves the instructions.
        unsafe { _mm256_castsi256_ps(_mm256_sllv_epi32(_mm256_castps_si256(x), _mm256_set1_epi32(bits as i32))) }
    }

    #[inline(always)]
    fn high_half(self, x: __m256) -> __m256 {
        // SAFETY: `self` proves the instructions.
        unsafe { and(x, _mm256_set1_epi32(!0xFFFF)) }
    }

    #[inline(always)]
    fn sum_lanes(self, x: __m256) -> f32 {
        // SAFETY: `self` proves the instructions.
        unsafe {
            let four = _mm_add_ps(_mm256_castps256_ps128(x), _mm256_extractf128_ps::<1>(x));
            let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
        }
    }

    #[inline(always)]
    fn max_lane(self, x: __m256) -> f32 {
        // SAFETY: `self` proves the instructions.
        unsafe {
            let four = _mm_max_ps(_mm256_castps256_ps128(x), _mm256_extractf128_ps::<1>(x));
            let two = _mm_max_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_max_ss(two, _mm_movehdup_ps(two)))
        }
    }
}

/// Given the intrinsic and a constant, the compiler blends with a zero instead, which it makes anew for every step.
#[target_feature(enable = "avx2")]
#[inline]
fn and(mut x: __m256, mask: __m256i) -> __m256 {
    // SAFETY: the instruction is AVX2's, and touches only these registers.
    unsafe {
        asm!("vpand {0}, {0}, {1}", inout(ymm_reg) x, in(ymm_reg) mask, options(pure, nomem, nostack, preserves_flags))
    };
    x
}
