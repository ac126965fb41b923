//! The operations that treat each row by itself.

use crate::cpu::batch::LoadedBatch;
use crate::cpu::buffers::{Floats, Operand};
use crate::cpu::{Cpu, rowwise};
use crate::{Branch, Gating, Norm, Result, RowOps};

impl RowOps for Cpu {
    fn rms_norm(&mut self, x: &Floats, norm: &Norm<Self>, out: &mut Operand) -> Result<()> {
        let kernel = &*self.kernel;
        rowwise::normalize(kernel, &mut self.pool, x, out, |row| kernel.rms_norm(row, &norm.gain, norm.epsilon));
        Ok(())
    }

    fn rms_norm_in_place(&mut self, x: &mut Floats, norm: &Norm<Self>) -> Result<()> {
        rowwise::in_place(&mut self.pool, x, |row| self.kernel.rms_norm(row, &norm.gain, norm.epsilon));
        Ok(())
    }

    fn add_branch(&mut self, x: &Floats, branch: &Branch<Self>, stream: &mut Floats) -> Result<()> {
        rowwise::add_branch(&*self.kernel, &mut self.pool, x, branch, stream);
        Ok(())
    }

    fn gate(&mut self, gates: &Floats, ups: &Floats, gating: Gating, out: &mut Operand) -> Result<()> {
        rowwise::gate(&*self.kernel, &mut self.pool, [gates, ups], gating, out);
        Ok(())
    }

    fn scale_by_sigmoid(&mut self, gates: &Floats, x: &mut Operand) -> Result<()> {
        rowwise::scale_by_sigmoid(&*self.kernel, &mut self.pool, gates, x);
        Ok(())
    }

    fn soft_cap(&mut self, x: &mut Floats, cap: f32) -> Result<()> {
        rowwise::in_place_by_parts(&mut self.pool, x, |part| self.kernel.soft_cap(part, cap));
        Ok(())
    }

    fn gather(&mut self, batch: &LoadedBatch, x: &Floats, out: &mut Floats) -> Result<()> {
        rowwise::gather(&mut self.pool, &batch.outputs, x, out);
        Ok(())
    }

    fn gather_operand(&mut self, batch: &LoadedBatch, x: &Operand, out: &mut Operand) -> Result<()> {
        rowwise::gather_operand(&mut self.pool, &batch.outputs, x, out);
        Ok(())
    }
}
