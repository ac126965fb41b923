//! The engine's own product on tensor cores. It is built for few rows, and defines the bits for any number.

use super::compile::MAX_STAGES;
use super::memory::Memory;
use super::module::{Kernel, Module};
use super::product::{Operands, Size};
use super::stream::{ByValue, Grid, Stream};
use super::tensor_map::TensorMap;
use crate::Result;

/// The threads of a block that only load.
pub fn loaders(hopper: bool) -> usize {
    if hopper { 32 } else { 128 }
}

/// Of weights, 8 rows each.
const MAX_GROUPS: usize = 16;
/// Of 8 rows and 64 columns.
const GROUP_BYTES: usize = 1024;
/// Two rings fit on a multiprocessor of Hopper, so the next product loads weights while this one ends.
const RING_BYTES: usize = 108 << 10;

/// See product.cu.
#[repr(C)]
struct Product {
    x: u64,
    weights: u64,
    bias: u64,
    out: u64,
    rows: u32,
    inner: u32,
    outputs: u32,
    width: u32,
    groups: u32,
    stages: u32,
    epilogue: u32,
}

/// What becomes of the sums.
#[derive(Clone, Copy)]
pub enum Epilogue<'a> {
    Store {
        bias: Option<&'a Memory>,
    },
    Add {
        bias: Option<&'a Memory>,
    },
    /// The first half of the outputs are gates and the second their ups. `width` of them are not padding.
    Gate {
        width: usize,
    },
}

pub struct StreamedProduct {
    /// By the logarithms of the tiles and the panels.
    kernels: Vec<Kernel>,
    hopper: bool,
}

impl StreamedProduct {
    pub fn new(module: Module) -> Result<Self> {
        let names = [1, 2, 4].into_iter().flat_map(|tiles| [1, 2, 4].map(|panels| format!("product_{tiles}_{panels}")));
        Ok(Self {
            kernels: names.take(8).map(|name| module.staged_kernel(&name)).collect::<Result<_>>()?,
            hopper: module.hopper,
        })
    }

    /// Panics unless the operands have this size, whose `inner` and `outputs` are multiples of 64.
    pub fn run(&self, stream: &Stream, size: Size, on: Operands, epilogue: Epilogue) -> Result<()> {
        let Size { rows, inner, outputs } = size;
        assert!(inner.is_multiple_of(64) && outputs.is_multiple_of(64));
        let (code, bias, width, halves, out_bytes) = match epilogue {
            Epilogue::Store { bias } => (0, bias, outputs, 1, 4 * rows * outputs),
            Epilogue::Add { bias } => (1, bias, outputs, 1, 4 * rows * outputs),
            Epilogue::Gate { width } => (2, None, width.min(outputs / 2), 2, rows * outputs),
        };
        let tiles = rows.div_ceil(8).next_power_of_two().min(4);
        let groups = (outputs / 8).div_ceil(stream.card.processors).next_multiple_of(halves).min(MAX_GROUPS);
        let panels = if groups > 8 { 1 } else { 4 }.min(8 / tiles);
        let stage_bytes = panels * (groups + tiles) * GROUP_BYTES;
        let stages =
            (RING_BYTES / stage_bytes).max(2).min((stream.card.shared_bytes - 1024) / stage_bytes).min(MAX_STAGES);
        let product = Product {
            x: stream.address(on.x, 2 * rows * inner),
            weights: stream.address(on.weights.start(), 2 * outputs * inner),
            bias: bias.map_or(0, |bias| stream.address(bias.start(), 4 * outputs)),
            out: stream.address(on.out, out_bytes),
            rows: rows as u32,
            inner: inner as u32,
            outputs: outputs as u32,
            width: width as u32,
            groups: groups as u32,
            stages: stages as u32,
            epilogue: code,
        };
        let map = |address, rows, box_rows| match self.hopper {
            true => TensorMap::new(stream, address, [rows, inner], [box_rows, panels]),
            false => Ok(TensorMap::unused()),
        };
        let (weights, x) = (map(product.weights, outputs, 8 * groups / halves)?, map(product.x, rows, 8 * tiles)?);
        let grid = Grid {
            blocks: [outputs.div_ceil(8 * groups), rows.div_ceil(8 * tiles), 1],
            threads: 32 * groups.div_ceil(2) + loaders(self.hopper),
            shared_bytes: stages * stage_bytes + 1024,
        };
        let kernel = &self.kernels[(3 * tiles.ilog2() + panels.ilog2()) as usize];
        // SAFETY: `address` checked that the buffers have the sizes that the kernel keeps to.
        unsafe { stream.launch(kernel, grid, &[&ByValue(weights), &ByValue(x), &ByValue(product)]) }
    }
}
