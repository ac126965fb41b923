//! The two products of attention, for one tile of queries over one segment.
//!
//! Each sum takes its steps one after another, so its bits do not depend on which queries share the tile.

use std::ops::Range;

use super::super::kv_tile::KvTileLayout;
use super::super::panel_layout::{LINE, Order};
use super::super::prefetch::Prefetch;
use super::super::product::{PlainF32, Product};
use super::super::simd::Simd;
use super::super::tile::Sums;
use super::softmax::{Factors, softmax_grain};
use super::tile_reader::{Panels, Place, Q8Keys, Q8Values, TileReader};
use crate::{KvFormat, PAGE_TOKENS};

/// The pages in a *segment*: the keys that share one softmax maximum. Segments are fixed by position.
pub const SEGMENT_PAGES: usize = 4;
pub const SEGMENT_TOKENS: usize = SEGMENT_PAGES * PAGE_TOKENS;

/// Some rows of inputs times the keys, or the values, of a segment.
pub struct SegmentProduct<'a> {
    pub kv_tile: &'a KvTileLayout,
    /// Those that `keys` does not touch may be empty.
    pub kv_tiles: &'a [&'a [u8]; SEGMENT_PAGES],
    /// Whole grains of a softmax, counted from the segment's first key.
    pub keys: Range<usize>,
    /// From one to the layout's `tile_rows`.
    pub rows: usize,
    /// Blocks that have a line for each row: of queries, or of the weights of `keys`.
    pub inputs: &'a [f32],
    /// From one block of the inputs to the next.
    pub input_stride: usize,
    /// For each row, the scores of `keys`, or the weighted sum of values.
    pub out: &'a mut [f32],
    pub out_stride: usize,
    /// What to fetch while each page is read.
    pub prefetches: &'a mut [Prefetch; SEGMENT_PAGES],
}

impl SegmentProduct<'_> {
    /// Checks all that the loops rely on, for inputs of so many `blocks` and outputs of this `width`.
    fn check<P: Product>(&self, blocks: usize, width: usize) {
        let Self { kv_tile, keys, rows, .. } = self;
        let grain = softmax_grain(&P::LAYOUT);
        assert!(kv_tile.layout == P::LAYOUT, "the pages belong to another back end");
        assert!(!keys.is_empty() && keys.start.is_multiple_of(grain) && keys.end.is_multiple_of(grain));
        for bytes in &self.kv_tiles[keys.start / PAGE_TOKENS..keys.end.div_ceil(PAGE_TOKENS)] {
            assert!(bytes.len() == kv_tile.bytes() && bytes.as_ptr().cast::<f32>().is_aligned());
        }
        assert!(self.inputs.len() >= (blocks - 1) * self.input_stride + rows * LINE / 4);
        assert!(self.out.len() >= (rows - 1) * self.out_stride + width);
    }
}

/// Calls `$function` for the product's number of rows, with the reader for its KV format.
macro_rules! dispatch {
    ($function:ident, $q8:ty, $product:expr, $call:expr $(, $argument:expr)?) => {
        match $call.kv_tile.kv {
            KvFormat::Full => dispatch!(@rows $function, P, Panels, ($product, $call $(, $argument)?), $call.rows),
            KvFormat::Q8 if const { matches!(P::ORDER, Order::Pairs) } => {
                dispatch!(@rows $function, P, $q8, ($product, $call $(, $argument)?), $call.rows)
            }
            // Once widened to f32, all formats multiply alike, so they share their code.
            KvFormat::Q8 => {
                let plain = PlainF32($product.simd());
                dispatch!(@rows $function, PlainF32<P::Simd>, $q8, (plain, $call $(, $argument)?), $call.rows)
            }
        }
    };
    (@rows $function:ident, $product:ty, $reader:ty, $arguments:tt, $rows:expr) => {
        dispatch!(@each $function, $product, $reader, $arguments, $rows, 1 2 3 4 5 6 7 8 9 10 11 12)
    };
    (@each $function:ident, $product:ty, $reader:ty, $arguments:tt, $rows:expr, $($count:literal)+) => {
        match $rows {
            // The guard keeps tiles that do not fit from being compiled.
            $($count if const { $count <= P::LAYOUT.tile_rows } => $function::<$product, $reader, $count> $arguments,)+
            rows => panic!("a tile cannot have {rows} rows"),
        }
    };
}

/// Writes the products of queries and keys.
pub fn score<P: Product>(product: P, call: &mut SegmentProduct) {
    call.check::<P>(call.kv_tile.keys.blocks, call.keys.len());
    // SAFETY: the extents were checked above.
    unsafe { dispatch!(score_rows, Q8Keys, product, call) }
}

/// Multiplies weights and values, and merges the result into `out` by each row's `factors`.
pub fn mix<P: Product>(product: P, call: &mut SegmentProduct, factors: &Factors) {
    call.check::<P>(P::LAYOUT.blocks(call.keys.len()), call.kv_tile.value_width());
    // SAFETY: the extents were checked above.
    unsafe { dispatch!(mix_rows, Q8Values, product, call, factors) }
}

