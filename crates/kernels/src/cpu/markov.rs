//! The inner loop of a drafter's Markov head.

use super::simd::{Simd, prefetch};

/// The columns whose sums stay in registers.
pub const PANEL: usize = 64;
/// For each element of the rank, a panel has this many words. Word `i` holds the columns `i` and `i + WORDS`.
pub const WORDS: usize = PANEL / 2;

/// The dot products of `embedding` with a panel's columns. A product of two bf16 is exact, fused or not.
#[inline(always)]
pub fn biases<S: Simd>(simd: S, panel: &[f32], embedding: &[f32], out: &mut [f32]) {
    let mut sums = [[simd.splat(0.0); 2]; WORDS / 4];
    let sums = &mut sums[..WORDS / S::LANES];
    for (words, &element) in panel.chunks_exact(WORDS).zip(embedding) {
        for line in [0, WORDS / 2] {
            prefetch(words.as_ptr().wrapping_add(16 * WORDS + line).cast());
        }
        let element = simd.splat(element);
        for ([low, high], words) in sums.iter_mut().zip(words.chunks_exact(S::LANES)) {
            let pairs = simd.load(words);
            *low = simd.mul_add(element, simd.shift_left(pairs, 16), *low);
            *high = simd.mul_add(element, simd.high_half(pairs), *high);
        }
    }
    for (index, &[low, high]) in sums.iter().enumerate() {
        simd.store(low, &mut out[index * S::LANES..]);
        simd.store(high, &mut out[WORDS + index * S::LANES..]);
    }
}
