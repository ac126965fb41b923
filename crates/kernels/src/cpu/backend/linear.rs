//! Embeddings and linear layers.

use crate::cpu::batch::LoadedBatch;
use crate::cpu::buffers::{Floats, Operand};
use crate::cpu::matrix::{GatedMatrix, Matrix};
use crate::cpu::{Cpu, matmul, rowwise};
use crate::{Gating, LinearOps, Quant, Result, Tensor};

impl LinearOps for Cpu {
    type Matrix = Matrix;
    type GatedMatrix = GatedMatrix;

    fn quantized_row_bytes(&self, quant: Quant, columns: usize) -> usize {
        quant.row_bytes_on_cpu(columns)
    }

    fn matrix(&mut self, parts: &[Tensor], bias: Option<&[f32]>) -> Result<Matrix> {
        Matrix::pack(&mut self.packer(), parts, bias)
    }

    fn gated_matrix(&mut self, gate: Tensor, up: Tensor) -> Result<GatedMatrix> {
        GatedMatrix::pack(&mut self.packer(), &[[gate, up]])
    }

    fn embed(&mut self, batch: &LoadedBatch, table: &Matrix, scale: f32, out: &mut Floats) -> Result<()> {
        rowwise::embed(&mut self.pool, &batch.tokens, table, scale, out);
        Ok(())
    }

    fn project(&mut self, x: &Operand, weights: &Matrix, out: &mut Floats) -> Result<()> {
        matmul::project(&*self.kernel, &mut self.pool, x, weights, out, false);
        Ok(())
    }

    fn project_add(&mut self, x: &Operand, weights: &Matrix, out: &mut Floats) -> Result<()> {
        matmul::project(&*self.kernel, &mut self.pool, x, weights, out, true);
        Ok(())
    }

    fn project_gated(&mut self, x: &Operand, weights: &GatedMatrix, gating: Gating, out: &mut Operand) -> Result<()> {
        matmul::project_gated(&*self.kernel, &mut self.pool, x, weights, gating, out);
        Ok(())
    }
}
