//! Launches the product of quantized weights for few rows. See quantized_product.cu.

use super::form::{PANEL_COLUMNS, SPAN_COLUMNS};
use super::turns::Turn;
use crate::Result;
use crate::cuda::buffers::Rows;
use crate::cuda::card::Card;
use crate::cuda::defines::{MAX_STAGES, loaders, max_block_tiles};
use crate::cuda::gating::KernelGating;
use crate::cuda::module::{Kernel, Module};
use crate::cuda::stream::{ByValue, Grid, Stream};
use crate::cuda::streamed::{Epilogue, ROW_BYTES, SWIZZLE_BYTES};
use crate::cuda::tensor_map::TensorMap;

const TEAM: usize = 4;
const PANELS: usize = SPAN_COLUMNS / PANEL_COLUMNS;

/// See quantized.cu.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Weights {
    pub tiles: u64,
    pub first: u32,
    pub outputs: u32,
    pub inner: u32,
    pub ups: u32,
    pub tile_count: u32,
}

/// See quantized_product.cu.
#[derive(Clone, Copy)]
#[repr(C)]
struct Product {
    x: u64,
    bias: u64,
    out: u64,
    rows: u32,
    stride: u32,
    block_tiles: u32,
    x_rows: u32,
    stages: u32,
    stage_bytes: u32,
    epilogue: u32,
    gating: KernelGating,
    first_spans: u32,
    half: u32,
    turn: Turn,
}

/// How a product is divided among blocks, and laid out in their shared memory.
pub struct Blocking {
    /// Of 8 rows of `x`.
    row_tiles: usize,
    x_rows: usize,
    block_tiles: usize,
    stages: usize,
    stage_bytes: usize,
    first_spans: usize,
    halves: usize,
    grid: Grid,
}

impl Blocking {
    pub fn blocks(&self) -> usize {
        self.grid.blocks.iter().product()
    }
}

/// What one launch multiplies.
pub struct Launch<'a> {
    pub x: &'a Rows,
    pub weights: ByValue<Weights>,
    /// It has been prepared for the rows of `x`, which are as long as those of the `weights`.
    pub out: &'a Rows,
    pub epilogue: Epilogue<'a>,
    pub turn: Turn,
}

/// The kernels of one form.
pub struct StreamedProduct {
    /// For 8, 16 and 32 rows, and on Hopper for 64.
    kernels: Vec<Kernel>,
    span_bytes: usize,
    pub hopper: bool,
}

impl StreamedProduct {
    pub fn new(module: Module, span_bytes: usize) -> Result<Self> {
        let kernels = [1, 2, 4]
            .into_iter()
            .chain(module.hopper.then_some(8))
            .map(|tiles| module.staged_kernel(&format!("product_{tiles}")));
        Ok(Self { kernels: kernels.collect::<Result<_>>()?, span_bytes, hopper: module.hopper })
    }

    /// For a segment of `tiles` tiles, which shares the card with the rest of its matrix's `all_tiles`. The first
    /// half of the matrix has `first_columns`, which may be all.
    pub fn blocking(&self, card: &Card, x: &Rows, [tiles, all_tiles]: [usize; 2], first_columns: usize) -> Blocking {
        let (rows, spans, halves) = (x.count, first_columns.div_ceil(SPAN_COLUMNS), x.stride.div_ceil(first_columns));
        let layers = if self.hopper { halves } else { 1 };
        let share = |row_tiles: usize| (layers * all_tiles * rows.div_ceil(8 * row_tiles)).div_ceil(card.processors);
        // Steps of 64 rows are slower than those of 32, so they pay only where a multiprocessor has enough tiles.
        let most_row_tiles = if self.hopper && share(4) > TEAM { 8 } else { 4 };
        let row_tiles = rows.div_ceil(8).next_power_of_two().min(most_row_tiles);
        let most_tiles = max_block_tiles(self.hopper) / row_tiles.div_ceil(4);
        let x_rows = if self.hopper && rows < 8 { rows } else { 8 * row_tiles };
        let bytes =
            |tiles: usize| (PANELS * x_rows * ROW_BYTES + tiles * self.span_bytes).next_multiple_of(SWIZZLE_BYTES);
        let most_stages = |tiles| ((card.shared_bytes - SWIZZLE_BYTES) / bytes(tiles)).min(MAX_STAGES);
        // A small matrix takes only the multiprocessors that can hold it. The next product starts on the others.
        let least_tiles = if self.hopper && most_stages(TEAM) >= spans { TEAM } else { 1 };
        let block_tiles = share(row_tiles).clamp(least_tiles, most_tiles);
        let (stages, stage_bytes) = (most_stages(block_tiles).min(spans), bytes(block_tiles));
        // Where two blocks fit, those that start early pair up and leave other multiprocessors idle.
        let least_bytes = if self.hopper { card.shared_bytes / 2 + SWIZZLE_BYTES } else { 0 };
        let grid = Grid {
            blocks: [rows.div_ceil(8 * row_tiles), tiles.div_ceil(block_tiles), layers],
            threads: 32 * block_tiles.next_multiple_of(TEAM) + loaders(self.hopper),
            shared_bytes: least_bytes.max(stages * stage_bytes + SWIZZLE_BYTES),
        };
        Blocking { row_tiles, x_rows, block_tiles, stages, stage_bytes, first_spans: spans, halves, grid }
    }

    pub fn run(&self, stream: &Stream, blocking: &Blocking, launch: Launch) -> Result<()> {
        let &Blocking { row_tiles, x_rows, block_tiles, stages, stage_bytes, first_spans, halves, grid } = blocking;
        let Launch { x, weights, out, epilogue, turn } = launch;
        let (rows, (epilogue, bias, gating)) = (x.count, epilogue.parts());
        let product = Product {
            x: stream.address(x.row(0), rows * x.row_bytes),
            bias: bias.map_or(0, |bias| stream.address(bias.start(), 4 * out.width)),
            out: stream.address(out.row(0), rows * out.row_bytes),
            rows: rows as u32,
            stride: out.stride as u32,
            block_tiles: block_tiles as u32,
            x_rows: x_rows as u32,
            stages: stages as u32,
            stage_bytes: stage_bytes as u32,
            epilogue,
            gating,
            first_spans: first_spans as u32,
            half: 0,
            turn,
        };
        let Weights { tiles, inner, tile_count, .. } = weights.0;
        let size = [self.span_bytes / PANELS, inner as usize / PANEL_COLUMNS, tile_count as usize];
        let [weights_map, x_map] = match self.hopper {
            true => [
                TensorMap::of_tiles(stream, tiles, size, [PANELS, block_tiles])?,
                TensorMap::new(stream, product.x, [rows, x.stride], [x_rows, PANELS])?,
            ],
            false => [TensorMap::unused(), TensorMap::unused()],
        }
        .map(ByValue);
        let kernel = &self.kernels[row_tiles.ilog2() as usize];
        let layers = grid.blocks[2];
        // SAFETY: `address` checked the rows, and the kernel keeps to them and to the outputs of the weights.
        (0..halves as u32).step_by(layers).try_for_each(|half| unsafe {
            stream.launch_in_clusters(
                kernel,
                grid,
                layers,
                &[&weights_map, &x_map, &weights, &ByValue(Product { half, ..product })],
            )
        })
    }
}
