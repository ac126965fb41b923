//! The encoder's operations.

use super::Cpu;
use super::buffers::{Floats, Operand};
use super::kernel::Kernel;
use super::matmul::add_to;
use super::matrix::Matrix;
use super::rowwise;
use crate::{Activation, EncoderBackend, LayerNorm, Result};

/// A layer norm is an RMS norm of the centred row, and a bias.
fn normalize(kernel: &dyn Kernel, row: &mut [f32], norm: &LayerNorm<Cpu>) {
    assert_eq!(row.len(), norm.bias.len(), "the norm has another width");
    let mut sums = [0.0; 16];
    row.chunks(sums.len()).for_each(|values| add_to(&mut sums, values));
    let mean = sums.iter().sum::<f32>() / row.len() as f32;
    row.iter_mut().for_each(|x| *x -= mean);
    kernel.rms_norm(row, &norm.gain, norm.epsilon);
    add_to(row, &norm.bias);
}

impl EncoderBackend for Cpu {
    fn layer_norm(&mut self, x: &Floats, norm: &LayerNorm<Self>, out: &mut Operand) -> Result<()> {
        let kernel = &*self.kernel;
        rowwise::normalize(kernel, &mut self.pool, x, out, |row| normalize(kernel, row, norm));
        Ok(())
    }

    fn layer_norm_in_place(&mut self, x: &mut Floats, norm: &LayerNorm<Self>) -> Result<()> {
        rowwise::in_place(&mut self.pool, x, |row| normalize(&*self.kernel, row, norm));
        Ok(())
    }

    fn project_activated(
        &mut self,
        x: &Operand,
        weights: &Matrix,
        activation: Activation,
        _scratch: &mut Floats,
        out: &mut Operand,
    ) -> Result<()> {
        out.reset(x.rows, weights.outputs);
        let (kernel, out) = (&*self.kernel, &*out);
        weights.panels.multiply(kernel, &mut self.pool, x, &|row, first, sums| {
            if let Some(bias) = &weights.bias {
                add_to(sums, &bias[first..]);
            }
            match activation {
                Activation::Gelu => kernel.gelu(sums),
                // Unlike `max`, this keeps a NaN.
                Activation::Relu => sums.iter_mut().for_each(|sum| *sum = if *sum < 0.0 { 0.0 } else { *sum }),
            }
            // SAFETY: each row and column of the product is finished once.
            kernel.write_inputs(&sums[..sums.len().min(weights.outputs - first)], first, unsafe { out.claim(row) });
        });
        Ok(())
    }
}
