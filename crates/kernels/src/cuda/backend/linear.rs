//! Embeddings and linear layers.

use crate::cuda::batch::LoadedBatch;
use crate::cuda::buffers::{Floats, Operand};
use crate::cuda::device::Cuda;
use crate::cuda::matrix::Matrix;
use crate::cuda::product::GatedMatrix;
use crate::{DeviceOps, Gating, LinearOps, Quant, Result, Tensor};

impl LinearOps for Cuda {
    type Matrix = Matrix;
    type GatedMatrix = GatedMatrix;

    fn quantized_row_bytes(&self, quant: Quant, columns: usize) -> usize {
        quant.row_bytes_on_gpu(columns)
    }

    fn matrix(&mut self, parts: &[Tensor], bias: Option<&[f32]>) -> Result<Matrix> {
        let matrix = match parts[0].encoding.quant() {
            Some(_) => Matrix::from_quantized(&self.stream, self.quantized.matrix(&self.stream, parts)?, bias)?,
            None => Matrix::new(&self.stream, self.format(), &[parts], bias)?,
        };
        self.products.expect(&matrix, false);
        Ok(matrix)
    }

    fn gated_matrix(&mut self, gate: Tensor, up: Tensor) -> Result<GatedMatrix> {
        let matrix = match gate.encoding.quant() {
            Some(_) => {
                Matrix::from_quantized(&self.stream, self.quantized.gated_matrix(&self.stream, gate, up)?, None)?
            }
            None => Matrix::new(&self.stream, self.format(), &[&[gate], &[up]], None)?,
        };
        self.products.gated_matrix(&self.stream, matrix)
    }

    fn embed(&mut self, batch: &LoadedBatch, table: &Matrix, scale: f32, out: &mut Floats) -> Result<()> {
        self.rowwise.embed(&self.stream, batch, table, scale, &mut out.0)
    }

    fn project(&mut self, x: &Operand, weights: &Matrix, out: &mut Floats) -> Result<()> {
        self.products.project(&self.stream, &x.0, weights, &mut out.0, false)
    }

    fn project_add(&mut self, x: &Operand, weights: &Matrix, out: &mut Floats) -> Result<()> {
        self.products.project(&self.stream, &x.0, weights, &mut out.0, true)
    }

    fn project_gated(&mut self, x: &Operand, weights: &GatedMatrix, gating: Gating, out: &mut Operand) -> Result<()> {
        self.products.project_gated(&self.stream, &x.0, weights, gating.into(), &mut out.0)
    }
}
