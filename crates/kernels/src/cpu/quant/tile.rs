//! The inner loop of quantized products: a few rows times a few panels.
//!
//! A block's products are summed exactly, in integers. Each output then adds its blocks in f32, one after another, so
//! its bits do not depend on how a product is cut into tiles.

use std::hint::black_box;
use std::mem::MaybeUninit;
use std::slice;

use super::block_layout::STEPS;
use super::dot::{Dot, Vector};
use super::inputs::{InputBlock, center, run_steps};
use super::weights::{Packed, Scheme, Unpacked, Weights};
use crate::cpu::panel_layout::LINE;
use crate::cpu::prefetch::Prefetch;
use crate::cpu::simd::{Simd, prefetch_near};
use crate::cpu::streaming::READ_AHEAD_BYTES;

/// One call of the inner loop.
pub struct Tile<'a> {
    /// From one to [`Dot::TILE_ROWS`].
    pub rows: usize,
    /// For each block, that of every row. The blocks are whole groups.
    pub inputs: &'a [InputBlock],
    /// The panels, from the first block of the first on.
    pub weights: &'a [u8],
    /// Only a tile with all its rows and one panel takes [`Unpacked`] weights.
    pub unpacked: bool,
    pub panels: usize,
    /// In bytes.
    pub panel_stride: usize,
    /// Whether the panels take turns block by block, rather than follow one another.
    pub interleaved: bool,
    /// The panels' sums for each row, which are added to.
    pub sums: &'a mut [f32],
    pub sum_stride: usize,
    pub prefetch: Prefetch,
    /// Whether the tile is the only one to read its weights, front to back, and fetches ahead of itself.
    pub reads_ahead: bool,
}

pub fn multiply<D: Dot, const QUANT: usize>(dot: D, tile: &mut Tile) {
    macro_rules! by_rows {
        ($($rows:literal)+) => {
            // The guards keep tiles that are never used from being compiled.
            match (tile.rows, tile.unpacked) {
                $(($rows, false) if const { $rows <= D::TILE_ROWS } => multiply_rows::<D, QUANT, Packed, $rows>(dot, tile),)+
                $(($rows, true) if const { $rows == D::TILE_ROWS } => multiply_rows::<D, QUANT, Unpacked, $rows>(dot, tile),)+
                (rows, _) => panic!("this tile cannot have {rows} rows"),
            }
        };
    }
    by_rows!(1 2 3 4 5 6 7 8);
}

#[inline(never)]
fn multiply_rows<'a, D: Dot, const QUANT: usize, W: Weights<'a, D, QUANT>, const ROWS: usize>(
    dot: D,
    tile: &mut Tile<'a>,
) {
    dot.vectorize(
        #[inline(always)]
        move || {
            align_stack();
            // The closure takes the reference: copying the fields into it would wait for all of the caller's stores.
            let tile = std::convert::identity(tile);
            let Tile { weights, panels, panel_stride, interleaved, sum_stride, mut prefetch, reads_ahead, .. } = *tile;
            let (simd, inputs) = (dot.simd(), tile.inputs.as_chunks::<ROWS>().0);
            assert!(
                inputs.len().is_multiple_of(Scheme::<D, QUANT>::LAYOUT.group_blocks()) && (panels == 1 || W::STREAMED)
            );
            assert!(weights.len() >= (panels - 1) * panel_stride + W::bytes(inputs.len()));
            assert!(weights.as_ptr().cast::<u32>().is_aligned() && panel_stride.is_multiple_of(4));
            assert!(tile.sums.len() >= (ROWS - 1) * sum_stride + panels * 2 * D::LANES);
            let stored = tile.sums.as_mut_ptr();
            let place = move |panel: usize, index: usize| {
                let first = index / 2 * sum_stride + (2 * panel + index % 2) * D::LANES;
                // SAFETY: the length was checked above.
                unsafe { slice::from_raw_parts_mut(stored.add(first), D::LANES) }
            };
            let turn = if W::STREAMED && interleaved { 1 } else { inputs.len() };
            for (index, inputs) in inputs.chunks(turn).enumerate() {
                for panel in 0..if W::STREAMED { panels } else { 1 } {
                    let mut sums = [[simd.splat(0.0); 2]; ROWS];
                    for (index, sum) in sums.as_flattened_mut().iter_mut().enumerate() {
                        *sum = simd.load(place(panel, index));
                    }
                    for (block, inputs) in (index * turn..).zip(inputs) {
                        prefetch.advance(1);
                        if W::STREAMED && reads_ahead {
                            read_ahead::<D, QUANT>(weights.as_ptr().wrapping_add(panel * panel_stride), block);
                        }
                        // SAFETY: the length was checked above.
                        let weights = unsafe { W::at(weights.get_unchecked(panel * panel_stride..), block) };
                        dot.add_block::<QUANT, W, ROWS>(weights, inputs, &mut sums);
                    }
                    for (index, &sum) in sums.as_flattened().iter().enumerate() {
                        simd.store(sum, place(panel, index));
                    }
                }
            }
        },
    )
}

