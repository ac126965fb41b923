//! Recurrent layers. A state is all the rows that its sequence has had, and every span is computed from the first.

use super::math::{Rows, dot, rms_norm, sigmoid};
use crate::state::{InputColumns, Recurrence, RecurrentShape};
use crate::{Format, KeyHeadOrder, RecurrentWeights};

pub struct RecurrentLayer {
    shape: RecurrentShape,
    pub(super) layer: usize,
    conv: Vec<f32>,
    conv_bias: Vec<f32>,
    heads: Option<Heads>,
}

struct Heads {
    order: KeyHeadOrder,
    decay_rates: Vec<f32>,
    step_bias: Vec<f32>,
    skip: Vec<f32>,
    norm_width: usize,
    norm_gain: Vec<f32>,
    norm_epsilon: f32,
}

fn silu(x: f32) -> f32 {
    x * sigmoid(x)
}

fn softplus(x: f32) -> f64 {
    if x > 30.0 { f64::from(x) } else { f64::from(x).exp().ln_1p() }
}

fn unit_length(head: &[f32], divisor: f64) -> Vec<f32> {
    let length = (dot(head, head) + 1e-6).sqrt() * divisor;
    head.iter().map(|&x| (f64::from(x) / length) as f32).collect()
}

impl RecurrentLayer {
    pub(super) fn new(RecurrentWeights { shape, layer, conv, conv_bias, heads }: RecurrentWeights) -> Self {
        let heads = heads.map(|heads| Heads {
            order: heads.order,
            decay_rates: heads.decay_rates.to_vec(),
            step_bias: heads.step_bias.to_vec(),
            skip: heads.skip.to_vec(),
            norm_width: heads.norm_width,
            norm_gain: heads.norm_gain.to_vec(),
            norm_epsilon: heads.norm_epsilon,
        });
        let conv_bias = conv_bias.map_or(vec![0.0; shape.conv_channels()], <[f32]>::to_vec);
        let conv = match shape.kind {
            Recurrence::TokenShift => [1.0, 0.0].repeat(shape.conv_channels()),
            _ => conv.to_vec(),
        };
        Self { shape, layer, conv, conv_bias, heads }
    }

    /// The output for each of a sequence's input `rows`.
    pub(super) fn outputs(&self, format: Format, rows: &[Vec<f32>]) -> Rows {
        let InputColumns { q, k, v, z, .. } = self.shape.columns();
        let convolved_columns = q.start.min(v.start)..q.end.max(v.end);
        let conv_input = |row: &Vec<f32>| match self.shape.kind {
            Recurrence::ShortConv => row[k.clone()].iter().zip(&row[v.clone()]).map(|(k, v)| k * v).collect(),
            _ => row[convolved_columns.clone()].to_vec(),
        };
        let rounded = |row: Vec<f32>| Vec::from_iter(row.into_iter().map(|x| format.round(x)));
        let conv_inputs = Vec::from_iter(rows.iter().map(conv_input).map(rounded));

        let mut matrices = vec![vec![0.0; self.shape.key_dim]; self.shape.value_width()];
        let output = |(position, row): (usize, &Vec<f32>)| {
            let convolved = self.convolve(&conv_inputs[..=position]);
            match (&self.heads, self.shape.kind) {
                (Some(heads), _) => {
                    let mut inputs = rounded(row.clone());
                    inputs.splice(convolved_columns.clone(), convolved.into_iter().map(silu));
                    let read = self.step(heads, &inputs, &mut matrices);
                    self.norm_and_gate(heads, read, &row[z.clone()])
                }
                (None, Recurrence::ShortConv) => convolved.iter().zip(&row[z.clone()]).map(|(x, z)| x * z).collect(),
                (None, _) => position.checked_sub(1).map_or(vec![0.0; v.len()], |last| conv_inputs[last].clone()),
            }
        };
        rows.iter().enumerate().map(output).collect()
    }

    /// The convolution at the last of `inputs`.
    fn convolve(&self, inputs: &[Vec<f32>]) -> Vec<f32> {
        let channel = |(channel, (taps, &bias)): (usize, (&[f32], &f32))| {
            let products = taps.iter().rev().zip(inputs.iter().rev()).map(|(&tap, row)| dot(&[tap], &[row[channel]]));
            (products.sum::<f64>() + f64::from(bias)) as f32
        };
        self.conv.chunks(self.shape.taps).zip(&self.conv_bias).enumerate().map(channel).collect()
    }

    /// Takes one token into the `matrices`, which are a list of value columns, and returns what its queries read.
    fn step(&self, heads: &Heads, inputs: &[f32], matrices: &mut [Vec<f64>]) -> Vec<f32> {
        let RecurrentShape { kind, key_heads, key_dim, value_heads, value_dim, .. } = self.shape;
        let (columns, mut read) = (self.shape.columns(), Vec::new());
        let times = |column: &[f64], x: &[f32]| column.iter().zip(x).map(|(s, &x)| s * f64::from(x)).sum::<f64>();
        for (head, matrix) in matrices.chunks_mut(value_dim).enumerate() {
            let key_head = match heads.order {
                KeyHeadOrder::Grouped => head / (value_heads / key_heads),
                KeyHeadOrder::Tiled => head % key_heads,
            };
            let [mut q, mut k] =
                [&columns.q, &columns.k].map(|part| inputs[part.start + key_head * key_dim..][..key_dim].to_vec());
            if kind == Recurrence::DeltaNet {
                (q, k) = (unit_length(&q, (key_dim as f64).sqrt()), unit_length(&k, 1.0));
            }
            let dt = softplus(inputs[columns.a.start + head] + heads.step_bias[head]);
            let decay = (f64::from(heads.decay_rates[head]) * dt).exp();
            for (column, &v) in matrix.iter_mut().zip(&inputs[columns.v.start + head * value_dim..]) {
                column.iter_mut().for_each(|s| *s *= decay);
                let (update, skipped) = match kind {
                    Recurrence::DeltaNet => {
                        (f64::from(sigmoid(inputs[columns.b.start + head])) * (f64::from(v) - times(column, &k)), 0.0)
                    }
                    _ => (dt * f64::from(v), heads.skip[head] * v),
                };
                column.iter_mut().zip(&k).for_each(|(s, &k)| *s += f64::from(k) * update);
                read.push(times(column, &q) as f32 + skipped);
            }
        }
        read
    }

    fn norm_and_gate(&self, heads: &Heads, read: Vec<f32>, z: &[f32]) -> Vec<f32> {
        let gate = |x: Vec<f32>| Vec::from_iter(x.into_iter().zip(z).map(|(x, &z)| x * silu(z)));
        let norm = |x: Vec<f32>| {
            let runs = x.chunks(heads.norm_width).zip(heads.norm_gain.chunks(heads.norm_width));
            Vec::from_iter(runs.flat_map(|(run, gain)| rms_norm(run, gain, heads.norm_epsilon)))
        };
        if self.shape.kind == Recurrence::DeltaNet { gate(norm(read)) } else { norm(gate(read)) }
    }
}
