//! Hopper's gated product for many rows. See gate_hopper.cu.

use super::buffers::Rows;
use super::gating::KernelGating;
use super::matrix::Matrix;
use super::module::{Kernel, Module};
use super::stream::{Argument, ByValue, Grid, Stream};
use super::tensor_map::TensorMap;
use crate::Result;

/// The rows and the gates of a block's tile.
const SIDE: usize = 128;
const STAGES: usize = 4;
const STAGE_BYTES: usize = 3 * SIDE * 64 * 2;
const THREADS: usize = 288;
/// How much of `x` stays in L2 while the weights pass through it.
const BAND_BYTES: usize = 13 << 20;

pub struct GatedProduct(Kernel);

impl GatedProduct {
    pub fn new(module: Module) -> Result<Self> {
        module.staged_kernel("gated_product").map(Self)
    }

    /// `matrix` holds gates and then ups, and `out` has been prepared for the rows of `x`.
    pub fn run(&self, stream: &Stream, x: &Rows, matrix: &Matrix, gating: KernelGating, out: &Rows) -> Result<()> {
        let (rows, inner) = (x.count, x.stride);
        let map = |place, rows| {
            TensorMap::new(stream, stream.address(place, 2 * rows * inner), [rows, inner], [SIDE, 1]).map(ByValue)
        };
        let (weights, inputs) = (map(matrix.memory.start(), 2 * out.stride)?, map(x.row(0), rows)?);
        let pairs = (rows.div_ceil(2 * SIDE) * out.stride.div_ceil(SIDE)).min(stream.card.processors / 2);
        let band = (BAND_BYTES / (2 * SIDE * x.row_bytes)).max(1);
        let grid = Grid { blocks: [2 * pairs, 1, 1], threads: THREADS, shared_bytes: STAGES * STAGE_BYTES + 1024 };
        let arguments: [&dyn Argument; _] =
            [&weights, &inputs, &out.memory, &rows, &inner, &out.width, &out.stride, &band, &STAGES, &ByValue(gating)];
        // SAFETY: `address` checked the inputs, and `out` is large enough for their rows.
        unsafe { stream.launch(&self.0, grid, &arguments) }
    }
}
