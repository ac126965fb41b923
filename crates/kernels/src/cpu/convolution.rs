//! The vectorized loops that prepare a recurrent layer's inputs. [`Kernel`](super::kernel::Kernel) documents them.

use half::f16;
use half::slice::HalfFloatSliceExt;

use super::activations::silu;
use super::simd::Simd;
use crate::Format;
use crate::state::RecurrentShape;

/// Channels are convolved in tiles of so many, which are whole vectors on every instruction set.
pub const TILE: usize = RecurrentShape::TILE_COLUMNS;

/// Some tiles of a causal convolution's channels.
#[derive(Clone, Copy)]
pub struct Convolution<'a> {
    /// For each tile its biases, and then its weights for each tap, the oldest token's first.
    pub weights: &'a [[f32; TILE]],
    pub taps: usize,
    /// Whether SiLU follows.
    pub activated: bool,
}

#[inline(always)]
pub fn round(format: Format, values: &[f32], out: &mut [f32]) {
    assert_eq!(values.len(), out.len());
    match format {
        Format::F32 => out.copy_from_slice(values),
        // Free of branches, so that it vectorizes.
        Format::Bf16 => out.iter_mut().zip(values).for_each(|(out, x)| {
            let nearest = x.to_bits().wrapping_add(0x7FFF + (x.to_bits() >> 16 & 1));
            *out = f32::from_bits(if x.is_nan() { f32::NAN.to_bits() } else { nearest } & !0xFFFF);
        }),
        Format::F16 => {
            let mut halves = [f16::ZERO; 128];
            for (values, out) in values.chunks(halves.len()).zip(out.chunks_mut(halves.len())) {
                halves[..values.len()].convert_from_f32_slice(values);
                halves[..values.len()].convert_to_f32_slice(out);
            }
        }
    }
}

#[inline(always)]
pub fn convolve<S: Simd>(simd: S, convolution: Convolution, window: &[f32], out: &mut [f32]) {
    // Most models have four taps, and a loop of known length keeps their weights in registers.
    match convolution.taps {
        4 => convolve_tiles(simd, Convolution { taps: 4, ..convolution }, window, out),
        _ => convolve_tiles(simd, convolution, window, out),
    }
}

#[inline(always)]
fn convolve_tiles<S: Simd>(simd: S, convolution: Convolution, window: &[f32], out: &mut [f32]) {
    let Convolution { weights, taps, activated } = convolution;
    let (window, out) = (window.as_chunks::<TILE>().0, out.as_chunks_mut::<TILE>().0);
    let tiles = weights.len() / (1 + taps);
    assert_eq!(window.len(), out.len() + (taps - 1) * tiles, "the window does not fit the outputs");
    for (tile, weights) in weights.chunks_exact(1 + taps).enumerate() {
        for lane in (0..TILE).step_by(S::LANES) {
            let mut at = tile;
            while at < out.len() {
                let mut sum = simd.load(&weights[0][lane..]);
                for tap in 0..taps {
                    let input = simd.load(&window[at + tap * tiles][lane..]);
                    sum = simd.mul_add(simd.load(&weights[1 + tap][lane..]), input, sum);
                }
                simd.store(if activated { silu(simd, sum) } else { sum }, &mut out[at][lane..]);
                at += tiles;
            }
        }
    }
}

#[inline(always)]
pub fn set_lengths<S: Simd>(simd: S, rows: &mut [f32], width: usize, length: f32) {
    for row in rows.chunks_exact_mut(width) {
        let mut squares = simd.splat(0.0);
        for vector in row.chunks_exact(S::LANES) {
            squares = simd.mul_add(simd.load(vector), simd.load(vector), squares);
        }
        let scale = simd.splat(length / (simd.sum_lanes(squares) + 1e-6).sqrt());
        for vector in row.chunks_exact_mut(S::LANES) {
            simd.store(simd.mul(simd.load(vector), scale), vector);
        }
    }
}

#[inline(always)]
pub fn scale_by_silu<S: Simd>(simd: S, x: &mut [f32], gates: &[f32]) {
    for (x, gates) in x.chunks_exact_mut(S::LANES).zip(gates.chunks_exact(S::LANES)) {
        simd.store(simd.mul(simd.load(x), silu(simd, simd.load(gates))), x);
    }
}
