//! The operations that treat each row by itself.

use super::batch::{LoadedBatch, Section};
use super::buffers::{Rows, Vector};
use super::matrix::Matrix;
use super::module::{Kernel, Module};
use super::stream::{Grid, Stream};
use crate::{Error, Result};

/// The values that a thread of the norm keeps in registers.
const NORM_SHARE: usize = 16;
const MAX_NORM_WIDTH: usize = 1024 * NORM_SHARE;

pub struct Rowwise {
    embed: Kernel,
    angles: Kernel,
    gather: Kernel,
    rms_norm: Kernel,
}

impl Rowwise {
    pub fn new(module: Module) -> Result<Self> {
        Ok(Self {
            embed: module.kernel("embed")?,
            angles: module.kernel("angles")?,
            gather: module.kernel("gather")?,
            rms_norm: module.kernel("rms_norm")?,
        })
    }

    pub fn embed(&self, stream: &Stream, batch: &LoadedBatch, table: &Matrix, out: &mut Rows) -> Result<()> {
        out.prepare(batch.extent.rows, table.inputs);
        let (grid, tokens) = (Grid::over(out.count, out.stride), batch.section(Section::Tokens));
        if let Some(quantized) = &table.quantized {
            return quantized.embed(stream, tokens, table.outputs, out);
        }
        // SAFETY: the rows fit, and the kernel checks the tokens.
        unsafe { stream.launch(&self.embed, grid, &[&tokens, &table.memory, &table.outputs, &out.stride, &out.memory]) }
    }

    pub fn angles(
        &self,
        stream: &Stream,
        batch: &LoadedBatch,
        frequencies: &Vector,
        magnitudes: &Vector,
        out: &mut Rows,
    ) -> Result<()> {
        let Vector { memory, length } = frequencies;
        assert_eq!(*length, magnitudes.length);
        out.prepare(batch.extent.rows, 2 * length);
        let (grid, positions) = (Grid::over(out.count, *length), batch.section(Section::Positions));
        // SAFETY: the rows fit.
        unsafe {
            stream.launch(
                &self.angles,
                grid,
                &[&positions, memory, &magnitudes.memory, length, &out.stride, &out.memory],
            )
        }
    }

    /// `x` and `out` have the same format.
    pub fn gather(&self, stream: &Stream, batch: &LoadedBatch, x: &Rows, out: &mut Rows) -> Result<()> {
        out.prepare(batch.extent.outputs, x.width);
        let (rows, pieces) = (batch.section(Section::Outputs), x.row_bytes / 16);
        let grid = Grid::over(out.count, pieces);
        // SAFETY: the rows fit, and the kernel checks their numbers.
        unsafe { stream.launch(&self.gather, grid, &[&rows, &x.memory, &x.capacity(), &pieces, &out.memory]) }
    }

    pub fn rms_norm(&self, stream: &Stream, x: &Rows, gain: &Vector, epsilon: f32, out: &mut Rows) -> Result<()> {
        assert_eq!(gain.length, x.width);
        out.prepare(x.count, x.width);
        let grid = norm_grid(x)?;
        // SAFETY: the rows fit, and the gain is padded as they are.
        unsafe {
            stream.launch(&self.rms_norm, grid, &[&x.memory, &gain.memory, &epsilon, &x.width, &x.stride, &out.memory])
        }
    }
}

/// A block for each row.
pub fn norm_grid(x: &Rows) -> Result<Grid> {
    if x.width > MAX_NORM_WIDTH {
        let message =
            format!("the GPU runs models up to a width of {MAX_NORM_WIDTH}, not {}; use --device cpu", x.width);
        return Err(Error::Unsupported(message));
    }
    Ok(Grid::new([x.count, 1, 1], x.width.div_ceil(NORM_SHARE).next_multiple_of(32)))
}
