//! The operations that treat each row by itself.

use crate::cuda::Cuda;
use crate::cuda::batch::LoadedBatch;
use crate::cuda::buffers::{Floats, Operand};
use crate::{Branch, Error, Gating, Norm, Result, RowOps};

impl RowOps for Cuda {
    fn rms_norm(&mut self, x: &Floats, norm: &Norm<Self>, out: &mut Operand) -> Result<()> {
        self.rowwise.rms_norm(&self.stream, &x.0, &norm.gain, norm.epsilon, &mut out.0)
    }

    fn rms_norm_in_place(&mut self, _: &mut Floats, _: &Norm<Self>) -> Result<()> {
        Err(Error::Unsupported("this back end has no kernel for norms in place".to_owned()))
    }

    fn add_branch(&mut self, _: &Floats, _: &Branch<Self>, _: &mut Floats) -> Result<()> {
        Err(Error::Unsupported("this back end has no kernel for scaled branches".to_owned()))
    }

    fn gate(&mut self, _: &Floats, _: &Floats, _: Gating, _: &mut Operand) -> Result<()> {
        Err(Error::Unsupported("this back end has no kernel for gating rows".to_owned()))
    }

    fn soft_cap(&mut self, _: &mut Floats, _: f32) -> Result<()> {
        Err(Error::Unsupported("this back end has no kernel for capped logits".to_owned()))
    }

    fn gather(&mut self, batch: &LoadedBatch, x: &Floats, out: &mut Floats) -> Result<()> {
        self.rowwise.gather(&self.stream, batch, &x.0, &mut out.0)
    }

    fn gather_operand(&mut self, batch: &LoadedBatch, x: &Operand, out: &mut Operand) -> Result<()> {
        self.rowwise.gather(&self.stream, batch, &x.0, &mut out.0)
    }
}
