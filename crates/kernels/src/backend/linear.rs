//! Embeddings and linear layers.

use super::{DeviceOps, Gating};
use crate::{Quant, Result, Tensor};

pub trait LinearOps: DeviceOps {
    /// The weights and bias of a linear layer, or an embedding table, laid out for this device.
    type Matrix: Send;
    /// The gate and up matrices of an MLP.
    type GatedMatrix: Send;

    /// The memory that a quantized row of `columns` weights takes here, which may be more than in a file.
    fn quantized_row_bytes(&self, quant: Quant, columns: usize) -> usize;

    /// Stacks `parts`, which have equally many columns, into one matrix of the back end's format. Quantized parts
    /// stay as they are, and may differ in their type, but cannot be stacked with floats.
    fn matrix(&mut self, parts: &[Tensor], bias: Option<&[f32]>) -> Result<Self::Matrix>;
    /// `gate` and `up` have the same shape, and the same type if they are quantized.
    fn gated_matrix(&mut self, gate: Tensor, up: Tensor) -> Result<Self::GatedMatrix>;

    /// Looks up each token's row of `table`, and multiplies it by `scale`.
    fn embed(&mut self, batch: &Self::Batch, table: &Self::Matrix, scale: f32, out: &mut Self::Floats) -> Result<()>;
    /// `out = x Wᵀ + bias`
    fn project(&mut self, x: &Self::Operand, weights: &Self::Matrix, out: &mut Self::Floats) -> Result<()>;
    /// `out += x Wᵀ + bias`
    fn project_add(&mut self, x: &Self::Operand, weights: &Self::Matrix, out: &mut Self::Floats) -> Result<()>;
    /// `out = gating(x Gateᵀ, x Upᵀ)`
    fn project_gated(
        &mut self,
        x: &Self::Operand,
        weights: &Self::GatedMatrix,
        gating: Gating,
        out: &mut Self::Operand,
    ) -> Result<()>;
}
