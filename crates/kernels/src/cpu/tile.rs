//! The inner loop of every product, attention's included: a few rows times a few panels, summed in registers.
//!
//! Each sum takes its steps one after another, so its bits do not depend on how a product is cut into tiles.

use std::slice;

use super::panel_layout::{BLOCK_STEPS, LINE};
use super::prefetch::Prefetch;
use super::product::{Product, Vector};
use super::simd::Simd;

/// For each row and panel, its two vectors of sums.
pub type Sums<P, const ROWS: usize, const PANELS: usize> = [[[Vector<P>; 2]; PANELS]; ROWS];

/// One call of the inner loop. See [`layout`](super::layout) for the terms.
pub struct Tile<'a> {
    /// From one to the layout's `tile_rows`.
    pub rows: usize,
    pub panels: usize,
    pub blocks: usize,
    /// The tile of inputs, from the first block on.
    pub inputs: &'a [u8],
    /// The panels, from the first block of the first on.
    pub weights: &'a [u8],
    /// In bytes.
    pub panel_stride: usize,
    /// A row of `panels × panel_width` sums for each row of inputs.
    pub sums: &'a mut [f32],
    pub sum_stride: usize,
    /// Whether to go on from `sums`, rather than from zero.
    pub resume: bool,
    pub prefetch: Prefetch,
}

pub fn multiply<P: Product>(product: P, tile: &mut Tile) {
    let layout = P::LAYOUT;
    assert!(tile.inputs.len() >= layout.tile_bytes(tile.blocks) && tile.inputs.as_ptr().cast::<f32>().is_aligned());
    assert!(tile.weights.len() >= (tile.panels - 1) * tile.panel_stride + layout.panel_bytes(tile.blocks));
    assert!(tile.weights.as_ptr().cast::<f32>().is_aligned() && tile.panel_stride.is_multiple_of(4));
    assert!(tile.sums.len() >= (tile.rows - 1) * tile.sum_stride + tile.panels * layout.panel_width());

    macro_rules! by_rows {
        ($($rows:literal)+) => {
            match tile.rows {
                // SAFETY: the extents were checked above. The guard keeps tiles that do not fit from being compiled.
                $($rows if const { $rows <= P::LAYOUT.tile_rows } => unsafe { multiply_rows::<P, $rows>(product, tile) },)+
                rows => panic!("a tile cannot have {rows} rows"),
            }
        };
    }
    by_rows!(1 2 3 4 5 6 7 8 9 10 11 12);
}

/// # Safety
/// The tile has `ROWS` rows, and its slices are aligned and cover its extents.
#[inline(never)]
unsafe fn multiply_rows<P: Product, const ROWS: usize>(product: P, tile: &mut Tile) {
    product.vectorize(
        #[inline(always)]
        || {
            let mut panel = 0;
            if const { P::LAYOUT.panels_at_once() == 4 && 4 * ROWS < P::LAYOUT.tile_rows } {
                while panel + 4 <= tile.panels {
                    // SAFETY: the caller's promise, and all four panels are the tile's.
                    unsafe { multiply_panels::<P, ROWS, 4>(product, tile, panel) };
                    panel += 4;
                }
            }
            if const { P::LAYOUT.takes_two_panels(ROWS) } {
                while panel + 2 <= tile.panels {
                    // SAFETY: the caller's promise, and both panels are the tile's.
                    unsafe { multiply_panels::<P, ROWS, 2>(product, tile, panel) };
                    panel += 2;
                }
            }
            for panel in panel..tile.panels {
                // SAFETY: the caller's promise, and the panel is the tile's.
                unsafe { multiply_panels::<P, ROWS, 1>(product, tile, panel) };
            }
        },
    )
}

