//! The operations that treat each row by itself.

use super::DeviceOps;
use crate::Result;

/// The weights of an RMS norm: `x / sqrt(mean(x²) + epsilon) × gain`.
pub struct Norm<B: DeviceOps> {
    pub gain: B::Vector,
    pub epsilon: f32,
}

impl<B: DeviceOps> Norm<B> {
    /// Only turns rows into an operand. Its epsilon drowns the mean square, and its gain undoes that exactly.
    pub fn identity(backend: &mut B, width: usize) -> Result<Self> {
        const SCALE: f32 = (1u64 << 40) as f32;
        Ok(Self { gain: backend.vector(&vec![SCALE; width])?, epsilon: SCALE * SCALE })
    }
}

/// How a gated MLP combines an output `g` of its gate projection with the output `u` of its up projection.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Gating {
    /// `g × sigmoid(g) × u`
    Silu,
    /// `max(g, 0) × u`. With the up projection as its own gate, this is squared ReLU.
    Relu,
    /// `g × Φ(g) × u`, with the normal distribution function Φ.
    Gelu,
    /// `g × sigmoid(2 sqrt(2/π) (g + 0.044715 g³)) × u`, which is GELU's tanh approximation.
    GeluTanh,
    /// `g × sigmoid(alpha × g) × (u + 1)`, after `g` is clamped from above and `u` from both sides to `limit`.
    ClampedSwiglu { alpha: f32, limit: f32 },
}

/// How a branch joins the residual stream: `stream = (stream + weight × norm(branch)) × scale`.
pub struct Branch<B: DeviceOps> {
    pub norm: Option<Norm<B>>,
    pub weight: f32,
    pub scale: f32,
}

pub trait RowOps: DeviceOps {
    fn rms_norm(&mut self, x: &Self::Floats, norm: &Norm<Self>, out: &mut Self::Operand) -> Result<()>;
    fn rms_norm_in_place(&mut self, x: &mut Self::Floats, norm: &Norm<Self>) -> Result<()>;
    /// Adds the rows of `x` to as many rows of `stream`, as `branch` says.
    fn add_branch(&mut self, x: &Self::Floats, branch: &Branch<Self>, stream: &mut Self::Floats) -> Result<()>;
    /// Combines `gates` and `ups`, which have the same shape.
    fn gate(&mut self, gates: &Self::Floats, ups: &Self::Floats, gating: Gating, out: &mut Self::Operand)
    -> Result<()>;
    /// `x = x × sigmoid(gates)`. `gates` has the rows of `x`, and either its width or one gate for each row.
    fn scale_by_sigmoid(&mut self, gates: &Self::Floats, x: &mut Self::Operand) -> Result<()>;
    /// `x = cap × tanh(x / cap)`
    fn soft_cap(&mut self, x: &mut Self::Floats, cap: f32) -> Result<()>;

    /// Copies the batch's output rows of `x`, which another batch may have written.
    fn gather(&mut self, batch: &Self::Batch, x: &Self::Floats, out: &mut Self::Floats) -> Result<()>;
    /// Copies the batch's output rows of `x`.
    fn gather_operand(&mut self, batch: &Self::Batch, x: &Self::Operand, out: &mut Self::Operand) -> Result<()>;
}
