//! The integer instructions that quantized products are written in, once for every instruction set.

use std::array::from_fn;

use super::block_layout::{STEPS, Steps, input_at};
use super::inputs::{InputBlock, Rounded};
use super::weights::Weights;
use crate::cpu::simd::Simd;
use crate::quant::{BLOCK, Quant};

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
    /// Whether weights are multiplied as signed bytes. Codes of 8 bits and the levels of tables are then signed too.
    const SIGNED: bool = false;
    /// The products that [`accumulate`](Self::accumulate) adds to a lane.
    const LANE_PRODUCTS: usize = 4;
    /// The optional instructions that it uses, if the name of its [`Isa`](crate::cpu::Isa) leaves them open.
    const EXTENSION: Option<&'static str> = None;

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

    /// The same for four blocks, whose long chains of dependent instructions can then run side by side.
    #[inline(always)]
    fn round_four(self, blocks: &[[f32; BLOCK]; 4], for_bytes: bool) -> [Rounded; 4] {
        let mut rounded = [Rounded::default(); 4];
        for (rounded, values) in rounded.iter_mut().zip(blocks) {
            *rounded = self.round(values, for_bytes);
        }
        rounded
    }

    #[inline(always)]
    fn order_codes(self, codes: [u8; BLOCK]) -> Steps {
        from_fn(|step| from_fn(|byte| codes[input_at(step, byte)]))
    }

    /// Puts a tile's rounded inputs into the order that [`add_block`](Self::add_block) reads.
    #[inline(always)]
    fn arrange_inputs(self, _: Quant, _tile: &mut [InputBlock], _rows: usize) {}

    /// The same for one vector's codes of a block, when they are unpacked for whole tiles.
    #[inline(always)]
    fn arrange_unpacked(self, codes: [Self::Words; STEPS]) -> [Self::Words; STEPS] {
        codes
    }

    /// Adds one block's products to a tile's sums.
    #[inline(always)]
    fn add_block<'a, const QUANT: usize, W: Weights<'a, Self, QUANT>, const ROWS: usize>(
        self,
        weights: W,
        inputs: &[InputBlock; ROWS],
        sums: &mut [[Vector<Self>; 2]; ROWS],
    ) {
        super::tile::add_block(self, weights, inputs, sums)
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
    /// A [piece](crate::quant::Piece) of each code.
    #[inline(always)]
    fn code_bits(self, word: Self::Words, shift: u32, mask: u32) -> Self::Words {
        self.and(self.shift_right(word, shift), self.splat(mask))
    }
    fn add(self, a: Self::Words, b: Self::Words) -> Self::Words;
    fn to_float(self, x: Self::Words) -> Vector<Self>;

    /// Adds the products of each lane's four `weights`, as they are stored, and signed `inputs` to its partial sum.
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

/// Implements operations whose bodies need nothing but the instructions that `self` proves, and checked slices.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! operations {
    ($(fn $name:ident($($argument:ident: $type:ty),+) $(-> $result:ty)? $body:block)+) => {$(
        #[inline(always)]
        fn $name(self, $($argument: $type),+) $(-> $result)? {
            // SAFETY: `self` proves that the processor has the instructions, and slicing checks the lengths.
            unsafe { $body }
        }
    )+};
}
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
pub(super) use operations;
