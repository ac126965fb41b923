//! The exact GELU, vectorized. [`Kernel`](super::kernel::Kernel) documents the loops.

use std::f32::consts::{FRAC_1_SQRT_2, LOG2_E};

use super::simd::Simd;

/// `max(x, 0) − |x| Φ(−|x|)`, with the tail Φ by Abramowitz and Stegun's 7.1.26, which is within 10⁻⁷.
#[inline(always)]
fn gelu<S: Simd>(simd: S, x: S::Vector) -> S::Vector {
    const STRETCH: f32 = 0.327_591_1 * FRAC_1_SQRT_2;
    const POLYNOMIAL: [f32; 5] = [1.061_405_4, -1.453_152_1, 1.421_413_8, -0.284_496_72, 0.254_829_6];

    let (zero, one) = (simd.splat(0.0), simd.splat(1.0));
    let size = simd.max(simd.sub(zero, x), x);
    let t = simd.div(one, simd.mul_add(size, simd.splat(STRETCH), one));
    let mut sum = simd.splat(POLYNOMIAL[0] / 2.0);
    for &coefficient in &POLYNOMIAL[1..] {
        sum = simd.mul_add(sum, t, simd.splat(coefficient / 2.0));
    }
    let bell = simd.exp2(simd.mul(simd.mul(x, x), simd.splat(-LOG2_E / 2.0)));
    simd.sub(simd.max(zero, x), simd.mul(simd.mul(size, t), simd.mul(sum, bell)))
}

#[inline(always)]
pub fn activate<S: Simd>(simd: S, sums: &mut [f32]) {
    for vector in sums.chunks_exact_mut(S::LANES) {
        simd.store(gelu(simd, simd.load(vector)), vector);
    }
}

#[inline(always)]
pub fn gate<S: Simd>(simd: S, sums: &mut [f32]) {
    for panel in 0..sums.len() / (2 * S::LANES) {
        let (gate, up) = (simd.load(&sums[2 * panel * S::LANES..]), simd.load(&sums[(2 * panel + 1) * S::LANES..]));
        simd.store(simd.mul(gelu(simd, gate), up), &mut sums[panel * S::LANES..]);
    }
}
