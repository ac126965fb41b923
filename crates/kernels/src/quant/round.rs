//! Rounds weights to blocks. Only plain arithmetic in a fixed order is used, so every machine makes the same bytes.

use std::array::from_fn;

use half::f16;

use super::types::BLOCK;

/// The codes that a block's largest weight is tried at. The first is what llama.cpp always uses.
const PEAK_CODES: [f32; 8] = [-8.0, -8.6, -8.3, -7.7, -7.4, -7.1, -6.8, 7.0];

/// Adding this to a small number leaves the nearest integer in the low bits.
pub const ROUNDER: f32 = (3 << 22) as f32;

/// The same bytes as llama.cpp's Q8_0, except that ties go to the even code.
pub fn round_to_q8(weights: &[f32; BLOCK], out: &mut [u8]) {
    let scale = largest(weights) / 127.0;
    let inverse = inverse(scale);
    out[..2].copy_from_slice(&f16::from_f32(scale).to_le_bytes());
    out[2..].copy_from_slice(&weights.map(|weight| nearest(weight * inverse) as u8));
}

/// Q4_0, with the scale that leaves the least error among a few. Large weights count for more.
pub fn round_to_q4(weights: &[f32; BLOCK], out: &mut [u8]) {
    let largest = largest(weights);
    let peak =
        if weights.iter().fold(false, |found, &weight| found | (weight == largest)) { largest } else { -largest };
    let (unit, steps) = (inverse(peak), |x: f32| nearest(x).clamp(-8, 7));
    let relative = weights.map(|weight| weight * unit);

    // For fixed codes q, the best scale is Σwxq / Σwq², and it takes (Σwxq)² / Σwq² off the error.
    let (mut correlations, mut energies) = ([0f32; PEAK_CODES.len()], [0f32; PEAK_CODES.len()]);
    for x in relative {
        let importance = x.abs();
        let codes: [f32; PEAK_CODES.len()] = from_fn(|i| nearest((x * PEAK_CODES[i]).clamp(-8.0, 7.0)) as f32);
        correlations = from_fn(|i| correlations[i] + importance * x * codes[i]);
        energies = from_fn(|i| energies[i] + importance * codes[i] * codes[i]);
    }
    let gain = |i: usize| correlations[i] * correlations[i] / energies[i];
    let best = (1..PEAK_CODES.len()).fold(0, |best, i| if gain(i) > gain(best) { i } else { best });
    let scale = if unit == 0.0 { peak } else { peak * correlations[best] / energies[best] };

    let codes = relative.map(|x| (steps(x * PEAK_CODES[best]) + 8) as u8);
    out[..2].copy_from_slice(&f16::from_f32(scale).to_le_bytes());
    out[2..].copy_from_slice(&from_fn::<_, { BLOCK / 2 }, _>(|i| codes[i] | codes[i + BLOCK / 2] << 4));
}

/// The largest magnitude, or NaN if there is one.
fn largest(weights: &[f32; BLOCK]) -> f32 {
    f32::from_bits(weights.iter().fold(0, |most, &weight| most.max(magnitude(weight))) as u32)
}

#[inline]
pub fn inverse(x: f32) -> f32 {
    if x.is_normal() { x.recip() } else { 0.0 }
}

/// The integer nearest to `x`, ties to even, for `|x| < 2²²`. Unlike a cast it vectorizes on every processor.
#[inline(always)]
pub fn nearest(x: f32) -> i32 {
    (x + ROUNDER).to_bits().wrapping_sub(ROUNDER.to_bits()) as i32
}

/// Orders numbers by magnitude, with NaN above all.
#[inline(always)]
pub fn magnitude(x: f32) -> i32 {
    x.abs().to_bits() as i32
}
