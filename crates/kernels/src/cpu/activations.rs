//! Activation functions, vectorized. None calls the C library, whose results differ from one machine to the next.
//! [`Kernel`](super::kernel::Kernel) documents the loops.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, LOG2_E};

use super::simd::{MAX_LANES, Simd};
use crate::Gating;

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
pub fn apply_gelu<S: Simd>(simd: S, sums: &mut [f32]) {
    for vector in sums.chunks_exact_mut(S::LANES) {
        simd.store(gelu(simd, simd.load(vector)), vector);
    }
}

/// `x / (1 + 2^power)`, which is `x` times a sigmoid.
#[inline(always)]
pub fn times_sigmoid<S: Simd>(simd: S, x: S::Vector, power: S::Vector) -> S::Vector {
    simd.div(x, simd.add(simd.splat(1.0), simd.exp2(simd.min(simd.splat(128.0), power))))
}

#[inline(always)]
pub fn silu<S: Simd>(simd: S, x: S::Vector) -> S::Vector {
    times_sigmoid(simd, x, simd.mul(x, simd.splat(-LOG2_E)))
}

/// Keeps a NaN.
#[inline(always)]
fn clamp<S: Simd>(simd: S, x: S::Vector, limit: f32) -> S::Vector {
    simd.max(simd.splat(-limit), simd.min(simd.splat(limit), x))
}

#[inline(always)]
fn gated<S: Simd>(simd: S, gating: Gating, gate: S::Vector, up: S::Vector) -> S::Vector {
    match gating {
        Gating::Silu => simd.mul(silu(simd, gate), up),
        Gating::Relu => simd.mul(simd.max(simd.splat(0.0), gate), up),
        Gating::Gelu => simd.mul(gelu(simd, gate), up),
        Gating::GeluTanh => {
            const SLOPE: f32 = -2.0 * FRAC_1_SQRT_2 * FRAC_2_SQRT_PI * LOG2_E;
            let slope = simd.mul_add(simd.mul(gate, gate), simd.splat(0.044715 * SLOPE), simd.splat(SLOPE));
            simd.mul(times_sigmoid(simd, gate, simd.mul(gate, slope)), up)
        }
        Gating::ClampedSwiglu { alpha, limit } => {
            let gate = simd.min(simd.splat(limit), gate);
            let activated = times_sigmoid(simd, gate, simd.mul(gate, simd.splat(-alpha * LOG2_E)));
            simd.mul(activated, simd.add(clamp(simd, up, limit), simd.splat(1.0)))
        }
    }
}

#[inline(always)]
pub fn gate<S: Simd>(simd: S, gating: Gating, sums: &mut [f32]) {
    // A call has only a few vectors, so each gating gets a loop that loads no other's constants.
    match gating {
        Gating::Silu => gate_panels(simd, Gating::Silu, sums),
        Gating::Relu => gate_panels(simd, Gating::Relu, sums),
        Gating::Gelu => gate_panels(simd, Gating::Gelu, sums),
        Gating::GeluTanh => gate_panels(simd, Gating::GeluTanh, sums),
        Gating::ClampedSwiglu { .. } => gate_panels(simd, gating, sums),
    }
}

#[inline(always)]
fn gate_panels<S: Simd>(simd: S, gating: Gating, sums: &mut [f32]) {
    for panel in 0..sums.len() / (2 * S::LANES) {
        let (gate, up) = (simd.load(&sums[2 * panel * S::LANES..]), simd.load(&sums[(2 * panel + 1) * S::LANES..]));
        simd.store(gated(simd, gating, gate, up), &mut sums[panel * S::LANES..]);
    }
}

/// Five terms of Lambert's continued fraction give the tanh of an eighth of `x`, whose argument is then doubled three
/// times. Unlike a quotient of exponentials, this keeps its relative precision near zero.
#[inline(always)]
fn tanh<S: Simd>(simd: S, x: S::Vector) -> S::Vector {
    // From 10 on, the result rounds to 1.
    let (y, one) = (simd.mul(clamp(simd, x, 10.0), simd.splat(0.125)), simd.splat(1.0));
    let square = simd.mul(y, y);
    let odd = simd.mul_add(square, simd.splat(1.0 / 945.0), simd.splat(1.0 / 9.0));
    let even = simd.mul_add(square, simd.splat(1.0 / 63.0), simd.splat(4.0 / 9.0));
    let (mut top, mut bottom) = (simd.mul(y, simd.mul_add(odd, square, one)), simd.mul_add(even, square, one));
    for _ in 0..3 {
        (top, bottom) = (simd.mul(simd.add(top, top), bottom), simd.mul_add(top, top, simd.mul(bottom, bottom)));
    }
    clamp(simd, simd.div(top, bottom), 1.0)
}

/// Replaces each of any number of values by what `function` makes of it.
#[inline(always)]
fn map<S: Simd>(simd: S, values: &mut [f32], function: impl Fn(S::Vector) -> S::Vector) {
    let mut vectors = values.chunks_exact_mut(S::LANES);
    for vector in &mut vectors {
        simd.store(function(simd.load(vector)), vector);
    }
    let (rest, mut last) = (vectors.into_remainder(), [0.0; MAX_LANES]);
    if !rest.is_empty() {
        simd.store(function(simd.load_padded(rest)), &mut last);
        rest.copy_from_slice(&last[..rest.len()]);
    }
}

#[inline(always)]
pub fn soft_cap<S: Simd>(simd: S, x: &mut [f32], cap: f32) {
    let cap = simd.splat(cap);
    map(
        simd,
        x,
        #[inline(always)]
        |x| simd.mul(cap, tanh(simd, simd.div(x, cap))),
    );
}

#[inline(always)]
pub fn sigmoid<S: Simd>(simd: S, x: &mut [f32]) {
    map(
        simd,
        x,
        #[inline(always)]
        |x| times_sigmoid(simd, simd.splat(1.0), simd.mul(x, simd.splat(-LOG2_E))),
    );
}

#[inline(always)]
pub fn squared_relu<S: Simd>(simd: S, x: &mut [f32]) {
    map(
        simd,
        x,
        #[inline(always)]
        |x| gated(simd, Gating::Relu, x, x),
    );
}
