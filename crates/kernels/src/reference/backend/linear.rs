//! Embeddings and linear layers.

use crate::reference::Reference;
use crate::reference::math::{Matrix, Rows, gated};
use crate::{Batch, Gating, LinearOps, Quant, Result, Tensor};

impl LinearOps for Reference {
    type Matrix = Matrix;
    type GatedMatrix = (Matrix, Matrix);

    fn quantized_row_bytes(&self, _quant: Quant, columns: usize) -> usize {
        columns * size_of::<f32>()
    }

    fn matrix(&mut self, parts: &[Tensor], bias: Option<&[f32]>) -> Result<Matrix> {
        Ok(Matrix::new(self.format, parts, bias))
    }

    fn gated_matrix(&mut self, gate: Tensor, up: Tensor) -> Result<(Matrix, Matrix)> {
        Ok((self.matrix(&[gate], None)?, self.matrix(&[up], None)?))
    }

    fn embed(&mut self, batch: &Batch, table: &Matrix, scale: f32, out: &mut Rows) -> Result<()> {
        *out =
            batch.tokens.iter().map(|&token| table.rows[token as usize].iter().map(|x| x * scale).collect()).collect();
        Ok(())
    }

    fn project(&mut self, x: &Rows, weights: &Matrix, out: &mut Rows) -> Result<()> {
        *out = x.iter().map(|row| weights.times(row)).collect();
        Ok(())
    }

    fn project_add(&mut self, x: &Rows, weights: &Matrix, out: &mut Rows) -> Result<()> {
        for (row, sums) in x.iter().zip(out) {
            sums.iter_mut().zip(weights.times(row)).for_each(|(sum, product)| *sum += product);
        }
        Ok(())
    }

    fn project_gated(&mut self, x: &Rows, (gate, up): &(Matrix, Matrix), gating: Gating, out: &mut Rows) -> Result<()> {
        *out = x.iter().map(|row| gated(&gate.times(row), &up.times(row), gating)).collect();
        Ok(())
    }
}
