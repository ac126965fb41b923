//! Four lanes in plain Rust, for processors that have no kernels of their own.

use std::array::from_fn;

use super::Simd;

#[derive(Clone, Copy)]
pub struct Portable;

type Lanes = [f32; 4];

impl Simd for Portable {
    type Vector = Lanes;
    const LANES: usize = 4;
    const TILE_ROWS: usize = 4;

    #[inline(always)]
    fn vectorize<R>(self, f: impl FnOnce() -> R) -> R {
        f()
    }

    #[inline(always)]
    fn splat(self, x: f32) -> Lanes {
        [x; 4]
    }

    #[inline(always)]
    fn load(self, values: &[f32]) -> Lanes {
        from_fn(|i| values[i])
    }

    /// Free of branches, so that it vectorizes.
    #[inline(always)]
    fn load_f16(self, bits: &[u16]) -> Lanes {
        const REBIAS: f32 = (1u128 << (127 - 15)) as f32;
        from_fn(|i| {
            let (sign, magnitude) = (u32::from(bits[i] & 0x8000), u32::from(bits[i] & 0x7FFF));
            let not_finite = if magnitude >= 0x7C00 { f32::INFINITY.to_bits() } else { 0 };
            f32::from_bits((f32::from_bits(magnitude << 13) * REBIAS).to_bits() | not_finite | sign << 16)
        })
    }

    #[inline(always)]
    fn store(self, x: Lanes, out: &mut [f32]) {
        out[..Self::LANES].copy_from_slice(&x);
    }

    #[inline(always)]
    fn add(self, a: Lanes, b: Lanes) -> Lanes {
        from_fn(|i| a[i] + b[i])
    }

    #[inline(always)]
    fn sub(self, a: Lanes, b: Lanes) -> Lanes {
        from_fn(|i| a[i] - b[i])
    }

    #[inline(always)]
    fn mul(self, a: Lanes, b: Lanes) -> Lanes {
        from_fn(|i| a[i] * b[i])
    }

    #[inline(always)]
    fn div(self, a: Lanes, b: Lanes) -> Lanes {
        from_fn(|i| a[i] / b[i])
    }

    /// Not fused: without the instruction, `f32::mul_add` is a library call.
    #[inline(always)]
    fn mul_add(self, a: Lanes, b: Lanes, c: Lanes) -> Lanes {
        from_fn(|i| a[i] * b[i] + c[i])
    }

    #[inline(always)]
    fn max(self, a: Lanes, b: Lanes) -> Lanes {
        from_fn(|i| if a[i] > b[i] { a[i] } else { b[i] })
    }

    #[inline(always)]
    fn min(self, a: Lanes, b: Lanes) -> Lanes {
        from_fn(|i| if a[i] < b[i] { a[i] } else { b[i] })
    }

    #[inline(always)]
    fn shift_left(self, x: Lanes, bits: u32) -> Lanes {
        from_fn(|i| f32::from_bits(x[i].to_bits() << bits))
    }

    #[inline(always)]
    fn high_half(self, x: Lanes) -> Lanes {
        from_fn(|i| f32::from_bits(x[i].to_bits() & !0xFFFF))
    }

    #[inline(always)]
    fn sum_lanes(self, x: Lanes) -> f32 {
        (x[0] + x[2]) + (x[1] + x[3])
    }

    #[inline(always)]
    fn max_lane(self, x: Lanes) -> f32 {
        x[0].max(x[2]).max(x[1].max(x[3]))
    }
}
