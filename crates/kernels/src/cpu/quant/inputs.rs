//! Rounds a product's inputs to bytes, a block of one row at a time, so that no row depends on another.
//!
//! AVX2 multiplies bytes into pairs of 16 bits, which saturate, and is fastest if whole *runs* of steps are summed in
//! 16 bits too. Two things make that exact:
//!
//! - AVX2 has its weights unsigned, but a run's sum *starts* at `−center × Σ inputs`. It may wrap on the way, and ends as
//!   the sum of centered weights, which is half as large. Up to 6 bits, that always fits.
//! - For 8-bit weights, which those of the IQ4 types are once looked up, the inputs' scale is widened until no weights
//!   could overflow a pair or a run.
//!
//! Every instruction set rounds its inputs alike, so all give the same integer sums.

use std::array::from_fn;

use super::block_layout::{STEPS, input_at};
use crate::quant::{BLOCK, Quant, Scaling, magnitude, nearest};

/// The steps in half a block, which is the shortest run.
pub const HALF: usize = STEPS / 2;
/// In a run of 8-bit weights, half a lane's inputs may have magnitudes that sum to 255, since 128 × 255 < 2¹⁵.
/// Rounding may add 4.
pub const RUN_SHARE: f32 = 127.0 / 250.0;
/// Smaller blocks become zeros, before the inverse of their scale overflows.
pub const TINY: f32 = 1e-30;

#[derive(Debug, Clone, Copy, PartialEq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct InputBlock {
    /// Four signed bytes each.
    pub steps: [u32; STEPS],
    pub scale: f32,
    /// Of the rounded inputs.
    pub sum: f32,
    /// The partial sum that each run starts from. Under [`Scaling::NestedHalves`] runs start from zero, and these are
    /// instead the bits of each half's `sum`.
    pub starts: [u32; 2],
}

/// The bytes that an operand of this size takes once it is rounded.
pub fn rounded_bytes(rows: usize, width: usize) -> usize {
    rows.saturating_mul(width / BLOCK).saturating_mul(size_of::<InputBlock>())
}

impl InputBlock {
    /// The sum of the inputs that share one of a block's offsets.
    #[inline(always)]
    pub fn sum_for_offset(&self, scaling: Scaling, offset: usize) -> f32 {
        if scaling == Scaling::NestedHalves { f32::from_bits(self.starts[offset]) } else { self.sum }
    }
}

/// The code that counts as zero in the integer sums.
pub const fn center(quant: Quant) -> i32 {
    match quant.scaling() {
        // Their sums fit as they are.
        Scaling::Offset | Scaling::Nested | Scaling::NestedHalves if quant.bits() <= 4 => 0,
        _ => quant.middle(),
    }
}

/// The steps in a run, which are summed before they are widened or multiplied by a factor.
pub const fn run_steps(quant: Quant, narrow: bool) -> usize {
    let could_overflow = narrow && quant.level_bits() == 8;
    if quant.scaling().has_halves() || could_overflow { HALF } else { STEPS }
}

/// A block's inputs as bytes.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Rounded {
    pub steps: [u32; STEPS],
    /// The magnitude that became 127. It is not finite if some input was not.
    pub largest: f32,
    /// For each half of the block, the sums of its steps' first two bytes and of their last two.
    pub sums: [[i16; 2]; 2],
}

impl Rounded {
    /// The definition, which faster forms must agree with. `for_bytes` says whether the weights' levels take 8 bits.
    #[inline(always)]
    pub fn plainly(values: &[f32; BLOCK], for_bytes: bool) -> Self {
        let at = |step: usize, byte: usize| values[input_at(step, byte)];
        let mut largest = values.iter().fold(0, |most, &value| most.max(magnitude(value)));
        if for_bytes {
            for (first, byte) in [(0, 0), (0, 2), (HALF, 0), (HALF, 2)] {
                let pairs: [_; HALF] = from_fn(|step| [at(first + step, byte), at(first + step, byte + 1)]);
                let [a, b, c, d] = pairs.map(|[x, y]| x.abs() + y.abs());
                largest = pairs.iter().fold(largest, |most, [x, y]| most.max(magnitude(x + y)));
                largest = largest.max(magnitude(((a + b) + (c + d)) * RUN_SHARE));
            }
        }
        let largest = f32::from_bits(largest as u32);
        let inverse = if largest > TINY { 127.0 / largest } else { 0.0 };
        let codes: [[i8; 4]; STEPS] = from_fn(|step| from_fn(|byte| nearest(at(step, byte) * inverse) as i8));
        let sum = |half: usize, pair: usize| {
            codes[half * HALF..][..HALF]
                .iter()
                .map(|step| i16::from(step[2 * pair]) + i16::from(step[2 * pair + 1]))
                .sum()
        };
        Self { steps: bytemuck::cast(codes), largest, sums: from_fn(|half| from_fn(|pair| sum(half, pair))) }
    }

    #[inline(always)]
    pub fn for_kernel(self, quant: Quant, narrow: bool) -> InputBlock {
        let [first, second] = self.sums.map(|sums| sums.map(i32::from));
        let whole = [first[0] + second[0], first[1] + second[1]];
        let start = |sums: [i32; 2]| {
            let [low, high] = sums.map(|sum| (-center(quant) * sum) as u32);
            if narrow { low & 0xFFFF | high << 16 } else { low.wrapping_add(high) }
        };
        let scale = self.largest * (1.0 / 127.0);
        let sum = |sums: [i32; 2]| scale * (sums[0] + sums[1]) as f32;
        let starts = match quant.scaling() {
            Scaling::NestedHalves => [sum(first).to_bits(), sum(second).to_bits()],
            _ if run_steps(quant, narrow) == HALF => [start(first), start(second)],
            _ => [start(whole), 0],
        };
        InputBlock { steps: self.steps, scale, sum: sum(whole), starts }
    }
}
