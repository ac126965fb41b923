//! Recurrent layers of many shapes, with random weights and inputs.

use std::ops::Range;

use rekindle_kernels::state::{Recurrence, RecurrentShape};
use rekindle_kernels::{Conversion, Format, HeadWeights, KeyHeadOrder, RecurrentWeights, Tensor};

use crate::inputs::random;

/// Tokens with ordinary inputs.
pub const TOKENS: u32 = 61;
/// All inputs of this token are NaN, and those of the next are zero.
pub const NAN_TOKEN: u32 = TOKENS;
pub const ZERO_TOKEN: u32 = TOKENS + 1;
/// A token's inputs are its row of a table times this, so that no 16-bit format holds them exactly.
pub const INPUT_SCALE: f32 = 1.1;
/// The layer's page is the second of a span's two.
pub const LAYER: usize = 1;

#[derive(Debug, Clone, Copy)]
pub struct Case {
    pub shape: RecurrentShape,
    order: KeyHeadOrder,
    /// The heads in each run of the output's norm.
    norm_heads: usize,
    conv_bias: bool,
    /// Whether the per-head inputs come in a buffer of their own.
    pub separate: bool,
}

/// The options that a case's index chooses change at different rates, so that a few cases meet most pairs of them.
fn with_matrices(kind: Recurrence, sizes: &[[usize; 6]]) -> Vec<Case> {
    let case = |(index, &[key_heads, key_dim, value_heads, value_dim, taps, norm_heads]): (usize, &[usize; 6])| Case {
        shape: RecurrentShape { kind, key_heads, key_dim, value_heads, value_dim, taps },
        order: if kind == Recurrence::DeltaNet && index % 2 == 1 { KeyHeadOrder::Tiled } else { KeyHeadOrder::Grouped },
        norm_heads,
        conv_bias: (kind == Recurrence::Mamba2) != (index % 4 == 3),
        separate: index % 3 == 1,
    };
    sizes.iter().enumerate().map(case).collect()
}

pub fn delta_net() -> Vec<Case> {
    let sizes = [
        [2, 128, 4, 128, 4, 1],
        [2, 32, 6, 32, 4, 1],
        [3, 16, 3, 80, 2, 1],
        [2, 48, 4, 16, 8, 1],
        [1, 256, 2, 48, 3, 1],
        [2, 64, 6, 64, 4, 1],
    ];
    with_matrices(Recurrence::DeltaNet, &sizes)
}

pub fn mamba2() -> Vec<Case> {
    let sizes = [[1, 128, 6, 64, 4, 6], [2, 16, 6, 80, 4, 3], [4, 32, 8, 16, 5, 2], [1, 256, 3, 32, 2, 1]];
    with_matrices(Recurrence::Mamba2, &sizes)
}

/// Heads as Qwen3.5, Granite and Nemotron have them, and enough of them to fill a GPU.
pub fn many_heads() -> Vec<Case> {
    let mamba2 = with_matrices(Recurrence::Mamba2, &[[1, 128, 20, 64, 4, 20], [2, 128, 18, 64, 4, 9]]);
    [with_matrices(Recurrence::DeltaNet, &[[4, 128, 12, 128, 4, 1]]), mamba2].concat()
}

pub fn short_conv() -> Vec<Case> {
    let case = |(width, taps, conv_bias)| Case { conv_bias, ..Case::plain(RecurrentShape::short_conv(width, taps)) };
    [(64, 3, false), (600, 4, true), (37, 8, true), (16, 2, false)].map(case).into()
}

pub fn token_shift() -> Vec<Case> {
    [64, 530, 7].map(|width| Case::plain(RecurrentShape::token_shift(width))).into()
}

impl Case {
    fn plain(shape: RecurrentShape) -> Self {
        Self { shape, order: KeyHeadOrder::Grouped, norm_heads: 1, conv_bias: false, separate: false }
    }
}

