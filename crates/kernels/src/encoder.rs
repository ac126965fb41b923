//! The operations that an encoder needs besides a decoder's.

use std::time::{Duration, Instant};

use crate::{Backend, Result};

/// The weights of a layer norm: `(x − mean(x)) / sqrt(variance(x) + epsilon) × gain + bias`.
pub struct LayerNorm<B: Backend> {
    pub gain: B::Vector,
    pub bias: B::Vector,
    pub epsilon: f32,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Activation {
    /// The exact one: `x` times the normal distribution function of `x`.
    Gelu,
    Relu,
}

/// A back end that also runs encoders. [`Backend`]'s rules on exactness and buffers hold here too.
pub trait EncoderBackend: Backend {
    fn layer_norm(&mut self, x: &Self::Floats, norm: &LayerNorm<Self>, out: &mut Self::Operand) -> Result<()>;
    fn layer_norm_in_place(&mut self, x: &mut Self::Floats, norm: &LayerNorm<Self>) -> Result<()>;

    /// `out = activation(x Wᵀ + bias)`. It may overwrite `scratch`, which has the shape of `out`.
    fn project_activated(
        &mut self,
        x: &Self::Operand,
        weights: &Self::Matrix,
        activation: Activation,
        scratch: &mut Self::Floats,
        out: &mut Self::Operand,
    ) -> Result<()>;

    /// Waits for `operations`, and returns how long they took by the device's own clock.
    fn timed(&mut self, operations: impl FnOnce(&mut Self) -> Result<()>) -> Result<Duration> {
        let start = Instant::now();
        operations(self)?;
        Ok(start.elapsed())
    }
}
