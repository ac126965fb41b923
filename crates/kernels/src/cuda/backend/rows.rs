//! The operations that treat each row by itself.

use crate::cuda::batch::LoadedBatch;
use crate::cuda::buffers::{Floats, Operand};
use crate::cuda::device::Cuda;
use crate::{Branch, Gating, Norm, Result, RowOps};

impl RowOps for Cuda {
    fn rms_norm(&mut self, x: &Floats, norm: &Norm<Self>, out: &mut Operand) -> Result<()> {
        self.rowwise.rms_norm(&self.stream, &x.0, norm, Some(&mut out.0))
    }

    fn rms_norm_in_place(&mut self, x: &mut Floats, norm: &Norm<Self>) -> Result<()> {
        self.rowwise.rms_norm(&self.stream, &x.0, norm, None)
    }

    fn add_branch(&mut self, x: &Floats, branch: &Branch<Self>, stream: &mut Floats) -> Result<()> {
        self.rowwise.add_branch(&self.stream, &x.0, branch, &mut stream.0)
    }

    fn gate(&mut self, gates: &Floats, ups: &Floats, gating: Gating, out: &mut Operand) -> Result<()> {
        self.rowwise.gate(&self.stream, &gates.0, &ups.0, gating, &mut out.0)
    }

    fn scale_by_sigmoid(&mut self, gates: &Floats, x: &mut Operand) -> Result<()> {
        self.rowwise.scale_by_sigmoid(&self.stream, &gates.0, &mut x.0)
    }

    fn soft_cap(&mut self, x: &mut Floats, cap: f32) -> Result<()> {
        self.rowwise.soft_cap(&self.stream, &mut x.0, cap)
    }

    fn gather(&mut self, batch: &LoadedBatch, x: &Floats, out: &mut Floats) -> Result<()> {
        self.rowwise.gather(&self.stream, batch, &x.0, &mut out.0)
    }

    fn gather_operand(&mut self, batch: &LoadedBatch, x: &Operand, out: &mut Operand) -> Result<()> {
        self.rowwise.gather(&self.stream, batch, &x.0, &mut out.0)
    }
}