/// # Safety
/// The call has `ROWS` rows, was checked, and has keys that `R` reads.
#[inline(never)]
unsafe fn score_rows<P: Product, R: TileReader, const ROWS: usize>(product: P, call: &mut SegmentProduct) {
    product.vectorize(
        #[inline(always)]
        // SAFETY: the caller's promise. A grain is two panels.
        || unsafe {
            if const { P::LAYOUT.takes_two_panels(ROWS) } {
                score_panels::<P, R, ROWS, 2>(product, call)
            } else {
                score_panels::<P, R, ROWS, 1>(product, call)
            }
        },
    )
}

/// # Safety
/// As for [`score_rows`], and the keys are whole groups of `PANELS` panels.
#[inline(always)]
unsafe fn score_panels<P: Product, R: TileReader, const ROWS: usize, const PANELS: usize>(
    product: P,
    call: &mut SegmentProduct,
) {
    let (simd, layout, matrix) = (product.simd(), P::LAYOUT, &call.kv_tile.keys);
    for key in call.keys.clone().step_by(PANELS * layout.panel_width()) {
        let (page, first_panel) = (key / PAGE_TOKENS, key % PAGE_TOKENS / layout.panel_width());
        let mut sums: Sums<P, ROWS, PANELS> = [[[simd.splat(0.0); 2]; PANELS]; ROWS];
        for block in 0..matrix.blocks {
            call.prefetches[page].advance(PANELS);
            let place = Place { kv_tile: call.kv_tiles[page].as_ptr(), matrix, first_panel, block };
            // SAFETY: the caller's promise.
            unsafe {
                R::multiply(product, place, call.inputs.as_ptr().add(block * call.input_stride).cast(), &mut sums)
            };
        }
        let (out, stride) = (call.out[key - call.keys.start..].as_mut_ptr(), call.out_stride);
        for (row, sums) in sums.iter().enumerate() {
            for (index, &sum) in sums.as_flattened().iter().enumerate() {
                // SAFETY: the caller promises that `out` covers these rows and keys.
                simd.store(sum, unsafe { lanes::<P>(out.add(row * stride), index) });
            }
        }
    }
}

/// # Safety
/// The call has `ROWS` rows, was checked, and has values that `R` reads.
#[inline(never)]
unsafe fn mix_rows<P: Product, R: TileReader, const ROWS: usize>(
    product: P,
    call: &mut SegmentProduct,
    factors: &Factors,
) {
    product.vectorize(
        #[inline(always)]
        || {
            let (mut panel, panels) = (0, call.kv_tile.values.panels);
            if const { P::LAYOUT.takes_two_panels(ROWS) } {
                while panel + 2 <= panels {
                    // SAFETY: the caller's promise, and the values have both panels.
                    unsafe { mix_panels::<P, R, ROWS, 2>(product, call, factors, panel) };
                    panel += 2;
                }
            }
            for panel in panel..panels {
                // SAFETY: the caller's promise, and the values have the panel.
                unsafe { mix_panels::<P, R, ROWS, 1>(product, call, factors, panel) };
            }
        },
    )
}

/// The sums stay in registers from the segment's first page to the merge.
///
/// # Safety
/// As for [`mix_rows`], and the values have `PANELS` panels from `first_panel` on.
#[inline(always)]
unsafe fn mix_panels<P: Product, R: TileReader, const ROWS: usize, const PANELS: usize>(
    product: P,
    call: &mut SegmentProduct,
    factors: &Factors,
    first_panel: usize,
) {
    let (simd, layout, matrix) = (product.simd(), P::LAYOUT, &call.kv_tile.values);
    let mut sums: Sums<P, ROWS, PANELS> = [[[simd.splat(0.0); 2]; PANELS]; ROWS];
    let mut inputs = call.inputs.as_ptr();
    for key in call.keys.clone().step_by(layout.block_inputs()) {
        let (page, block) = (key / PAGE_TOKENS % SEGMENT_PAGES, key % PAGE_TOKENS / layout.block_inputs());
        call.prefetches[page].advance(PANELS);
        let place = Place { kv_tile: call.kv_tiles[page].as_ptr(), matrix, first_panel, block };
        // SAFETY: the caller's promise.
        unsafe { R::multiply(product, place, inputs.cast(), &mut sums) };
        inputs = inputs.wrapping_add(call.input_stride);
    }
    let (out, stride) = (call.out.as_mut_ptr().wrapping_add(first_panel * layout.panel_width()), call.out_stride);
    for (row, sums) in sums.iter().enumerate() {
        let (earlier, added) = (simd.splat(factors.earlier[row]), simd.splat(factors.added[row]));
        for (index, &sum) in sums.as_flattened().iter().enumerate() {
            // SAFETY: the caller promises that `out` covers these rows and panels.
            let out = unsafe { lanes::<P>(out.add(row * stride), index) };
            simd.store(simd.mul_add(simd.load(out), earlier, simd.mul(sum, added)), out);
        }
    }
}

/// The vector at `index` from `first` on.
///
/// # Safety
/// It is valid, and nothing else uses it while the result lives.
#[inline(always)]
unsafe fn lanes<'a, P: Product>(first: *mut f32, index: usize) -> &'a mut [f32] {
    // SAFETY: the caller's promise.
    unsafe { std::slice::from_raw_parts_mut(first.add(index * P::Simd::LANES), P::Simd::LANES) }
}
