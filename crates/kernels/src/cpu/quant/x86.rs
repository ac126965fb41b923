//! [`Dot`] with AVX2 and with AVX-512 VNNI.

use std::arch::asm;
use std::arch::x86_64::*;
use std::array::from_fn;

use super::block_layout::{Steps, input_at};
use super::dot::{Dot, Vector, operations};
use super::inputs::Rounded;
use super::x86_rounding::{round, round_four};
use crate::cpu::simd::{Avx2, Avx512};
use crate::quant::BLOCK;

impl Dot for Avx2 {
    type Simd = Self;
    type Words = __m256i;
    const TILE_ROWS: usize = 4;
    const NARROW: bool = true;

    #[inline(always)]
    fn simd(self) -> Self {
        self
    }

    operations! {
        fn round(values: &[f32; BLOCK], for_bytes: bool) -> Rounded { round(values, for_bytes) }
        fn order_codes(codes: [u8; BLOCK]) -> Steps { order_codes(codes) }
        fn splat(word: u32) -> __m256i { _mm256_set1_epi32(word as i32) }
        fn load(bytes: &[u8]) -> __m256i { _mm256_loadu_si256(bytes[..32].as_ptr().cast()) }
        fn store(x: __m256i, out: &mut [u8]) { _mm256_storeu_si256(out[..32].as_mut_ptr().cast(), x) }
        fn load_signed(bytes: &[u8]) -> __m256i { _mm256_cvtepi8_epi32(_mm_loadl_epi64(bytes[..8].as_ptr().cast())) }
        fn load_powers(bytes: &[u8]) -> Vector<Self> {
            let exponents = _mm_subs_epu8(_mm_loadl_epi64(bytes[..8].as_ptr().cast()), _mm_set1_epi8(1));
            _mm256_castsi256_ps(_mm256_slli_epi32::<23>(_mm256_cvtepu8_epi32(exponents)))
        }
        fn look_up(table: &[u8; 16], codes: __m256i) -> __m256i {
            _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128(table.as_ptr().cast())), codes)
        }
        fn and(a: __m256i, b: __m256i) -> __m256i { _mm256_and_si256(a, b) }
        fn or(a: __m256i, b: __m256i) -> __m256i { _mm256_or_si256(a, b) }
        fn shift_right(x: __m256i, bits: u32) -> __m256i { _mm256_srlv_epi32(x, _mm256_set1_epi32(bits as i32)) }
        fn add(a: __m256i, b: __m256i) -> __m256i { _mm256_add_epi32(a, b) }
        fn to_float(x: __m256i) -> Vector<Self> { _mm256_cvtepi32_ps(x) }
        fn accumulate(partial: __m256i, weights: __m256i, inputs: __m256i) -> __m256i {
            accumulate_in_order(partial, weights, inputs)
        }
        fn begin(weights: __m256i, inputs: __m256i) -> __m256i { _mm256_maddubs_epi16(weights, inputs) }
        fn widen(partial: __m256i) -> __m256i { _mm256_madd_epi16(partial, _mm256_set1_epi16(1)) }
        fn load_factors(bytes: &[u8]) -> __m256i {
            let factors = _mm_loadl_epi64(bytes[..8].as_ptr().cast());
            _mm256_cvtepi8_epi16(_mm_unpacklo_epi8(factors, factors))
        }
        fn widen_times(partial: __m256i, factors: __m256i) -> __m256i { _mm256_madd_epi16(partial, factors) }
    }
}

/// Given intrinsics, the compiler regroups a tile's additions and then keeps half of its products on the stack.
#[target_feature(enable = "avx2")]
#[inline]
fn accumulate_in_order(partial: __m256i, weights: __m256i, inputs: __m256i) -> __m256i {
    let sum;
    // SAFETY: the instructions are AVX2's, and touch only these registers.
    unsafe {
        asm!(
            "vpmaddubsw {pairs}, {weights}, {inputs}",
            "vpaddw {sum}, {partial}, {pairs}",
            sum = lateout(ymm_reg) sum,
            partial = in(ymm_reg) partial,
            weights = in(ymm_reg) weights,
            inputs = in(ymm_reg) inputs,
            pairs = out(ymm_reg) _,
            options(nomem, nostack, preserves_flags),
        );
    }
    sum
}

