//! Reads the keys or the values of a KV tile as the weights of a product.

use std::array::from_fn;
use std::slice;

use super::super::kv_tile::Extent;
use super::super::product::Product;
use super::super::simd::{MAX_LANES, Simd};
use super::super::tile::{Sums, multiply_block};
use crate::{PAGE_TOKENS, Q8Block};

/// One block of some neighbouring panels of a KV tile's matrix.
#[derive(Clone, Copy)]
pub struct Place<'a> {
    pub kv_tile: *const u8,
    pub matrix: &'a Extent,
    pub first_panel: usize,
    pub block: usize,
}

pub trait TileReader {
    /// Adds the products of the block at `place` with one block of `inputs` to `sums`.
    ///
    /// # Safety
    /// The tile is whole and aligned for f32, its matrix is of this reader's kind and laid out for `P`, and it has the
    /// block and the panels. `inputs` is aligned for f32, and has a line for each row.
    unsafe fn multiply<P: Product, const ROWS: usize, const PANELS: usize>(
        product: P,
        place: Place,
        inputs: *const u8,
        sums: &mut Sums<P, ROWS, PANELS>,
    );
}

/// Keys or values in the model's format.
pub struct Panels;

impl TileReader for Panels {
    #[inline(always)]
    unsafe fn multiply<P: Product, const ROWS: usize, const PANELS: usize>(
        product: P,
        Place { kv_tile, matrix, first_panel, block }: Place,
        inputs: *const u8,
        sums: &mut Sums<P, ROWS, PANELS>,
    ) {
        let (step_bytes, panel_stride) = (P::LAYOUT.step_bytes(), matrix.panel_stride);
        let first = kv_tile.wrapping_add(matrix.start + first_panel * panel_stride + P::LAYOUT.panel_bytes(block));
        // SAFETY: the caller's promise.
        unsafe {
            multiply_block(
                product,
                true,
                inputs,
                sums,
                #[inline(always)]
                |panel, step| {
                    let weights = first.add(panel * panel_stride + step * step_bytes);
                    product.weights(slice::from_raw_parts(weights.cast(), step_bytes / 4))
                },
            );
        }
    }
}

/// Keys under q8. They are widened in registers, to just the values that [`Panels`] would read.
pub struct Q8Keys;

impl TileReader for Q8Keys {
    #[inline(always)]
    unsafe fn multiply<P: Product, const ROWS: usize, const PANELS: usize>(
        product: P,
        Place { kv_tile, matrix, first_panel, block }: Place,
        inputs: *const u8,
        sums: &mut Sums<P, ROWS, PANELS>,
    ) {
        let (simd, layout) = (product.simd(), P::LAYOUT);
        let (token, dimension) = (first_panel * layout.panel_width(), block * layout.block_inputs());
        // SAFETY: the caller's promise. A block of the product lies within one q8 block, so it has one scale a token.
        unsafe {
            let scales: [_; PANELS] = from_fn(
                #[inline(always)]
                |panel| {
                    let exponents = kv_tile.add(matrix.exponent(token + panel * layout.panel_width(), dimension));
                    scales(slice::from_raw_parts(exponents, layout.panel_width()))
                },
            );
            let first = kv_tile.add(matrix.key_integer(token, dimension)).cast::<i8>();
            multiply_block(
                product,
                false,
                inputs,
                sums,
                #[inline(always)]
                |panel, step| {
                    product.weights_from(
                        #[inline(always)]
                        |half, input| {
                            let line = first.add((step * layout.step_inputs() + input) * PAGE_TOKENS);
                            let integers =
                                slice::from_raw_parts(line.add((2 * panel + half) * layout.lanes), layout.lanes);
                            simd.mul(simd.load_i8(integers), simd.load(&scales[panel][half * layout.lanes..]))
                        },
                    )
                },
            );
        }
    }
}

/// Values under q8, widened as the keys are.
pub struct Q8Values;

impl TileReader for Q8Values {
    #[inline(always)]
    unsafe fn multiply<P: Product, const ROWS: usize, const PANELS: usize>(
        product: P,
        Place { kv_tile, matrix, first_panel, block }: Place,
        inputs: *const u8,
        sums: &mut Sums<P, ROWS, PANELS>,
    ) {
        let (simd, layout) = (product.simd(), P::LAYOUT);
        let token = block * layout.block_inputs();
        // SAFETY: the caller's promise. A panel lies within one q8 block, so it has one scale a token.
        unsafe {
            let panels: [_; PANELS] = from_fn(
                #[inline(always)]
                |panel| {
                    let dimension = (first_panel + panel) * layout.panel_width();
                    let exponents = kv_tile.add(matrix.exponent(token, dimension));
                    let integers = kv_tile.add(matrix.value_integer(token, dimension)).cast::<i8>();
                    (integers, scales(slice::from_raw_parts(exponents, layout.block_inputs())))
                },
            );
            multiply_block(
                product,
                false,
                inputs,
                sums,
                #[inline(always)]
                |panel, step| {
                    product.weights_from(
                        #[inline(always)]
                        |half, input| {
                            let ((first, scales), token) = (&panels[panel], step * layout.step_inputs() + input);
                            let integers = first.add(token * Q8Block::LENGTH + half * layout.lanes);
                            simd.mul(
                                simd.load_i8(slice::from_raw_parts(integers, layout.lanes)),
                                simd.splat(scales[token]),
                            )
                        },
                    )
                },
            );
        }
    }
}

/// The scales of a panel's outputs, or of a block's inputs.
#[inline(always)]
fn scales(exponents: &[u8]) -> [f32; 2 * MAX_LANES] {
    const { assert!(Q8Block::LENGTH.is_multiple_of(2 * MAX_LANES), "a panel or a block straddles two q8 blocks") };
    let mut scales = [0.0; 2 * MAX_LANES];
    scales.iter_mut().zip(exponents).for_each(|(scale, &exponent)| *scale = Q8Block::scale(exponent));
    scales
}
