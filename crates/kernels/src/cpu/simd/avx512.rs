//! Sixteen lanes in thirty-two registers.

use std::arch::x86_64::*;
use std::mem::transmute;

use super::{Simd, intrinsics};

/// AVX-512F.
#[derive(Clone, Copy)]
pub struct Avx512(());

impl Avx512 {
    pub fn detect() -> Option<Self> {
        is_x86_feature_detected!("avx512f").then_some(Self(()))
    }
}

impl Simd for Avx512 {
    type Vector = __m512;
    const LANES: usize = 16;
    const TILE_ROWS: usize = 12;

    #[inline(always)]
    fn vectorize<R>(self, f: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx512f")]
        fn call<R>(f: impl FnOnce() -> R) -> R {
            f()
        }
        // SAFETY: `self` proves that the processor has this feature.
        unsafe { call(f) }
    }

    intrinsics! {
        add(a, b) = _mm512_add_ps;
        sub(a, b) = _mm512_sub_ps;
        mul(a, b) = _mm512_mul_ps;
        div(a, b) = _mm512_div_ps;
        mul_add(a, b, c) = _mm512_fmadd_ps;
        max(a, b) = _mm512_max_ps;
        min(a, b) = _mm512_min_ps;
    }

    #[inline(always)]
    fn splat(self, x: f32) -> __m512 {
        // SAFETY: `self` proves the instruction.
        unsafe { _mm512_set1_ps(x) }
    }

    #[inline(always)]
    fn load(self, values: &[f32]) -> __m512 {
        // SAFETY: `self` proves the instruction, and slicing checks the length.
        unsafe { _mm512_loadu_ps(values[..Self::LANES].as_ptr()) }
    }

    #[inline(always)]
    fn load_f16(self, bits: &[u16]) -> __m512 {
        // SAFETY: `self` proves the instructions, and slicing checks the length.
        unsafe { _mm512_cvtph_ps(_mm256_loadu_si256(bits[..Self::LANES].as_ptr().cast())) }
    }

    #[inline(always)]
    fn load_i8(self, integers: &[i8]) -> __m512 {
        // SAFETY: `self` proves the instructions, and slicing checks the length.
        unsafe { _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128(integers[..Self::LANES].as_ptr().cast()))) }
    }

    #[inline(always)]
    fn store(self, x: __m512, out: &mut [f32]) {
        // SAFETY: `self` proves the instruction, and slicing checks the length.
        unsafe { _mm512_storeu_ps(out[..Self::LANES].as_mut_ptr(), x) }
    }

    #[inline(always)]
    fn shift_left(self, x: __m512, bits: u32) -> __m512 {
        // SAFETY: `self` proves the instructions.
        unsafe { _mm512_castsi512_ps(_mm512_sllv_epi32(_mm512_castps_si512(x), _mm512_set1_epi32(bits as i32))) }
    }

    #[inline(always)]
    fn high_half(self, x: __m512) -> __m512 {
        // SAFETY: `self` proves the instructions.
        unsafe { _mm512_castsi512_ps(_mm512_and_si512(_mm512_castps_si512(x), _mm512_set1_epi32(!0xFFFF))) }
    }

    #[inline(always)]
    fn sum_lanes(self, x: __m512) -> f32 {
        // SAFETY: `self` proves the instructions.
        unsafe { _mm512_reduce_add_ps(x) }
    }

    #[inline(always)]
    fn max_lane(self, x: __m512) -> f32 {
        // SAFETY: `self` proves the instructions.
        unsafe { _mm512_reduce_max_ps(x) }
    }
}

/// The bf16 extension of AVX-512. Holding a value proves that the processor has it.
#[derive(Clone, Copy)]
pub struct Avx512Bf16(Avx512);

impl Avx512Bf16 {
    pub fn detect() -> Option<Self> {
        Avx512::detect()
            .filter(|_| is_x86_feature_detected!("avx512bw") && is_x86_feature_detected!("avx512bf16"))
            .map(Self)
    }

    #[inline(always)]
    pub fn base(self) -> Avx512 {
        self.0
    }

    /// Calls `f`, compiled for this extension.
    #[inline(always)]
    pub fn vectorize<R>(self, f: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx512f,avx512bw,avx512bf16")]
        fn call<R>(f: impl FnOnce() -> R) -> R {
            f()
        }
        // SAFETY: `self` proves that the processor has these features.
        unsafe { call(f) }
    }

    /// Reads each lane of `a` and `b` as two bf16 values, and adds both products to `sum`.
    #[inline(always)]
    pub fn dot_pairs(self, a: __m512, b: __m512, sum: __m512) -> __m512 {
        // SAFETY: `self` proves the instruction, and any bits are a valid vector.
        unsafe { _mm512_dpbf16_ps(sum, transmute::<__m512, __m512bh>(a), transmute::<__m512, __m512bh>(b)) }
    }

    /// Joins two vectors whose values are exact in bf16 into one of pairs.
    #[inline(always)]
    pub fn pair(self, first: __m512, second: __m512) -> __m512 {
        // SAFETY: `self` proves the instructions.
        unsafe {
            let first = _mm512_srli_epi32::<16>(_mm512_castps_si512(first));
            _mm512_castsi512_ps(_mm512_or_si512(first, _mm512_castps_si512(second)))
        }
    }

    /// Rounds each lane to bf16.
    #[inline(always)]
    pub fn narrow(self, x: __m512) -> [u8; 32] {
        // SAFETY: `self` proves the instruction, and any bits are valid bytes.
        unsafe { transmute(_mm512_cvtneps_pbh(x)) }
    }
}
