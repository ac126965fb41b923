//! [`Dot`] in plain Rust.

use std::array::from_fn;

use super::dot::Dot;
use crate::cpu::simd::Portable;

impl Dot for Portable {
    type Simd = Self;
    type Words = [i32; 4];
    const TILE_ROWS: usize = 2;
    const NARROW: bool = false;

    #[inline(always)]
    fn simd(self) -> Self {
        self
    }

    #[inline(always)]
    fn splat(self, word: u32) -> [i32; 4] {
        [word as i32; 4]
    }

    #[inline(always)]
    fn load(self, bytes: &[u8]) -> [i32; 4] {
        bytemuck::pod_read_unaligned(&bytes[..16])
    }

    #[inline(always)]
    fn store(self, x: [i32; 4], out: &mut [u8]) {
        out[..16].copy_from_slice(bytemuck::bytes_of(&x));
    }

    #[inline(always)]
    fn load_signed(self, bytes: &[u8]) -> [i32; 4] {
        from_fn(|i| (bytes[i] as i8).into())
    }

    #[inline(always)]
    fn load_powers(self, bytes: &[u8]) -> [f32; 4] {
        from_fn(|i| f32::from_bits(u32::from(bytes[i].saturating_sub(1)) << 23))
    }

    #[inline(always)]
    fn look_up(self, table: &[u8; 16], codes: [i32; 4]) -> [i32; 4] {
        let codes: [u8; 16] = bytemuck::cast(codes);
        bytemuck::cast::<[u8; 16], _>(from_fn(|i| table[usize::from(codes[i] & 15)]))
    }

    #[inline(always)]
    fn and(self, a: [i32; 4], b: [i32; 4]) -> [i32; 4] {
        from_fn(|i| a[i] & b[i])
    }

    #[inline(always)]
    fn or(self, a: [i32; 4], b: [i32; 4]) -> [i32; 4] {
        from_fn(|i| a[i] | b[i])
    }

    #[inline(always)]
    fn shift_right(self, x: [i32; 4], bits: u32) -> [i32; 4] {
        from_fn(|i| (x[i] as u32 >> bits) as i32)
    }

    #[inline(always)]
    fn add(self, a: [i32; 4], b: [i32; 4]) -> [i32; 4] {
        from_fn(|i| a[i].wrapping_add(b[i]))
    }

    #[inline(always)]
    fn to_float(self, x: [i32; 4]) -> [f32; 4] {
        from_fn(|i| x[i] as f32)
    }

    /// A product of two bytes fits 16 bits, in which every processor multiplies vectors.
    #[inline(always)]
    fn accumulate(self, partial: [i32; 4], weights: [i32; 4], inputs: [i32; 4]) -> [i32; 4] {
        let (weights, inputs): ([u16; 8], [i16; 8]) = (bytemuck::cast(weights), bytemuck::cast(inputs));
        let even: [i16; 8] = from_fn(|i| (weights[i] & 255) as i16 * (inputs[i] << 8 >> 8));
        let odd: [i16; 8] = from_fn(|i| (weights[i] >> 8) as i16 * (inputs[i] >> 8));
        let (even, odd): ([i32; 4], [i32; 4]) = (bytemuck::cast(even), bytemuck::cast(odd));
        let both_halves = |x: i32| (x << 16 >> 16) + (x >> 16);
        from_fn(|i| partial[i].wrapping_add(both_halves(even[i]) + both_halves(odd[i])))
    }

    #[inline(always)]
    fn widen_times(self, partial: [i32; 4], factors: [i32; 4]) -> [i32; 4] {
        from_fn(|i| partial[i].wrapping_mul(factors[i]))
    }
}