/// One shuffle, where the compiler would move each byte by itself and double the time that a model takes to load.
///
/// # Safety
/// The processor has AVX2.
#[inline(always)]
unsafe fn order_codes(codes: [u8; BLOCK]) -> Steps {
    // The shuffle ignores the bit that tells the halves apart, and no code leaves its half.
    let sources: [u8; BLOCK] = from_fn(|index| input_at(index / 4, index % 4) as u8);
    // SAFETY: the caller's promise.
    bytemuck::cast(unsafe { _mm256_shuffle_epi8(bytemuck::cast(codes), bytemuck::cast(sources)) })
}

/// The integer dot product and the byte shuffle of AVX-512. Holding a value proves that the processor has them.
#[derive(Clone, Copy)]
pub struct Vnni(Avx512);

impl Vnni {
    pub fn detect() -> Option<Self> {
        let has_both = is_x86_feature_detected!("avx512vnni") && is_x86_feature_detected!("avx512bw");
        Avx512::detect().filter(|_| has_both).map(Self)
    }
}

impl Dot for Vnni {
    type Simd = Avx512;
    type Words = __m512i;
    const TILE_ROWS: usize = 6;
    const NARROW: bool = false;

    #[inline(always)]
    fn simd(self) -> Avx512 {
        self.0
    }

    #[inline(always)]
    fn vectorize<R>(self, f: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx512f,avx512bw,avx512vnni")]
        fn call<R>(f: impl FnOnce() -> R) -> R {
            f()
        }
        // SAFETY: `self` proves that the processor has these features.
        unsafe { call(f) }
    }

    operations! {
        fn round_four(blocks: &[[f32; BLOCK]; 4], for_bytes: bool) -> [Rounded; 4] { round_four(blocks, for_bytes) }
        fn order_codes(codes: [u8; BLOCK]) -> Steps { order_codes(codes) }
        fn splat(word: u32) -> __m512i { _mm512_set1_epi32(word as i32) }
        fn load(bytes: &[u8]) -> __m512i { _mm512_loadu_si512(bytes[..64].as_ptr().cast()) }
        fn store(x: __m512i, out: &mut [u8]) { _mm512_storeu_si512(out[..64].as_mut_ptr().cast(), x) }
        fn load_signed(bytes: &[u8]) -> __m512i { _mm512_cvtepi8_epi32(_mm_loadu_si128(bytes[..16].as_ptr().cast())) }
        fn load_powers(bytes: &[u8]) -> Vector<Self> {
            let exponents = _mm_subs_epu8(_mm_loadu_si128(bytes[..16].as_ptr().cast()), _mm_set1_epi8(1));
            _mm512_castsi512_ps(_mm512_slli_epi32::<23>(_mm512_cvtepu8_epi32(exponents)))
        }
        fn look_up(table: &[u8; 16], codes: __m512i) -> __m512i {
            _mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128(table.as_ptr().cast())), codes)
        }
        fn and(a: __m512i, b: __m512i) -> __m512i { _mm512_and_si512(a, b) }
        fn or(a: __m512i, b: __m512i) -> __m512i { _mm512_or_si512(a, b) }
        fn shift_right(x: __m512i, bits: u32) -> __m512i { _mm512_srlv_epi32(x, _mm512_set1_epi32(bits as i32)) }
        fn add(a: __m512i, b: __m512i) -> __m512i { _mm512_add_epi32(a, b) }
        fn to_float(x: __m512i) -> Vector<Self> { _mm512_cvtepi32_ps(x) }
        fn accumulate(partial: __m512i, weights: __m512i, inputs: __m512i) -> __m512i {
            _mm512_dpbusd_epi32(partial, weights, inputs)
        }
        fn widen_times(partial: __m512i, factors: __m512i) -> __m512i { _mm512_mullo_epi32(partial, factors) }
    }
}
