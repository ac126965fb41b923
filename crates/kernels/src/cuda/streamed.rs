//! The engine's own product on tensor cores. It is built for few rows, and defines the bits for any number.

use super::card::Card;
use super::defines::{MAX_STAGES, loaders};
use super::gating::KernelGating;
use super::memory::Memory;
use super::module::{Kernel, Module};
use super::operands::{Operands, Size};
use super::stream::{ByValue, Grid, Stream};
use super::tensor_map::TensorMap;
use crate::Result;

const MULTIPLIERS: usize = 128;
const MAX_BOX_ROWS: usize = 64;
/// Of a row's 64 columns in one panel.
pub const ROW_BYTES: usize = 128;
/// After this many bytes the swizzle repeats.
pub const SWIZZLE_BYTES: usize = 1024;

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
    box_rows: u32,
    x_rows: u32,
    stages: u32,
    stage_bytes: u32,
    epilogue: u32,
    gating: KernelGating,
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
        gating: KernelGating,
    },
}

impl<'a> Epilogue<'a> {
    pub fn plain(add: bool, bias: Option<&'a Memory>) -> Self {
        if add { Self::Add { bias } } else { Self::Store { bias } }
    }

    /// Its number in streaming.cu, and what it applies.
    pub fn parts(self) -> (u32, Option<&'a Memory>, KernelGating) {
        match self {
            Self::Store { bias } => (0, bias, KernelGating::default()),
            Self::Add { bias } => (1, bias, KernelGating::default()),
            Self::Gate { gating, .. } => (2, None, gating),
        }
    }
}

/// How a product is divided among blocks, and laid out in their shared memory.
struct Blocking {
    /// Of 8 rows of `x`.
    tiles: usize,
    x_rows: usize,
    boxes: usize,
    box_rows: usize,
    panels: usize,
    stages: usize,
    stage_bytes: usize,
    shared_bytes: usize,
}

impl Blocking {
    fn new(card: &Card, hopper: bool, Size { rows, inner, outputs }: Size, gated: bool) -> Self {
        let tiles = rows.div_ceil(8).next_power_of_two().min(4);
        let (mut x_rows, mut share) = (8 * tiles, outputs.div_ceil(card.processors));
        if hopper {
            x_rows = x_rows.min(rows);
            // A small matrix takes only the multiprocessors that can hold it. The next product starts on the others.
            let held = (card.shared_bytes / (2 * inner)).saturating_sub(x_rows);
            share = share.max(held.min(MAX_BOX_ROWS));
        }
        let (boxes, panels) = if gated || share > MAX_BOX_ROWS { (2, 1) } else { (1, 4) };
        let box_rows = share.div_ceil(boxes).next_multiple_of(8).min(MAX_BOX_ROWS);
        let stage_bytes = (panels * (boxes * box_rows + x_rows) * ROW_BYTES).next_multiple_of(SWIZZLE_BYTES);
        // The ring is aligned, and the last stage's boxes are read as if they were whole.
        let spare_bytes = SWIZZLE_BYTES + (MAX_BOX_ROWS - box_rows).max(8 * tiles - x_rows) * ROW_BYTES;
        // A ring takes all shared memory: where two fit, a product's blocks pair up and leave other multiprocessors idle.
        let stages = ((card.shared_bytes - spare_bytes) / stage_bytes).min(inner.div_ceil(64 * panels)).min(MAX_STAGES);
        let shared_bytes = stages * stage_bytes + spare_bytes;
        Self { tiles, x_rows, boxes, box_rows, panels, stages, stage_bytes, shared_bytes }
    }
}

pub struct StreamedProduct {
    /// By the logarithm of the tiles, and then by the boxes.
    kernels: Vec<Kernel>,
    hopper: bool,
}

impl StreamedProduct {
    pub fn new(module: Module) -> Result<Self> {
        let names = [1, 2, 4].into_iter().flat_map(|tiles| [1, 2].map(|boxes| format!("product_{tiles}_{boxes}")));
        Ok(Self {
            kernels: names.map(|name| module.staged_kernel(&name)).collect::<Result<_>>()?,
            hopper: module.hopper,
        })
    }

    /// Panics unless the operands have this size, whose `inner` and `outputs` are multiples of 64.
    pub fn run(&self, stream: &Stream, size: Size, on: Operands, epilogue: Epilogue) -> Result<()> {
        let Size { rows, inner, outputs } = size;
        assert!(inner.is_multiple_of(64) && outputs.is_multiple_of(64));
        let (code, bias, gating) = epilogue.parts();
        let (width, out_bytes) = match epilogue {
            Epilogue::Gate { width, .. } => (width.min(outputs / 2), rows * outputs),
            _ => (outputs, 4 * rows * outputs),
        };
        let blocking = Blocking::new(stream.card, self.hopper, size, matches!(epilogue, Epilogue::Gate { .. }));
        let Blocking { tiles, x_rows, boxes, box_rows, panels, stages, stage_bytes, shared_bytes } = blocking;
        let product = Product {
            x: stream.address(on.x, 2 * rows * inner),
            weights: stream.address(on.weights.start(), 2 * outputs * inner),
            bias: bias.map_or(0, |bias| stream.address(bias.start(), 4 * outputs)),
            out: stream.address(on.out, out_bytes),
            rows: rows as u32,
            inner: inner as u32,
            outputs: outputs as u32,
            width: width as u32,
            box_rows: box_rows as u32,
            x_rows: x_rows as u32,
            stages: stages as u32,
            stage_bytes: stage_bytes as u32,
            epilogue: code,
            gating,
        };
        let map = |address, rows, box_rows| match self.hopper {
            true => TensorMap::new(stream, address, [rows, inner], [box_rows, panels]),
            false => Ok(TensorMap::unused()),
        };
        let (weights, x) = (map(product.weights, outputs, box_rows)?, map(product.x, rows, x_rows)?);
        let grid = Grid {
            blocks: [outputs.div_ceil(boxes * box_rows), rows.div_ceil(8 * tiles), 1],
            threads: MULTIPLIERS + loaders(self.hopper),
            shared_bytes,
        };
        let kernel = &self.kernels[2 * tiles.ilog2() as usize + boxes - 1];
        // SAFETY: `address` checked that the buffers have the sizes that the kernel keeps to.
        unsafe { stream.launch(kernel, grid, &[&ByValue(weights), &ByValue(x), &ByValue(product)]) }
    }
}
