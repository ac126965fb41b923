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
    pub const MAX_TOP_K: usize = 32;
}

/// One expert, which is an MLP. `gate` and `up` have the same type if they are quantized.
#[derive(Clone, Copy)]
pub struct Expert<'a> {
    /// Without one, the activation is squared ReLU: the layer's gating is [`Gating::Relu`], and there are no biases.
    pub gate: Option<Tensor<'a>>,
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

/// How a row's router logits become its experts' scores.
#[derive(Debug, Clone, Copy)]
pub enum Scoring<'a> {
    /// The highest logits are chosen. A logit of +∞ counts as a NaN.
    Softmax,
    /// The highest sums of a score and its expert's `choice_bias` are chosen; the bias has no part in the weights.
    /// Renormalizing divides by the sum of the chosen scores plus `epsilon`.
    Sigmoid { choice_bias: Option<&'a [f32]>, epsilon: f32 },
}

/// A layer's experts, and how rows are routed to them.
///
/// A row goes to the `top_k` experts that its `scoring` chooses, and ties go to the lower expert. No row is ever
/// dropped. Its weights are their scores, divided by their sum if `renormalize` is set, each times its expert's scale.
/// A row whose logits hold a NaN comes out as NaN.
#[derive(Clone, Copy)]
pub struct ExpertLayer<'a> {
    pub shape: ExpertShape,
    /// They agree in their encodings, and in whether they have gates and biases.
    pub experts: &'a [Expert<'a>],
    pub gating: Gating,
    pub scoring: Scoring<'a>,
    pub renormalize: bool,
    /// One for each expert.
    pub scales: Option<&'a [f32]>,
    /// Makes the last expert a shared one, which then needs no products of its own. Every row goes to it as the last of
    /// its `top_k`, with the sigmoid of its logit as the score. Choosing and renormalizing concern only the others.
    pub last_is_shared: bool,
}

impl ExpertLayer<'_> {
    /// Panics unless the layer is as its documentation says.
    pub(crate) fn assert_consistent(&self) {
        let Self { shape, experts, scales, .. } = *self;
        let ExpertShape { count, top_k, hidden_size, intermediate_size } = shape;
        let allowed_top_k = 1 + usize::from(self.last_is_shared)..=count.min(ExpertShape::MAX_TOP_K);
        assert!(count <= ExpertShape::MAX_COUNT && allowed_top_k.contains(&top_k), "{shape:?}");
        assert!(experts.len() == count && scales.is_none_or(|scales| scales.len() == count), "not {count} experts");
        if let Scoring::Sigmoid { choice_bias: Some(bias), .. } = self.scoring {
            assert_eq!(bias.len(), count, "the router's bias has another width");
        }
        let first = experts[0];
        let is_squared_relu = self.gating == Gating::Relu && first.biases.is_none();
        assert!(first.gate.is_some() || is_squared_relu, "experts without gates need ReLU and no biases");
        for &Expert { gate, up, down, biases } in experts {
            assert_eq!(gate.is_some(), first.gate.is_some(), "only some experts have a gate");
            let gate = gate.unwrap_or(up);
            let sizes = [(gate.rows, gate.columns), (up.rows, up.columns), (down.columns, down.rows)];
            assert_eq!(sizes, [(intermediate_size, hidden_size); 3], "an expert has another shape");
            let quant = |tensor: Tensor| tensor.encoding.quant();
            assert_eq!([gate, up, down].map(quant), [first.up, first.up, first.down].map(quant), "types differ");
            let lengths = biases.map(|biases| [biases.gate, biases.up, biases.down].map(<[f32]>::len));
            let expected = first.biases.map(|_| [intermediate_size, intermediate_size, hidden_size]);
            assert_eq!(lengths, expected, "biases differ");
        }
    }

    /// Each expert's scale.
    pub(crate) fn scales(&self) -> Vec<f32> {
        self.scales.map_or(vec![1.0; self.shape.count], <[f32]>::to_vec)
    }

    /// `None` if the scores are a softmax.
    pub(crate) fn sigmoid_scoring(&self) -> Option<SigmoidScoring> {
        let Scoring::Sigmoid { choice_bias, epsilon } = self.scoring else { return None };
        Some(SigmoidScoring { choice_bias: choice_bias.map_or(vec![0.0; self.shape.count], <[f32]>::to_vec), epsilon })
    }
}

/// A [`Scoring::Sigmoid`] that a back end can keep.
pub(crate) struct SigmoidScoring {
    pub choice_bias: Vec<f32>,
    pub epsilon: f32,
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

    /// How many routed experts had rows, summed over all uses of `scratch` so far. It waits for all earlier operations.
    fn experts_read(&mut self, scratch: &Self::ExpertScratch) -> Result<u64>;
}
