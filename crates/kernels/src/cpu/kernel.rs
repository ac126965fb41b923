//! The kernel that is chosen at run time: everything that depends on the instruction set and the format.

use super::attention::products::{self, SegmentProduct};
use super::attention::softmax::{self, Factors, SegmentSoftmax, Softmax};
use super::buffers::OperandRow;
use super::convolution::{self, Convolution};
use super::isa::Isa;
use super::panel_layout::PanelLayout;
use super::product::{PlainF32, Product, WidenedBf16, WidenedF16};
use super::sampler::chunks::{self, ChunkNoise, Chunks, Tempering};
use super::sampler::ranking::Cutoff;
use super::scan::{self, HeadTokens, Rule};
#[cfg(target_arch = "aarch64")]
use super::simd::Neon;
#[cfg(not(target_arch = "aarch64"))]
use super::simd::Portable;
use super::simd::Simd;
#[cfg(target_arch = "x86_64")]
use super::simd::{Avx2, Avx512, Avx512Bf16};
use super::streaming::Streaming;
use super::tile::{self, Tile};
use super::{activations, markov, vector_ops};
use crate::sampling::NoiseKey;
use crate::{Format, Gating};

impl Isa {
    /// Those that this processor can run, the fastest first. The [baseline](Self::BASELINE) is always among them.
    pub fn supported() -> Vec<Self> {
        let all = [Self::Avx512Bf16, Self::Avx512, Self::Avx2, Self::Neon, Self::Portable];
        all.into_iter().filter(|&isa| choose(isa, Format::Bf16).is_some()).collect()
    }
}

/// `None` if the processor lacks the instructions.
pub fn choose(isa: Isa, format: Format) -> Option<Box<dyn Kernel>> {
    fn widening<S: Simd>(simd: S, format: Format) -> Box<dyn Kernel> {
        match format {
            Format::F32 => Box::new(PlainF32(simd)),
            Format::F16 => Box::new(WidenedF16(simd)),
            Format::Bf16 => Box::new(WidenedBf16(simd)),
        }
    }
    match isa {
        #[cfg(target_arch = "x86_64")]
        Isa::Avx512Bf16 => Avx512Bf16::detect()
            .map(|pairs| if format == Format::Bf16 { Box::new(pairs) } else { widening(pairs.base(), format) }),
        #[cfg(target_arch = "x86_64")]
        Isa::Avx512 => Avx512::detect().map(|simd| widening(simd, format)),
        #[cfg(target_arch = "x86_64")]
        Isa::Avx2 => Avx2::detect().map(|simd| widening(simd, format)),
        #[cfg(target_arch = "aarch64")]
        Isa::Neon => Some(widening(Neon, format)),
        #[cfg(not(target_arch = "aarch64"))]
        Isa::Portable => Some(widening(Portable, format)),
        _ => None,
    }
}

/// The inner loops. They know nothing of threads or cache blocking.
pub trait Kernel: Send + Sync {
    fn layout(&self) -> PanelLayout;
    fn multiply(&self, tile: &mut Tile);
    /// Writes `values` to a row of a product's inputs, from `column` on.
    fn write_inputs(&self, values: &[f32], column: usize, row: OperandRow);

    fn rms_norm(&self, x: &mut [f32], gain: &[f32], epsilon: f32);
    /// `sums += weight × terms`
    fn add_scaled(&self, sums: &mut [f32], weight: f32, terms: &[f32]);
    /// Turns panels of sums, each a vector of gates and a vector of ups, into their gated values in the first half.
    fn gate(&self, gating: Gating, sums: &mut [f32]);
    /// `x = cap × tanh(x / cap)`
    fn soft_cap(&self, x: &mut [f32], cap: f32);
    /// `x = sigmoid(x)`
    fn sigmoid(&self, x: &mut [f32]);
    /// `x = max(x, 0) × x`
    fn squared_relu(&self, x: &mut [f32]);
    /// Applies GELU to whole vectors.
    fn gelu(&self, sums: &mut [f32]);

