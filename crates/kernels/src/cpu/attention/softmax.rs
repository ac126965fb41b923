//! The softmax of a segment, and its merge with those of the segments before it.

use super::super::buffers::OperandRow;
use super::super::panel_layout::PanelLayout;
use super::super::product::Product;
use super::super::simd::{MAX_LANES, Simd};
use super::super::vector_ops::{CHAINS, max, total};
use super::products::SEGMENT_TOKENS;

/// No instruction set has more rows in a tile. It is whole vectors for each.
const MAX_ROWS: usize = MAX_LANES;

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

/// For each row of a tile, what a merge multiplies the earlier weighted values by, and the added ones.
pub struct Factors {
    pub earlier: [f32; MAX_ROWS],
    pub added: [f32; MAX_ROWS],
}

/// A softmax takes multiples of this many scores. They are whole panels and whole blocks, and divide a page.
pub const fn softmax_grain(layout: &PanelLayout) -> usize {
    CHAINS * layout.lanes
}

/// One tile of queries over one segment.
pub struct SegmentSoftmax<'a> {
    /// A row of [`SEGMENT_TOKENS`] for each query, of which the first `keys` count. Scores of −∞ change no other result.
    pub scores: &'a [f32],
    /// Whole grains.
    pub keys: usize,
    /// Turns a score into a power of two.
    pub scale: f32,
    /// A tile of inputs, which gets the weights `2^((score − max) × scale)`.
    pub weights: &'a mut [f32],
    /// Each query's softmax over the earlier segments. This one is merged into it.
    pub softmaxes: &'a mut [Softmax],
}

#[inline(always)]
pub fn softmax<P: Product>(product: P, call: &mut SegmentSoftmax) -> Factors {
    let SegmentSoftmax { scores, keys, scale, ref mut weights, ref mut softmaxes } = *call;
    let simd = product.simd();
    assert!(keys.is_multiple_of(softmax_grain(&P::LAYOUT)) && softmaxes.len() <= P::LAYOUT.tile_rows);
    // All maxima come first, so that no row's exponentials wait for a reduction across lanes.
    let mut added = [Softmax::EMPTY; MAX_ROWS];
    for row in 0..softmaxes.len() {
        added[row].max = max(simd, &scores[row * SEGMENT_TOKENS..][..keys]).max(Softmax::EMPTY.max);
    }
    for row in 0..softmaxes.len() {
        let weights = OperandRow::in_tile(&P::LAYOUT, weights, row, keys);
        added[row].sum = weigh(product, &scores[row * SEGMENT_TOKENS..][..keys], added[row].max, scale, weights);
    }
    merge_softmaxes(simd, scale, softmaxes, &added)
}

/// Writes one row's weights, and returns their sum.
#[inline(always)]
fn weigh<P: Product>(product: P, scores: &[f32], max: f32, scale: f32, row: OperandRow) -> f32 {
    let (simd, layout) = (product.simd(), P::LAYOUT);
    let (start, grain) = (row.start(&layout, 0..scores.len()), softmax_grain(&layout));
    let mut sums = [simd.splat(0.0); CHAINS];
    for (index, scores) in scores.chunks_exact(grain).enumerate() {
        for (chain, sum) in sums.iter_mut().enumerate() {
            let score = simd.load(&scores[chain * layout.lanes..]);
            let weight = simd.exp2(simd.mul(simd.sub(score, simd.splat(max)), simd.splat(scale)));
            *sum = simd.add(*sum, weight);
            let offset = index * layout.input_offset(grain) + layout.input_offset(chain * layout.lanes);
            // SAFETY: the row owns these columns, and an aligned vector of them lies within one line.
            unsafe { product.store_inputs(weight, start.add(offset)) };
        }
    }
    total(simd, sums)
}

/// Merges each of `added` into its row of `softmaxes`. A lane is one row.
#[inline(always)]
fn merge_softmaxes<S: Simd>(simd: S, scale: f32, softmaxes: &mut [Softmax], added: &[Softmax; MAX_ROWS]) -> Factors {
    let mut factors = Factors { earlier: [0.0; MAX_ROWS], added: [0.0; MAX_ROWS] };
    let [mut sums, mut added_sums] = [[0.0; MAX_ROWS]; 2];
    for (row, (whole, part)) in softmaxes.iter_mut().zip(added).enumerate() {
        let max = whole.max.max(part.max);
        (factors.earlier[row], factors.added[row]) = ((whole.max - max) * scale, (part.max - max) * scale);
        (sums[row], added_sums[row], whole.max) = (whole.sum, part.sum, max);
    }
    for row in (0..softmaxes.len().min(MAX_ROWS)).step_by(S::LANES) {
        let (earlier, added) =
            (simd.exp2(simd.load(&factors.earlier[row..])), simd.exp2(simd.load(&factors.added[row..])));
        let sum = simd.mul_add(simd.load(&sums[row..]), earlier, simd.mul(simd.load(&added_sums[row..]), added));
        simd.store(earlier, &mut factors.earlier[row..]);
        simd.store(added, &mut factors.added[row..]);
        simd.store(sum, &mut sums[row..]);
    }
    softmaxes.iter_mut().zip(sums).for_each(|(whole, sum)| whole.sum = sum);
    factors
}

/// Merges one query's result over a later segment into its result so far, with the arithmetic of [`softmax`] and
/// [`mix`](super::products::mix). The weighted values are whole vectors long.
#[inline(always)]
pub fn merge<S: Simd>(simd: S, scale: f32, whole: (&mut Softmax, &mut [f32]), part: (Softmax, &[f32])) {
    let ((whole, values), (part, added)) = (whole, part);
    let max = whole.max.max(part.max);
    let (old, new) =
        (simd.exp2(simd.splat((whole.max - max) * scale)), simd.exp2(simd.splat((part.max - max) * scale)));
    for (values, added) in values.chunks_exact_mut(S::LANES).zip(added.chunks_exact(S::LANES)) {
        simd.store(simd.mul_add(simd.load(values), old, simd.mul(simd.load(added), new)), values);
    }
    let mut sum = [0.0; MAX_LANES];
    simd.store(simd.mul_add(simd.splat(whole.sum), old, simd.mul(simd.splat(part.sum), new)), &mut sum);
    *whole = Softmax { max, sum: sum[0] };
}
