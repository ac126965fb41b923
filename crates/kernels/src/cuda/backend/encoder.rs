//! The encoder's operations.

use std::time::Duration;

use crate::cuda::buffers::{Floats, Operand, Rows};
use crate::cuda::device::Cuda;
use crate::cuda::matrix::Matrix;
use crate::cuda::memory::Memory;
use crate::cuda::operands::{Operands, Size};
use crate::cuda::rowwise::norm_grid;
use crate::cuda::stream::Grid;
use crate::{Activation, EncoderBackend, LayerNorm, Result};

impl Cuda {
    /// `out` is ready for the rows of `x`. Without it, they are overwritten.
    fn normalize(&self, x: &Rows, norm: &LayerNorm<Self>, out: Option<&Memory>) -> Result<()> {
        let LayerNorm { gain, bias, epsilon } = norm;
        assert!(gain.length == x.width && bias.length == x.width);
        let (kernel, grid) = (&self.encoder.layer_norm, norm_grid(x)?);
        // SAFETY: the rows fit, and the gain and the bias are padded as they are.
        unsafe {
            self.stream.launch(
                kernel,
                grid,
                &[&x.memory, &gain.memory, &bias.memory, epsilon, &x.width, &x.stride, &out],
            )
        }
    }

    fn stamp(&self, index: usize) -> Result<()> {
        let place = self.encoder.stamps.at(index % 2 * size_of::<u64>());
        // SAFETY: one thread writes one of the two timestamps.
        unsafe { self.stream.launch(&self.encoder.stamp, Grid::new([1; 3], 1), &[&place]) }
    }
}

impl EncoderBackend for Cuda {
    fn layer_norm(&mut self, x: &Floats, norm: &LayerNorm<Self>, out: &mut Operand) -> Result<()> {
        out.0.prepare(x.0.count, x.0.width);
        self.normalize(&x.0, norm, Some(&out.0.memory))
    }

    fn layer_norm_in_place(&mut self, x: &mut Floats, norm: &LayerNorm<Self>) -> Result<()> {
        self.normalize(&x.0, norm, None)
    }

    fn project_activated(
        &mut self,
        Operand(x): &Operand,
        weights: &Matrix,
        activation: Activation,
        Floats(scratch): &mut Floats,
        Operand(out): &mut Operand,
    ) -> Result<()> {
        assert_eq!(x.width, weights.inputs);
        scratch.prepare(x.count, weights.outputs);
        out.prepare(x.count, weights.outputs);
        let size = Size { rows: x.count, inner: x.stride, outputs: scratch.stride };
        let on = Operands { x: x.row(0), weights: &weights.memory, out: scratch.row(0) };
        let (bias, is_gelu) =
            (weights.bias.as_ref().map(|bias| &bias.memory), usize::from(activation == Activation::Gelu));
        let (kernel, grid) = (&self.encoder.activate, Grid::over(out.count, out.stride / 4));
        // SAFETY: the sizes were checked above, and a bias is padded as the outputs are.
        unsafe {
            self.products.multiply(&self.stream, size, on, None, false)?;
            self.stream.launch(kernel, grid, &[&scratch.memory, &bias, &is_gelu, &out.width, &out.stride, &out.memory])
        }
    }

    fn timed(&mut self, operations: impl FnOnce(&mut Self) -> Result<()>) -> Result<Duration> {
        self.stamp(0)?;
        operations(self)?;
        self.stamp(1)?;
        let mut stamps = [0u64; 2];
        self.stream.download(self.encoder.stamps.start(), bytemuck::cast_slice_mut(&mut stamps))?;
        Ok(Duration::from_nanos(stamps[1].saturating_sub(stamps[0])))
    }
}