    /// Writes the products of a tile of queries with the keys of a segment.
    fn score(&self, call: &mut SegmentProduct);
    /// Turns a tile's scores into weights, and merges their softmaxes into those of the earlier segments.
    fn softmax(&self, call: &mut SegmentSoftmax) -> Factors;
    /// Multiplies those weights with the segment's values, and merges the sums into those of the earlier segments.
    fn mix(&self, call: &mut SegmentProduct, factors: &Factors);
    /// Adds the weighted values of further keys to those of earlier ones. Both are whole vectors long.
    fn merge(&self, scale: f32, whole: (&mut Softmax, &mut [f32]), part: (Softmax, &[f32]));

    /// Rounds `values` to the format.
    fn round(&self, values: &[f32], out: &mut [f32]);
    /// Writes a row of `out` for each row of `window` that has a whole convolution's inputs before it.
    fn convolve(&self, convolution: Convolution, window: &[f32], out: &mut [f32]);
    /// Scales each row, which is whole vectors, by `length / sqrt(sum of squares + 1e-6)`.
    fn set_lengths(&self, rows: &mut [f32], width: usize, length: f32);
    /// `x *= silu(gates)`, for whole vectors.
    fn scale_by_silu(&self, x: &mut [f32], gates: &[f32]);
    /// Turns whole vectors of a head's inputs `a` and `b` into its decays and strengths, given its decay rate and step
    /// bias.
    fn head_gates(&self, rule: Rule, rate_and_bias: [f32; 2], decays: &mut [f32], strengths: &mut [f32]);
    /// Takes `tokens` into one tile of a matrix. Each token's values, `stride` apart, are replaced by its output.
    fn scan(&self, tokens: &HeadTokens, tile: &mut [f32], values: &mut [f32], stride: usize);

    /// The largest value that is not NaN, or −∞.
    fn max(&self, values: &[f32]) -> f32;
    /// The sum of `exp(value − max)`.
    fn sum_exp(&self, values: &[f32], max: f32) -> f32;
    /// Replaces whole vectors of values by `exp(value − max)`, and returns their sum.
    fn exponentiate(&self, values: &mut [f32]) -> f32;
    /// Whether none is NaN or +∞.
    fn are_legal_logits(&self, logits: &[f32]) -> bool;
    /// Sets each logit whose bit in `words` is clear to −∞.
    fn apply_mask(&self, logits: &mut [f32], words: &[u32]);
    /// Writes the highest logit of each [chunk](chunks::CHUNK).
    fn chunk_maxima(&self, logits: &[f32], maxima: &mut [f32]);
    /// Writes the random bits of the chunk that starts at `first_token`, and returns the lowest.
    fn chunk_noise(&self, key: NoiseKey, first_token: u32, noise: &mut ChunkNoise) -> u32;
    /// The sum of `exp(score)` over the tokens that `cutoff` keeps in `chunks`, to a few millionths.
    fn mass(&self, chunks: Chunks, cutoff: Cutoff, tempering: Tempering) -> f64;
    /// See [`markov::biases`].
    fn markov_bias(&self, panel: &[f32], embedding: &[f32], out: &mut [f32]);
    /// Reads `values` as fast as memory allows, and returns their sum. They fill whole pages.
    fn stream(&self, streaming: Streaming, values: &[f32]) -> f32;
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
    fn layout(&self) -> PanelLayout {
        P::LAYOUT
    }

    fn multiply(&self, tile: &mut Tile) {
        tile::multiply(*self, tile)
    }

    fn write_inputs(&self, values: &[f32], column: usize, mut row: OperandRow) {
        // Moving `row` would copy it in wider pieces than it was stored in, which waits for all earlier stores.
        vectorized!(self, vector_ops::write_inputs(*self, values, column, row.reborrow()))
    }

    fn rms_norm(&self, x: &mut [f32], gain: &[f32], epsilon: f32) {
        vectorized!(self, vector_ops::rms_norm(self.simd(), x, gain, epsilon))
    }

