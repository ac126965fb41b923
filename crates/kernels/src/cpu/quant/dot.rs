//! The integer instructions that quantized products are written in, once for every instruction set.

use std::array::from_fn;

use super::block_layout::{Steps, input_at};
use super::inputs::Rounded;
use crate::cpu::simd::{Portable, Simd};
use crate::quant::BLOCK;

pub type Vector<D> = <<D as Dot>::Simd as Simd>::Vector;

/// Products of bytes. Holding a value proves that the processor has the instructions.
///
/// Each lane of a vector of words is one output. It holds four codes, or a sum.
pub trait Dot: Copy + Send + Sync + 'static {
    type Simd: Simd;
    type Words: Copy;
    const LANES: usize = Self::Simd::LANES;
    /// The most rows whose sums for two vectors of outputs fit in the registers.
    const TILE_ROWS: usize;
    /// Whether a lane sums in two halves of 16 bits, which wrap. The low one takes the first two of a step's codes.
    const NARROW: bool;

    fn simd(self) -> Self::Simd;

    /// Calls `f`, compiled for these instructions.
    #[inline(always)]
    fn vectorize<R>(self, f: impl FnOnce() -> R) -> R {
        self.simd().vectorize(f)
    }

    /// Gives what [`Rounded::plainly`] does.
    #[inline(always)]
    fn round(self, values: &[f32; BLOCK], for_bytes: bool) -> Rounded {
        Rounded::plainly(values, for_bytes)
    }

    #[inline(always)]
    fn order_codes(self, codes: [u8; BLOCK]) -> Steps {
        from_fn(|step| from_fn(|byte| codes[input_at(step, byte)]))
    }

    fn splat(self, word: u32) -> Self::Words;
    /// The first `4 × LANES` bytes.
    fn load(self, bytes: &[u8]) -> Self::Words;
    fn store(self, x: Self::Words, out: &mut [u8]);
    /// The first `LANES` bytes as signed numbers.
    fn load_signed(self, bytes: &[u8]) -> Self::Words;
    /// `2^(byte − 128)` for each of the first `LANES` bytes. The two subnormal powers become zero: they are slow to
    /// multiply, and every block of zeros has one.
    fn load_powers(self, bytes: &[u8]) -> Vector<Self>;
    /// Replaces each byte, which is below 16, with its entry in `table`.
    fn look_up(self, table: &[u8; 16], codes: Self::Words) -> Self::Words;
    fn and(self, a: Self::Words, b: Self::Words) -> Self::Words;
    fn or(self, a: Self::Words, b: Self::Words) -> Self::Words;
    fn shift_right(self, x: Self::Words, bits: u32) -> Self::Words;
    fn add(self, a: Self::Words, b: Self::Words) -> Self::Words;
    fn to_float(self, x: Self::Words) -> Vector<Self>;

    /// Adds the products of each lane's four unsigned `weights` and signed `inputs` to its partial sum.
    fn accumulate(self, partial: Self::Words, weights: Self::Words, inputs: Self::Words) -> Self::Words;
    /// The same, to a partial sum of zero.
    #[inline(always)]
    fn begin(self, weights: Self::Words, inputs: Self::Words) -> Self::Words {
        self.accumulate(self.splat(0), weights, inputs)
    }
    /// Partial sums as 32-bit numbers.
    #[inline(always)]
    fn widen(self, partial: Self::Words) -> Self::Words {
        partial
    }
    /// The first `LANES` bytes as signed numbers, in the form that [`widen_times`](Self::widen_times) takes.
    #[inline(always)]
    fn load_factors(self, bytes: &[u8]) -> Self::Words {
        self.load_signed(bytes)
    }
    fn widen_times(self, partial: Self::Words, factors: Self::Words) -> Self::Words;
}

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
