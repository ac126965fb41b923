//! Mixtures of experts, routed on the device.

use super::{DeviceOps, Gating};
use crate::{Result, Tensor};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ExpertShape {
    /// From 1 to [`MAX_COUNT`](Self::MAX_COUNT).
    pub count: usize,
    /// How many of them each row goes through: from 1 to `count`, and at most [`MAX_TOP_K`](Self::MAX_TOP_K).
    pub top_k: usize,
    pub hidden_size: usize,
    pub intermediate_size: usize,
}

impl ExpertShape {
    pub const MAX_COUNT: usize = 1024;
    pub const MAX_TOP_K: usize = 16;
}

/// One expert, which is a gated MLP. `gate` and `up` have the same type if they are quantized.
#[derive(Clone, Copy)]
pub struct Expert<'a> {
    pub gate: Tensor<'a>,
    pub up: Tensor<'a>,
    pub down: Tensor<'a>,
    pub biases: Option<ExpertBiases<'a>>,
}

#[derive(Clone, Copy)]
pub struct ExpertBiases<'a> {
    pub gate: &'a [f32],
    pub up: &'a [f32],
    pub down: &'a [f32],
}

/// A layer's experts, and how rows are routed to them.
///
/// A row goes to the `top_k` experts with its highest router logits, and ties go to the lower expert. No row is ever
/// dropped. Its weights are the softmax of those logits, taken over the chosen experts if `renormalize` is set and over
/// all of them otherwise, each times its expert's scale. A row whose logits hold a NaN or +∞ comes out as NaN.
#[derive(Clone, Copy)]
pub struct ExpertLayer<'a> {
    pub shape: ExpertShape,
    /// They agree in their encodings, and in whether they have biases.
    pub experts: &'a [Expert<'a>],
    pub gating: Gating,
    pub renormalize: bool,
    /// One for each expert.
    pub scales: Option<&'a [f32]>,
}

pub trait ExpertOps: DeviceOps {
    /// An [`ExpertLayer`], laid out for this device.
    type Experts: Send;
    /// The routes of a step's rows and their results on the way, for one layer at a time.
    type ExpertScratch: Send;

    fn experts(&mut self, layer: ExpertLayer) -> Result<Self::Experts>;
    /// For up to `rows` rows, in any layer of this shape.
    fn expert_scratch(&mut self, rows: usize, shape: ExpertShape) -> Result<Self::ExpertScratch>;

    /// Writes each row's weighted sum of its experts' outputs to `out`, or adds the sum to `out` if `accumulate` is set.
    ///
    /// However many rows an expert gets, each of its products sums in one order, and so does a row's weighted sum.
    /// Inside [`run`](DeviceOps::run), `x` has the batch's rows or its output rows, so a back end can skip its padding.
    fn apply_experts(
        &mut self,
        x: &Self::Operand,
        router_logits: &Self::Floats,
        experts: &Self::Experts,
        scratch: &mut Self::ExpertScratch,
        accumulate: bool,
        out: &mut Self::Floats,
    ) -> Result<()>;

    /// How many experts had rows, summed over all uses of `scratch` so far. It waits for all earlier operations.
    fn experts_read(&mut self, scratch: &Self::ExpertScratch) -> Result<u64>;
}
