//! The vectorized loops around the products. [`Kernel`](super::kernel::Kernel) documents them.

use std::f32::consts::LOG2_E;
use std::hint::black_box;

use super::buffers::OperandRow;
use super::panel_layout::LINE;
use super::product::Product;
use super::simd::{MAX_LANES, Simd, prefetch, prefetch_near};
use super::streaming::{READ_AHEAD_BYTES, Streaming};

/// Independent chains that hide the latency of a reduction.
pub const CHAINS: usize = 4;

/// Folds `values`, padded with `fill`, into [`CHAINS`] vectors. A value's place alone decides its chain and lane.
#[inline(always)]
fn fold<S: Simd>(
    simd: S,
    values: &[f32],
    fill: f32,
    start: f32,
    step: impl Fn(S::Vector, S::Vector) -> S::Vector,
) -> [S::Vector; CHAINS] {
    let mut chains = [simd.splat(start); CHAINS];
    let mut groups = values.chunks_exact(CHAINS * S::LANES);
    for group in &mut groups {
        for (index, chain) in chains.iter_mut().enumerate() {
            *chain = step(*chain, simd.load(&group[index * S::LANES..]));
        }
    }
    if !groups.remainder().is_empty() {
        let mut group = [fill; CHAINS * MAX_LANES];
        group[..groups.remainder().len()].copy_from_slice(groups.remainder());
        for (index, chain) in chains.iter_mut().enumerate() {
            *chain = step(*chain, simd.load(&group[index * S::LANES..]));
        }
    }
    chains
}

#[inline(always)]
pub fn total<S: Simd>(simd: S, [a, b, c, d]: [S::Vector; CHAINS]) -> f32 {
    simd.sum_lanes(simd.add(simd.add(a, b), simd.add(c, d)))
}

#[inline(always)]
pub fn max<S: Simd>(simd: S, values: &[f32]) -> f32 {
    let [a, b, c, d] = fold(
        simd,
        values,
        f32::NEG_INFINITY,
        f32::NEG_INFINITY,
        #[inline(always)]
        |best, x| simd.max(x, best),
    );
    simd.max_lane(simd.max(simd.max(a, b), simd.max(c, d)))
}

#[inline(always)]
pub fn sum_exp<S: Simd>(simd: S, values: &[f32], max: f32) -> f32 {
    let chains = fold(
        simd,
        values,
        f32::NEG_INFINITY,
        0.0,
        #[inline(always)]
        |sum, x| simd.add(sum, simd.exp2(simd.mul(simd.sub(x, simd.splat(max)), simd.splat(LOG2_E)))),
    );
    total(simd, chains)
}

#[inline(always)]
pub fn exponentiate<S: Simd>(simd: S, values: &mut [f32]) -> f32 {
    let (max, mut sum) = (simd.splat(max(simd, values)), simd.splat(0.0));
    for values in values.chunks_exact_mut(S::LANES) {
        let power = simd.exp2(simd.mul(simd.sub(simd.load(values), max), simd.splat(LOG2_E)));
        simd.store(power, values);
        sum = simd.add(sum, power);
    }
    simd.sum_lanes(sum)
}

#[inline(always)]
pub fn rms_norm<S: Simd>(simd: S, x: &mut [f32], gain: &[f32], epsilon: f32) {
    assert_eq!(x.len(), gain.len(), "the norm has another width");
    let squares = fold(
        simd,
        x,
        0.0,
        0.0,
        #[inline(always)]
        |sum, x| simd.mul_add(x, x, sum),
    );
    let scale = (total(simd, squares) / x.len() as f32 + epsilon).sqrt().recip();
    for (x, gain) in x.iter_mut().zip(gain) {
        *x = *x * scale * gain;
    }
}

#[inline(always)]
pub fn write_inputs<P: Product>(product: P, mut values: &[f32], mut column: usize, row: OperandRow) {
    let (simd, layout) = (product.simd(), P::LAYOUT);
    let start = row.start(&layout, column..column + values.len());
    while !values.is_empty() {
        let (now, later) = values.split_at(values.len().min(layout.lanes - column % layout.lanes));
        let to = start.wrapping_add(layout.input_offset(column));
        if now.len() == layout.lanes {
            // SAFETY: the row owns these columns, and an aligned vector of them lies within one line.
            unsafe { product.store_inputs(simd.load(now), to) };
        } else {
            let mut staged = [0f32; MAX_LANES];
            let staged = staged.as_mut_ptr().cast();
            // SAFETY: `staged` has space for a vector, and the row owns the columns that are copied from it.
            unsafe {
                product.store_inputs(simd.load_padded(now), staged);
                to.copy_from_nonoverlapping(staged, now.len() * 4 / layout.step_inputs());
            }
        }
        (values, column) = (later, column + now.len());
    }
}

#[inline(always)]
pub fn stream<S: Simd>(simd: S, streaming: Streaming, values: &[f32]) -> f32 {
    const AHEAD: usize = 1024;
    let (length, line) = (values.len() / CHAINS, LINE / 4);
    let interleaved = streaming == Streaming::Interleaved;
    let (apart, step) = if interleaved { (length, line) } else { (line, CHAINS * line) };
    let mut sums = [simd.splat(0.0); CHAINS];
    for offset in (0..).step_by(step).take(length / line) {
        for (chain, sum) in sums.iter_mut().enumerate() {
            let values = &values[chain * apart + offset..][..line];
            if interleaved {
                prefetch(values.as_ptr().cast::<u8>().wrapping_add(AHEAD));
            } else {
                prefetch_near(values.as_ptr().cast::<u8>().wrapping_add(READ_AHEAD_BYTES));
            }
            for vector in values.chunks_exact(S::LANES) {
                *sum = simd.add(*sum, simd.load(vector));
            }
        }
    }
    total(simd, sums)
}

#[inline(always)]
pub fn multiply_in_registers<P: Product>(product: P, turns: usize) -> usize {
    const MOST: usize = 24;
    let (simd, layout) = (product.simd(), P::LAYOUT);
    let chains = 2 * layout.tile_rows;
    // These bits are an ordinary number as one f32 and as two bf16 values.
    let x = simd.splat(black_box(f32::from_bits(0x3C23_3C23)));
    let mut sums = [x; MOST];
    for (index, sum) in sums[..chains].iter_mut().enumerate() {
        *sum = simd.splat(black_box(index as f32));
    }
    for _ in 0..turns {
        for sum in &mut sums[..chains] {
            *sum = product.accumulate(x, x, *sum);
        }
    }
    for &sum in &sums[..chains] {
        black_box(simd.sum_lanes(sum));
    }
    2 * turns * chains * layout.lanes * layout.step_inputs()
}