/// Fetches a block's share of the stream. A tile of one row computes so little that this must be free of branches.
#[inline(always)]
fn read_ahead<D: Dot, const QUANT: usize>(panel: *const u8, block: usize) {
    let layout = Scheme::<D, QUANT>::LAYOUT;
    let share = layout.panel_bytes(layout.group_blocks()) / layout.group_blocks();
    for line in 0..share.div_ceil(LINE) {
        prefetch_near(panel.wrapping_add(block * share + line * LINE + READ_AHEAD_BYTES));
    }
}

/// The sums of a tile do not all fit in registers. The compiler leaves the others' places aligned to 16 bytes only,
/// which costs up to a twentieth, unless something else in the frame needs more.
#[inline(always)]
fn align_stack() {
    #[repr(align(64))]
    struct Line {
        _bytes: MaybeUninit<[u8; 64]>,
    }
    black_box(&mut Line { _bytes: MaybeUninit::uninit() });
}

/// [`Dot::add_block`] a step at a time, for instructions that take each step's inputs from memory.
#[inline(always)]
pub fn add_block<'a, D: Dot, const QUANT: usize, W: Weights<'a, D, QUANT>, const ROWS: usize>(
    dot: D,
    weights: W,
    inputs: &[InputBlock; ROWS],
    sums: &mut [[Vector<D>; 2]; ROWS],
) {
    let (simd, layout) = (dot.simd(), Scheme::<D, QUANT>::LAYOUT);
    let (run, scaling) = (run_steps(layout.quant, D::NARROW), layout.quant.scaling());
    let (mut partials, mut totals) = ([[dot.splat(0); 2]; ROWS], [[dot.splat(0); 2]; ROWS]);
    // Written out, since each step unpacks its codes in another way.
    macro_rules! steps {
        ($($step:literal)+) => {$(
            let codes = [weights.codes(dot, $step, 0), weights.codes(dot, $step, 1)];
            for row in 0..ROWS {
                if $step % run == 0 {
                    partials[row] = [dot.splat(inputs[row].starts[$step / run]); 2];
                }
                let four = dot.splat(inputs[row].steps[$step]);
                for vector in 0..2 {
                    let partial = match center(layout.quant) {
                        0 if $step % run == 0 => dot.begin(codes[vector], four),
                        _ => dot.accumulate(partials[row][vector], codes[vector], four),
                    };
                    partials[row][vector] = partial;
                    if ($step + 1) % run == 0 {
                        let widened = match scaling.has_halves() {
                            true => dot.widen_times(partial, weights.factors(dot, $step / run, vector)),
                            false => dot.widen(partial),
                        };
                        totals[row][vector] = dot.add(totals[row][vector], widened);
                    }
                }
            }
        )+};
    }
    const { assert!(STEPS == 8) };
    steps!(0 1 2 3 4 5 6 7);

    for vector in 0..2 {
        let scales = weights.scales(dot, vector);
        for row in 0..ROWS {
            let (sum, input) = (&mut sums[row][vector], &inputs[row]);
            *sum = simd.mul_add(dot.to_float(totals[row][vector]), simd.mul(scales, simd.splat(input.scale)), *sum);
            for offset in 0..scaling.offsets() {
                let inputs = simd.splat(input.sum_for_offset(scaling, offset));
                *sum = simd.mul_add(weights.offsets(dot, offset, vector), inputs, *sum);
            }
        }
    }
}
