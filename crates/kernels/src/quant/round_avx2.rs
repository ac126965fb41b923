//! Rounds bf16 weights, which most checkpoints hold, to Q8_0 as fast as memory supplies them.

#![allow(unsafe_code)]

use std::arch::x86_64::*;

use super::round::{ROUNDER, inverse};
use super::types::BLOCK;

/// Writes what [`round_to_q8`](super::round_to_q8) does for each block, or returns false if the processor lacks AVX2.
pub fn round_bf16_to_q8(weights: &[u8], out: &mut [u8]) -> bool {
    let is_supported = is_x86_feature_detected!("avx2") && is_x86_feature_detected!("f16c");
    if is_supported {
        // SAFETY: the processor has both features.
        unsafe { round_blocks(weights.as_chunks().0, out.as_chunks_mut().0) };
    }
    is_supported
}

#[target_feature(enable = "avx2,f16c")]
fn round_blocks(blocks: &[[u8; 2 * BLOCK]], out: &mut [[u8; 2 + BLOCK]]) {
    for (block, out) in blocks.iter().zip(out) {
        let [first, second]: [__m256i; 2] = bytemuck::cast(*block);
        // One instruction finds the least of eight, and the largest magnitude has the least complement.
        let complement = |halves| _mm256_andnot_si256(halves, _mm256_set1_epi16(i16::MAX));
        let least = _mm256_min_epu16(complement(first), complement(second));
        let least =
            _mm_minpos_epu16(_mm_min_epu16(_mm256_castsi256_si128(least), _mm256_extracti128_si256::<1>(least)));
        let scale = f32::from_bits((!_mm_cvtsi128_si32(least) as u32 & 0x7FFF) << 16) / 127.0;
        let half = _mm_cvtsi128_si32(_mm_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(_mm_set_ss(scale))) as u16;
        out[..2].copy_from_slice(&half.to_le_bytes());

        let inverse = _mm256_set1_ps(inverse(scale));
        let code = |weights| {
            let rounded = _mm256_add_ps(_mm256_mul_ps(_mm256_castsi256_ps(weights), inverse), _mm256_set1_ps(ROUNDER));
            _mm256_and_si256(_mm256_castps_si256(rounded), _mm256_set1_epi32(0xFF))
        };
        let codes = |halves| {
            let (even, odd) = (_mm256_slli_epi32::<16>(halves), _mm256_and_si256(halves, _mm256_set1_epi32(!0xFFFF)));
            _mm256_or_si256(code(even), _mm256_slli_epi32::<16>(code(odd)))
        };
        let bytes = _mm256_permute4x64_epi64::<0b11_01_10_00>(_mm256_packus_epi16(codes(first), codes(second)));
        out[2..].copy_from_slice(bytemuck::bytes_of(&bytes));
    }
}
