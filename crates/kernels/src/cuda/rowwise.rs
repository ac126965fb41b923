//! The operations that treat each row by itself.

use super::batch::LoadedBatch;
use super::buffers::{Rows, Vector};
use super::extent::Section;
use super::gating::{ApplyGate, GatesAndUps};
use super::matrix::Matrix;
use super::module::{Kernel, Module};
use super::stream::{Argument, Grid, Stream};
use crate::{Branch, DeviceOps, Error, Gating, Norm, Result};

/// The values that a thread of the norm keeps in registers.
const NORM_SHARE: usize = 16;
const MAX_NORM_WIDTH: usize = 1024 * NORM_SHARE;

pub struct Rowwise {
    embed: Kernel,
    angles: Kernel,
    gather: Kernel,
    rms_norm: Kernel,
    add_branch: Kernel,
    gate: ApplyGate,
    scale_by_sigmoid: Kernel,
    soft_cap: Kernel,
}

impl Rowwise {
    pub fn new(module: Module) -> Result<Self> {
        Ok(Self {
            embed: module.kernel("embed")?,
            angles: module.kernel("angles")?,
            gather: module.kernel("gather")?,
            rms_norm: module.kernel("rms_norm")?,
            add_branch: module.kernel("add_branch")?,
            gate: ApplyGate::new(module)?,
            scale_by_sigmoid: module.kernel("scale_by_sigmoid")?,
            soft_cap: module.kernel("soft_cap")?,
        })
    }

    pub fn embed(
        &self,
        stream: &Stream,
        batch: &LoadedBatch,
        table: &Matrix,
        scale: f32,
        out: &mut Rows,
    ) -> Result<()> {
        out.prepare(batch.extent.rows, table.inputs);
        let (grid, tokens) = (Grid::over(out.count, out.stride), batch.section(Section::Tokens));
        if let Some(quantized) = &table.quantized {
            return quantized.embed(stream, tokens, table.outputs, scale, out);
        }
        // SAFETY: the rows fit, and the kernel checks the tokens.
        unsafe {
            stream.launch(
                &self.embed,
                grid,
                &[&tokens, &table.memory, &table.outputs, &scale, &out.stride, &out.memory],
            )
        }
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

    /// Without `out`, the rows of `x` are overwritten.
    pub fn rms_norm<B: DeviceOps<Vector = Vector>>(
        &self,
        stream: &Stream,
        x: &Rows,
        norm: &Norm<B>,
        mut out: Option<&mut Rows>,
    ) -> Result<()> {
        assert_eq!(norm.gain.length, x.width);
        if let Some(out) = &mut out {
            out.prepare(x.count, x.width);
        }
        let out = out.map(|out| &out.memory);
        let arguments: [&dyn Argument; _] = [&x.memory, &norm.gain.memory, &norm.epsilon, &x.width, &x.stride, &out];
        // SAFETY: the rows fit, and the gain is padded as they are.
        unsafe { stream.launch(&self.rms_norm, norm_grid(x)?, &arguments) }
    }

    pub fn add_branch<B: DeviceOps<Vector = Vector>>(
        &self,
        stream: &Stream,
        x: &Rows,
        branch: &Branch<B>,
        residual: &mut Rows,
    ) -> Result<()> {
        let (norm, Branch { weight, scale, .. }) = (branch.norm.as_ref(), branch);
        assert!(norm.is_none_or(|norm| norm.gain.length == x.width));
        residual.prepare(x.count, x.width);
        let (gain, epsilon) = (norm.map(|norm| &norm.gain.memory), norm.map_or(0.0, |norm| norm.epsilon));
        let arguments: [&dyn Argument; _] =
            [&x.memory, &gain, &epsilon, weight, scale, &x.width, &x.stride, &residual.memory];
        // SAFETY: the rows fit, and the gain is padded as they are.
        unsafe { stream.launch(&self.add_branch, norm_grid(x)?, &arguments) }
    }

    pub fn gate(&self, stream: &Stream, gates: &Rows, ups: &Rows, gating: Gating, out: &mut Rows) -> Result<()> {
        assert_eq!((gates.count, gates.width), (ups.count, ups.width));
        out.prepare(gates.count, gates.width);
        let from = GatesAndUps { gates: gates.row(0), ups: ups.row(0), stride: gates.stride };
        // SAFETY: all three have the same shape.
        unsafe { self.gate.run(stream, from, gating.into(), out, 0..out.count) }
    }

    pub fn scale_by_sigmoid(&self, stream: &Stream, gates: &Rows, x: &mut Rows) -> Result<()> {
        assert!(gates.count == x.count && [1, x.width].contains(&gates.width), "the gates have another shape");
        let arguments: [&dyn Argument; _] =
            [&gates.memory, &gates.width, &gates.stride, &x.width, &x.stride, &x.memory];
        // SAFETY: the shapes were checked above.
        unsafe { stream.launch(&self.scale_by_sigmoid, Grid::over(x.count, x.stride / 4), &arguments) }
    }

    pub fn soft_cap(&self, stream: &Stream, x: &mut Rows, cap: f32) -> Result<()> {
        let grid = Grid::over(x.count, x.stride / 4);
        // SAFETY: the grid covers the rows and no more.
        unsafe { stream.launch(&self.soft_cap, grid, &[&x.memory, &cap, &x.width, &x.stride]) }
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
