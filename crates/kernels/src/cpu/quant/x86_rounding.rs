//! Rounds a product's inputs with AVX2 and with AVX-512.

use std::arch::x86_64::*;
use std::mem::transmute;

use super::inputs::{RUN_SHARE, Rounded, TINY};
use crate::quant::BLOCK;

// Shuffles within four lanes, which swap each lane with its neighbour, and each pair with the other.
const NEIGHBOURS: i32 = 0b10_11_00_01;
const PAIRS: i32 = 0b01_00_11_10;

/// [`Rounded::plainly`], with a lane for each step.
///
/// # Safety
/// The processor has AVX2.
#[inline(always)]
pub unsafe fn round(values: &[f32; BLOCK], for_bytes: bool) -> Rounded {
    // SAFETY: the caller's promise, and the loads end at the block's end.
    unsafe {
        let (mut bytes, mut sizes) = ([_mm256_setzero_ps(); 4], [_mm256_setzero_ps(); 4]);
        let (unsigned, mut most) = (_mm256_castsi256_ps(_mm256_set1_epi32(i32::MAX)), _mm256_setzero_si256());
        for byte in 0..4 {
            bytes[byte] = _mm256_loadu2_m128(values.as_ptr().add(BLOCK / 2 + 4 * byte), values.as_ptr().add(4 * byte));
            sizes[byte] = _mm256_and_ps(bytes[byte], unsigned);
            most = _mm256_max_epi32(most, _mm256_castps_si256(sizes[byte]));
        }
        if for_bytes {
            for byte in [0, 2] {
                let pair = _mm256_and_ps(_mm256_add_ps(bytes[byte], bytes[byte + 1]), unsigned);
                let run = _mm256_add_ps(sizes[byte], sizes[byte + 1]);
                let run = _mm256_add_ps(run, _mm256_permute_ps::<NEIGHBOURS>(run));
                let run = _mm256_add_ps(run, _mm256_permute_ps::<PAIRS>(run));
                let run = _mm256_mul_ps(run, _mm256_set1_ps(RUN_SHARE));
                most = _mm256_max_epi32(most, _mm256_max_epi32(_mm256_castps_si256(pair), _mm256_castps_si256(run)));
            }
        }
        let most = _mm_max_epi32(_mm256_castsi256_si128(most), _mm256_extracti128_si256::<1>(most));
        let most = _mm_max_epi32(most, _mm_shuffle_epi32::<PAIRS>(most));
        let largest = _mm_cvtss_f32(_mm_castsi128_ps(_mm_max_epi32(most, _mm_shuffle_epi32::<NEIGHBOURS>(most))));
        let inverse = _mm256_set1_ps(if largest > TINY { 127.0 / largest } else { 0.0 });

        let mut steps = _mm256_setzero_si256();
        for byte in bytes {
            let codes = _mm256_cvtps_epi32(_mm256_mul_ps(byte, inverse));
            steps = _mm256_or_si256(_mm256_srli_epi32::<8>(steps), _mm256_slli_epi32::<24>(codes));
        }
        let sums = _mm256_maddubs_epi16(_mm256_set1_epi8(1), steps);
        let sums = _mm256_add_epi16(sums, _mm256_shuffle_epi32::<NEIGHBOURS>(sums));
        let sums = _mm256_add_epi16(sums, _mm256_shuffle_epi32::<PAIRS>(sums));
        let sums = bytemuck::cast([_mm256_extract_epi32::<0>(sums), _mm256_extract_epi32::<4>(sums)]);
        Rounded { steps: bytemuck::cast(steps), largest, sums }
    }
}