/// No function of the system's mathematics library enters these values, so stored bits can rest on them.
pub struct Values {
    case: Case,
    /// A row for each token, exact in every format.
    table: Vec<f32>,
    conv: Vec<f32>,
    conv_bias: Vec<f32>,
    decay_rates: Vec<f32>,
    step_bias: Vec<f32>,
    skip: Vec<f32>,
    norm_gain: Vec<f32>,
}

impl Values {
    pub fn new(case: Case) -> Self {
        let (rng, shape) = (&mut fastrand::Rng::with_seed(15), case.shape);
        let (width, heads) = (shape.input_width(), shape.value_heads);
        let mut table = Vec::from_iter((0..TOKENS as usize * width).map(|_| rng.i32(-128..=128) as f32 / 64.0));
        table.extend([f32::NAN, 0.0].into_iter().flat_map(|value| vec![value; width]));
        // From heads that remember thousands of tokens to those that forget all at every token, with steps that are
        // tiny, ordinary, and beyond where softplus is the identity.
        let heads_in_turn = [(-1e-3, 0.0), (-300.0, 2.0), (-1.0, -7.0), (-0.2, -1.0), (-1e-4, 35.0), (-16.0, 1.0)];
        let (decay_rates, step_bias) = heads_in_turn.into_iter().cycle().take(heads).unzip();
        let taps = if shape.kind == Recurrence::TokenShift { 0 } else { shape.taps };
        Self {
            case,
            table,
            conv: random(rng, shape.conv_channels() * taps, 0.7),
            conv_bias: random(rng, shape.conv_channels(), 0.5),
            decay_rates,
            step_bias,
            skip: random(rng, if shape.kind == Recurrence::Mamba2 { heads } else { 0 }, 2.0),
            norm_gain: random(rng, shape.value_width(), 0.5).iter().map(|gain| 1.0 + gain).collect(),
        }
    }

    pub fn weights(&self) -> RecurrentWeights<'_> {
        let Case { shape, order, norm_heads, conv_bias, .. } = self.case;
        let heads = HeadWeights {
            order,
            decay_rates: &self.decay_rates,
            step_bias: &self.step_bias,
            skip: &self.skip,
            norm_width: norm_heads * shape.value_dim,
            norm_gain: &self.norm_gain,
            norm_epsilon: 1e-5,
        };
        let (conv_bias, heads) = (conv_bias.then_some(&self.conv_bias[..]), (shape.key_heads > 0).then_some(heads));
        RecurrentWeights { shape, layer: LAYER, conv: &self.conv, conv_bias, heads }
    }

    /// Some columns of the table.
    pub fn table(&self, columns: Range<usize>) -> Vec<f32> {
        self.table.chunks(self.case.shape.input_width()).flat_map(|row| &row[columns.clone()]).copied().collect()
    }

    /// The rows that `tokens` must leave in a log.
    pub fn log(&self, format: Format, tokens: &[u32]) -> Vec<u8> {
        let (shape, columns, mut values) = (self.case.shape, self.case.shape.columns(), Vec::new());
        for &token in tokens {
            let row = &self.table[token as usize * shape.input_width()..][..shape.input_width()];
            let part = |columns: &Range<usize>| row[columns.clone()].iter().map(|value| value * INPUT_SCALE);
            match shape.kind {
                Recurrence::DeltaNet => values.extend(part(&(0..columns.v.end))),
                Recurrence::Mamba2 => values.extend(part(&(columns.v.start..columns.q.end))),
                Recurrence::ShortConv => values.extend(part(&columns.k).zip(part(&columns.v)).map(|(k, v)| k * v)),
                Recurrence::TokenShift => values.extend(part(&columns.v)),
            }
            values.extend(part(&columns.per_head()));
        }
        let mut bytes = vec![0; values.len() * format.size()];
        Tensor::from_f32(&values, shape.logged_width()).convert(Conversion::Float(format), &mut bytes);
        bytes
    }
}
