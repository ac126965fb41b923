//! The engine's own dense product in any format.

use super::module::{Kernel, Module};
use super::operands::{Operands, Size};
use super::stream::{Grid, Stream};
use super::streamed::{Epilogue, StreamedProduct};
use crate::{Format, Result};

/// It defines the bits that every other kernel for a dense product must give.
pub enum Multiplier {
    /// The kernels whose blocks compute squares of 64 and of 128.
    Plain([Kernel; 2]),
    TensorCores(StreamedProduct),
}

impl Multiplier {
    pub fn new(module: Module, format: Format) -> Result<Self> {
        Ok(match format {
            Format::F32 => Self::Plain([module.kernel("product_f32_64")?, module.kernel("product_f32_128")?]),
            Format::F16 | Format::Bf16 => Self::TensorCores(StreamedProduct::new(module)?),
        })
    }

    /// # Safety
    /// The operands have this size.
    pub unsafe fn run(&self, stream: &Stream, size: Size, on: Operands, add: bool) -> Result<()> {
        match self {
            Self::Plain([small, large]) => {
                let (Size { rows, inner, outputs }, add) = (size, usize::from(add));
                let (kernel, side) = if size.fills(stream.card) { (large, 128) } else { (small, 64) };
                let grid = Grid::new([outputs.div_ceil(side), rows.div_ceil(side), 1], 256);
                // SAFETY: the caller vouches for the buffers.
                unsafe { stream.launch(kernel, grid, &[&on.x, on.weights, &on.out, &rows, &inner, &outputs, &add]) }
            }
            Self::TensorCores(own) => own.run(stream, size, on, Epilogue::plain(add, None)),
        }
    }
}
