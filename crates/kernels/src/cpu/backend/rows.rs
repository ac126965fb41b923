//! The operations that treat each row by itself.

use crate::cpu::batch::LoadedBatch;
use crate::cpu::buffers::{Floats, Operand};
use crate::cpu::{Cpu, rowwise};
use crate::{Branch, Error, Gating, Norm, Result, RowOps};

impl RowOps for Cpu {
    fn rms_norm(&mut self, x: &Floats, norm: &Norm<Self>, out: &mut Operand) -> Result<()> {
        let kernel = &*self.kernel;
        rowwise::normalize(kernel, &mut self.pool, x, out, |row| kernel.rms_norm(row, &norm.gain, norm.epsilon));
        Ok(())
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
        rowwise::gather(&batch.batch.outputs, x, out);
        Ok(())
    }

    fn gather_operand(&mut self, batch: &LoadedBatch, x: &Operand, out: &mut Operand) -> Result<()> {
        rowwise::gather_operand(&batch.batch.outputs, x, out);
        Ok(())
    }
}