    fn add_scaled(&self, sums: &mut [f32], weight: f32, terms: &[f32]) {
        vectorized!(self, sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += weight * term))
    }

    fn gate(&self, gating: Gating, sums: &mut [f32]) {
        vectorized!(self, activations::gate(self.simd(), gating, sums))
    }

    fn soft_cap(&self, x: &mut [f32], cap: f32) {
        vectorized!(self, activations::soft_cap(self.simd(), x, cap))
    }

    fn sigmoid(&self, x: &mut [f32]) {
        vectorized!(self, activations::sigmoid(self.simd(), x))
    }

    fn squared_relu(&self, x: &mut [f32]) {
        vectorized!(self, activations::squared_relu(self.simd(), x))
    }

    fn gelu(&self, sums: &mut [f32]) {
        vectorized!(self, activations::apply_gelu(self.simd(), sums))
    }

    fn score(&self, call: &mut SegmentProduct) {
        products::score(*self, call)
    }

    fn softmax(&self, call: &mut SegmentSoftmax) -> Factors {
        vectorized!(self, softmax::softmax(*self, call))
    }

    fn mix(&self, call: &mut SegmentProduct, factors: &Factors) {
        products::mix(*self, call, factors)
    }

    fn merge(&self, scale: f32, whole: (&mut Softmax, &mut [f32]), part: (Softmax, &[f32])) {
        vectorized!(self, softmax::merge(self.simd(), scale, whole, part))
    }

    fn round(&self, values: &[f32], out: &mut [f32]) {
        vectorized!(self, convolution::round(P::FORMAT, values, out))
    }

    fn convolve(&self, convolution: Convolution, window: &[f32], out: &mut [f32]) {
        vectorized!(self, convolution::convolve(self.simd(), convolution, window, out))
    }

    fn set_lengths(&self, rows: &mut [f32], width: usize, length: f32) {
        vectorized!(self, convolution::set_lengths(self.simd(), rows, width, length))
    }

    fn scale_by_silu(&self, x: &mut [f32], gates: &[f32]) {
        vectorized!(self, convolution::scale_by_silu(self.simd(), x, gates))
    }

    fn head_gates(&self, rule: Rule, rate_and_bias: [f32; 2], decays: &mut [f32], strengths: &mut [f32]) {
        vectorized!(self, scan::head_gates(self.simd(), rule, rate_and_bias, decays, strengths))
    }

    fn scan(&self, tokens: &HeadTokens, tile: &mut [f32], values: &mut [f32], stride: usize) {
        vectorized!(self, scan::scan(self.simd(), tokens, tile, values, stride))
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

    fn are_legal_logits(&self, logits: &[f32]) -> bool {
        vectorized!(self, chunks::are_legal(logits))
    }

    fn apply_mask(&self, logits: &mut [f32], words: &[u32]) {
        vectorized!(self, chunks::apply_mask(logits, words))
    }

    fn chunk_maxima(&self, logits: &[f32], maxima: &mut [f32]) {
        vectorized!(self, chunks::maxima(self.simd(), logits, maxima))
    }

    fn chunk_noise(&self, key: NoiseKey, first_token: u32, noise: &mut ChunkNoise) -> u32 {
        vectorized!(self, chunks::noise(key, first_token, noise))
    }

    fn mass(&self, chunks: Chunks, cutoff: Cutoff, tempering: Tempering) -> f64 {
        vectorized!(self, chunks::mass(self.simd(), chunks, cutoff, tempering))
    }

    fn markov_bias(&self, panel: &[f32], embedding: &[f32], out: &mut [f32]) {
        vectorized!(self, markov::biases(self.simd(), panel, embedding, out))
    }

    fn stream(&self, streaming: Streaming, values: &[f32]) -> f32 {
        vectorized!(self, vector_ops::stream(self.simd(), streaming, values))
    }

    fn multiply_in_registers(&self, turns: usize) -> usize {
        vectorized!(self, vector_ops::multiply_in_registers(*self, turns))
    }
}