/// # Safety
/// As for [`multiply_rows`], and the tile has `PANELS` panels from `first` on.
#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "the indices also address memory")]
unsafe fn multiply_panels<P: Product, const ROWS: usize, const PANELS: usize>(
    product: P,
    tile: &mut Tile,
    first: usize,
) {
    let (simd, layout) = (product.simd(), P::LAYOUT);
    let (lanes, step_bytes) = (layout.lanes, layout.step_bytes());
    let Tile { panel_stride, sum_stride, mut prefetch, .. } = *tile;
    let stored = tile.sums.as_mut_ptr();
    let place = |row: usize, panel: usize, half: usize| {
        // SAFETY: the caller promises that `sums` covers these rows and panels.
        unsafe { slice::from_raw_parts_mut(stored.add(row * sum_stride + (2 * (first + panel) + half) * lanes), lanes) }
    };

    let mut sums: Sums<P, ROWS, PANELS> = [[[simd.splat(0.0); 2]; PANELS]; ROWS];
    if tile.resume {
        for row in 0..ROWS {
            for panel in 0..PANELS {
                sums[row][panel] = [simd.load(place(row, panel, 0)), simd.load(place(row, panel, 1))];
            }
        }
    }

    let mut weights = tile.weights.as_ptr().wrapping_add(first * panel_stride);
    let mut inputs = tile.inputs.as_ptr();
    for _ in 0..tile.blocks {
        prefetch.advance(PANELS);
        // SAFETY: the caller promises that `inputs` and `weights` cover these panels and blocks.
        unsafe {
            multiply_block(
                product,
                true,
                inputs,
                &mut sums,
                #[inline(always)]
                |panel, step| {
                    let step = weights.add(panel * panel_stride + step * step_bytes);
                    product.weights(slice::from_raw_parts(step.cast(), step_bytes / 4))
                },
            );
        }
        weights = weights.wrapping_add(layout.panel_bytes(1));
        inputs = inputs.wrapping_add(layout.tile_bytes(1));
    }
    tile.prefetch = prefetch;

    for row in 0..ROWS {
        for panel in 0..PANELS {
            simd.store(sums[row][panel][0], place(row, panel, 0));
            simd.store(sums[row][panel][1], place(row, panel, 1));
        }
    }
}

/// Adds one block to `sums`. `weights` takes a panel and a step of the block, and gives its two vectors. If that takes
/// many instructions, the steps should not be `unrolled`, or the sums would spill from the registers.
///
/// # Safety
/// `inputs` is aligned for f32, and has a line for each row.
#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "the indices also address memory")]
pub unsafe fn multiply_block<P: Product, const ROWS: usize, const PANELS: usize>(
    product: P,
    unrolled: bool,
    inputs: *const u8,
    sums: &mut Sums<P, ROWS, PANELS>,
    weights: impl Fn(usize, usize) -> [Vector<P>; 2],
) {
    let simd = product.simd();
    if const { P::Simd::MULTIPLIES_BY_ELEMENT } {
        for step in (0..BLOCK_STEPS).step_by(2) {
            for panel in 0..PANELS {
                let weights = [weights(panel, step), weights(panel, step + 1)];
                for row in 0..ROWS {
                    // SAFETY: the caller's promise.
                    let inputs = unsafe { &*inputs.add(row * LINE + step * 4).cast() };
                    sums[row][panel] = simd.add_two_steps(weights, inputs, sums[row][panel]);
                }
            }
        }
        return;
    }
    macro_rules! steps {
        ($($step:expr),+) => {{$(
            for panel in 0..PANELS {
                let [low, high] = weights(panel, $step);
                for row in 0..ROWS {
                    // SAFETY: the caller's promise.
                    let input = simd.splat(unsafe { inputs.add(row * LINE + $step * 4).cast::<f32>().read() });
                    let sum = &mut sums[row][panel];
                    *sum = [product.accumulate(low, input, sum[0]), product.accumulate(high, input, sum[1])];
                }
            }
        )+}};
    }
    // A core that is shared with another thread runs out of slots for instructions before it does of multipliers,
    // so whole tiles spend none on counting steps.
    if const { ROWS == P::LAYOUT.tile_rows && BLOCK_STEPS == 16 } && unrolled {
        steps!(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
    } else {
        for step in (0..BLOCK_STEPS).step_by(2) {
            steps!(step, step + 1);
        }
    }
}
