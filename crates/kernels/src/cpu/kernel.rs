//! The kernel that is chosen at run time: everything that depends on the instruction set and the format.

use std::fmt;

use super::buffers::OperandRow;
use super::layout::Layout;
use super::product::{PlainF32, Product, WidenedBf16, WidenedF16};
#[cfg(target_arch = "x86_64")]
use super::simd::{Avx2, Avx512, Avx512Bf16};
use super::simd::{Portable, Simd};
use super::tile::{self, Tile};
use super::{gelu, selector, vector_ops};
use crate::Format;

/// A set of kernels. The bits of results differ from one to another.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Isa {
    /// AVX-512 with the bf16 dot product. For other formats it is the same as [`Isa::Avx512`].
    Avx512Bf16,
    Avx512,
    /// With FMA and F16C.
    Avx2,
    Portable,
}

impl Isa {
    /// Those that this processor can run, the fastest first. The portable one is always among them.
    pub fn supported() -> Vec<Self> {
        let all = [Self::Avx512Bf16, Self::Avx512, Self::Avx2, Self::Portable];
        all.into_iter().filter(|isa| isa.kernel(Format::Bf16).is_some()).collect()
    }

    /// `None` if the processor lacks the instructions.
    pub(super) fn kernel(self, format: Format) -> Option<Box<dyn Kernel>> {
        fn widening<S: Simd>(simd: S, format: Format) -> Box<dyn Kernel> {
            match format {
                Format::F32 => Box::new(PlainF32(simd)),
                Format::F16 => Box::new(WidenedF16(simd)),
                Format::Bf16 => Box::new(WidenedBf16(simd)),
            }
        }
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512Bf16 => Avx512Bf16::detect()
                .map(|pairs| if format == Format::Bf16 { Box::new(pairs) } else { widening(pairs.base(), format) }),
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 => Avx512::detect().map(|simd| widening(simd, format)),
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 => Avx2::detect().map(|simd| widening(simd, format)),
            #[cfg(not(target_arch = "x86_64"))]
            Self::Avx512Bf16 | Self::Avx512 | Self::Avx2 => None,
            Self::Portable => Some(widening(Portable, format)),
        }
    }
}

impl fmt::Display for Isa {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Avx512Bf16 => "AVX-512 BF16",
            Self::Avx512 => "AVX-512",
            Self::Avx2 => "AVX2",
            Self::Portable => "portable",
        })
    }
}

/// What normalizes a softmax over some keys: their highest score, and the sum of their weights relative to it.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Softmax {
    pub max: f32,
    pub sum: f32,
}

impl Softmax {
    /// Over no keys. Its maximum is finite, so that subtracting it never gives `∞ − ∞`.
    pub const EMPTY: Self = Self { max: f32::MIN, sum: 0.0 };
}

/// The inner loops. They know nothing of threads or cache blocking.
pub trait Kernel: Send + Sync {
    fn layout(&self) -> Layout;
    fn multiply(&self, tile: &mut Tile);
    /// Writes `values` to a row of a product's inputs, from `column` on.
    fn write_inputs(&self, values: &[f32], column: usize, row: OperandRow);

    fn rms_norm(&self, x: &mut [f32], gain: &[f32], epsilon: f32);
    /// Turns panels of sums, each a vector of gates and a vector of ups, into `silu(gate) × up` in the first half.
    fn gate(&self, sums: &mut [f32]);
    /// The same with GELU in place of SiLU.
    fn gate_gelu(&self, sums: &mut [f32]);
    /// Applies GELU to whole vectors.
    fn gelu(&self, sums: &mut [f32]);
    /// Writes the weights `2^((score − max) × scale)` of whole grains of scores. Scores of −∞ change no other result.
    fn softmax(&self, scores: &[f32], scale: f32, weights: OperandRow) -> Softmax;
    /// Adds the weighted values of further keys to those of earlier ones. Both are whole vectors long.
    fn merge(&self, scale: f32, whole: (&mut Softmax, &mut [f32]), part: (Softmax, &[f32]));

    /// The largest value that is not NaN, or −∞.
    fn max(&self, values: &[f32]) -> f32;
    /// The sum of `exp(value − max)`.
    fn sum_exp(&self, values: &[f32], max: f32) -> f32;
    /// Replaces whole vectors of values by `exp(value − max)`, and returns their sum.
    fn exponentiate(&self, values: &mut [f32]) -> f32;
    /// See [`selector::markov_bias`].
    fn markov_bias(&self, panel: &[f32], embedding: &[f32], out: &mut [f32]);
    /// Reads `values` as fast as memory allows, and returns their sum. They fill whole pages.
    fn stream(&self, values: &[f32]) -> f32;
    /// Runs the product's instruction on registers alone, and returns the number of operations.
    fn multiply_in_registers(&self, turns: usize) -> usize;
}

/// Evaluates an expression with the instructions of a [`Product`].
macro_rules! vectorized {
    ($product:expr, $body:expr) => {
        $product.vectorize(
            #[inline(always)]
            || $body,
        )
    };
}

impl<P: Product> Kernel for P {
    fn layout(&self) -> Layout {
        P::LAYOUT
    }

    fn multiply(&self, tile: &mut Tile) {
        tile::multiply(*self, tile)
    }

    fn write_inputs(&self, values: &[f32], column: usize, row: OperandRow) {
        vectorized!(self, vector_ops::write_inputs(*self, values, column, row))
    }

    fn rms_norm(&self, x: &mut [f32], gain: &[f32], epsilon: f32) {
        vectorized!(self, vector_ops::rms_norm(self.simd(), x, gain, epsilon))
    }

    fn gate(&self, sums: &mut [f32]) {
        vectorized!(self, vector_ops::gate(self.simd(), sums))
    }

    fn gate_gelu(&self, sums: &mut [f32]) {
        vectorized!(self, gelu::gate(self.simd(), sums))
    }

    fn gelu(&self, sums: &mut [f32]) {
        vectorized!(self, gelu::activate(self.simd(), sums))
    }

    fn softmax(&self, scores: &[f32], scale: f32, weights: OperandRow) -> Softmax {
        vectorized!(self, vector_ops::softmax(*self, scores, scale, weights))
    }

    fn merge(&self, scale: f32, whole: (&mut Softmax, &mut [f32]), part: (Softmax, &[f32])) {
        vectorized!(self, vector_ops::merge(self.simd(), scale, whole, part))
    }

    fn max(&self, values: &[f32]) -> f32 {
        vectorized!(self, vector_ops::max(self.simd(), values))
    }

    fn sum_exp(&self, values: &[f32], max: f32) -> f32 {
        vectorized!(self, vector_ops::sum_exp(self.simd(), values, max))
    }

    fn exponentiate(&self, values: &mut [f32]) -> f32 {
        vectorized!(self, vector_ops::exponentiate(self.simd(), values))
    }

    fn markov_bias(&self, panel: &[f32], embedding: &[f32], out: &mut [f32]) {
        vectorized!(self, selector::markov_bias(self.simd(), panel, embedding, out))
    }

    fn stream(&self, values: &[f32]) -> f32 {
        vectorized!(self, vector_ops::stream(self.simd(), values))
    }

    fn multiply_in_registers(&self, turns: usize) -> usize {
        vectorized!(self, vector_ops::multiply_in_registers(*self, turns))
    }
}
