//! Rounds a block of inputs to bytes with NEON.

use std::arch::aarch64::*;
use std::array::from_fn;

use crate::cpu::quant::inputs::{RUN_SHARE, Rounded, TINY};
use crate::quant::BLOCK;

/// [`Rounded::plainly`]. A vector holds one byte's inputs for the four steps of half a block.
#[inline(always)]
pub fn round(values: &[f32; BLOCK], for_bytes: bool) -> Rounded {
    let halves: [[float32x4_t; 4]; 2] = bytemuck::cast(*values);
    // SAFETY: the instructions are NEON's.
    unsafe {
        // As integers, magnitudes keep their order and NaN is above all.
        let magnitude = |x| vreinterpretq_u32_f32(vabsq_f32(x));
        let mut most = halves.as_flattened().iter().fold(vdupq_n_u32(0), |most, &x| vmaxq_u32(most, magnitude(x)));
        if for_bytes {
            let pairs: [[float32x4_t; 2]; 4] = bytemuck::cast(halves);
            most = pairs.iter().fold(most, |most, &[x, y]| vmaxq_u32(most, magnitude(vaddq_f32(x, y))));
            let [a, b, c, d] = from_fn(|run| vaddq_f32(vabsq_f32(pairs[run][0]), vabsq_f32(pairs[run][1])));
            let runs = vpaddq_f32(vpaddq_f32(a, b), vpaddq_f32(c, d));
            most = vmaxq_u32(most, magnitude(vmulq_n_f32(runs, RUN_SHARE)));
        }
        let largest = f32::from_bits(vmaxvq_u32(most));
        let inverse = if largest > TINY { 127.0 / largest } else { 0.0 };

        let steps: [int32x4_t; 2] = from_fn(|half| {
            let [a, b, c, d] = from_fn(|byte| vcvtnq_s32_f32(vmulq_n_f32(halves[half][byte], inverse)));
            vsliq_n_s32::<16>(vsliq_n_s32::<8>(a, b), vsliq_n_s32::<8>(c, d))
        });
        let sums = from_fn(|half| {
            let pairs = vpaddlq_s8(vreinterpretq_s8_s32(steps[half]));
            let two_steps = vadd_s16(vget_low_s16(pairs), vget_high_s16(pairs));
            let all_steps = vadd_s16(two_steps, vext_s16::<2>(two_steps, two_steps));
            [vget_lane_s16::<0>(all_steps), vget_lane_s16::<1>(all_steps)]
        });
        Rounded { steps: bytemuck::cast(steps), largest, sums }
    }
}