/// [`Rounded::plainly`], with a quarter of each vector for each block, and in it a lane for each step of one half.
///
/// # Safety
/// The processor has AVX-512F and AVX-512BW.
#[inline(always)]
pub unsafe fn round_four(blocks: &[[f32; BLOCK]; 4], for_bytes: bool) -> [Rounded; 4] {
    // SAFETY: the caller's promise, and any bits are a valid vector or number.
    unsafe {
        let [a, b, c, d] = transmute::<[[f32; BLOCK]; 4], [[__m512; 2]; 4]>(*blocks);
        let halves = [transpose_quarters([a[0], b[0], c[0], d[0]]), transpose_quarters([a[1], b[1], c[1], d[1]])];
        let mut most = _mm512_setzero_si512();
        for &[first, second] in halves.as_flattened().as_chunks().0 {
            let sizes = [_mm512_abs_ps(first), _mm512_abs_ps(second)];
            most = _mm512_max_epi32(most, larger(sizes[0], sizes[1]));
            if for_bytes {
                let run = _mm512_add_ps(sizes[0], sizes[1]);
                let run = _mm512_add_ps(run, _mm512_permute_ps::<NEIGHBOURS>(run));
                let run = _mm512_add_ps(run, _mm512_permute_ps::<PAIRS>(run));
                let run = _mm512_mul_ps(run, _mm512_set1_ps(RUN_SHARE));
                most = _mm512_max_epi32(most, larger(_mm512_abs_ps(_mm512_add_ps(first, second)), run));
            }
        }
        let most = _mm512_max_epi32(most, _mm512_shuffle_epi32::<PAIRS>(most));
        let largest = _mm512_castsi512_ps(_mm512_max_epi32(most, _mm512_shuffle_epi32::<NEIGHBOURS>(most)));
        let not_tiny = _mm512_cmp_ps_mask::<_CMP_GT_OQ>(largest, _mm512_set1_ps(TINY));
        let inverse = _mm512_maskz_div_ps(not_tiny, _mm512_set1_ps(127.0), largest);

        let (mut steps, mut sums) = ([_mm512_setzero_si512(); 2], [_mm512_setzero_si512(); 2]);
        for half in 0..2 {
            for byte in halves[half] {
                let codes = _mm512_cvtps_epi32(_mm512_mul_ps(byte, inverse));
                steps[half] = _mm512_or_si512(_mm512_srli_epi32::<8>(steps[half]), _mm512_slli_epi32::<24>(codes));
            }
            let pairs = _mm512_maddubs_epi16(_mm512_set1_epi8(1), steps[half]);
            let pairs = _mm512_add_epi16(pairs, _mm512_shuffle_epi32::<NEIGHBOURS>(pairs));
            sums[half] = _mm512_add_epi16(pairs, _mm512_shuffle_epi32::<PAIRS>(pairs));
        }

        let steps = transmute::<[__m512i; 2], [[[u32; 4]; 4]; 2]>(steps);
        let sums = transmute::<[__m512i; 2], [[[[i16; 2]; 4]; 4]; 2]>(sums);
        let largest = transmute::<__m512, [[f32; 4]; 4]>(largest);
        let mut rounded = [Rounded::default(); 4];
        for (block, rounded) in rounded.iter_mut().enumerate() {
            let steps = bytemuck::cast([steps[0][block], steps[1][block]]);
            *rounded = Rounded { steps, largest: largest[block][0], sums: [sums[0][block][0], sums[1][block][0]] };
        }
        rounded
    }
}

/// The bits of the larger of two magnitudes, with NaN above all.
#[target_feature(enable = "avx512f")]
#[inline]
fn larger(a: __m512, b: __m512) -> __m512i {
    _mm512_max_epi32(_mm512_castps_si512(a), _mm512_castps_si512(b))
}

/// Gives a vector for each quarter, which has that quarter of each of the four.
#[target_feature(enable = "avx512f")]
#[inline]
fn transpose_quarters([a, b, c, d]: [__m512; 4]) -> [__m512; 4] {
    const LOW: i32 = 0b01_00_01_00;
    const HIGH: i32 = 0b11_10_11_10;
    const EVEN: i32 = 0b10_00_10_00;
    const ODD: i32 = 0b11_01_11_01;
    let low = [_mm512_shuffle_f32x4::<LOW>(a, b), _mm512_shuffle_f32x4::<LOW>(c, d)];
    let high = [_mm512_shuffle_f32x4::<HIGH>(a, b), _mm512_shuffle_f32x4::<HIGH>(c, d)];
    [
        _mm512_shuffle_f32x4::<EVEN>(low[0], low[1]),
        _mm512_shuffle_f32x4::<ODD>(low[0], low[1]),
        _mm512_shuffle_f32x4::<EVEN>(high[0], high[1]),
        _mm512_shuffle_f32x4::<ODD>(high[0], high[1]),
    ]
}
