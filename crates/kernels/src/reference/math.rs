//! Products, norms and activations, an element at a time.

use std::f64::consts::{FRAC_2_PI, TAU};

use crate::{Format, Gating, Tensor};

pub type Rows = Vec<Vec<f32>>;

pub struct Matrix {
    pub(super) rows: Rows,
    bias: Vec<f32>,
}

impl Matrix {
    pub(super) fn new(format: Format, parts: &[Tensor], bias: Option<&[f32]>) -> Self {
        let format = if parts[0].encoding.quant().is_some() { Format::F32 } else { format };
        let values: Vec<f32> = parts.iter().flat_map(Tensor::values).map(|x| format.round(x)).collect();
        let rows: Rows = values.chunks(parts[0].columns).map(<[f32]>::to_vec).collect();
        Self { bias: bias.map_or(vec![0.0; rows.len()], <[f32]>::to_vec), rows }
    }

    pub(super) fn times(&self, x: &[f32]) -> Vec<f32> {
        self.rows.iter().zip(&self.bias).map(|(row, bias)| dot(row, x) as f32 + bias).collect()
    }
}

pub fn dot(a: &[f32], b: &[f32]) -> f64 {
    assert_eq!(a.len(), b.len());
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum()
}

pub fn rms_norm(x: &[f32], gain: &[f32], epsilon: f32) -> Vec<f32> {
    let scale = (dot(x, x) / x.len() as f64 + f64::from(epsilon)).sqrt().recip() as f32;
    x.iter().zip(gain).map(|(x, gain)| x * scale * gain).collect()
}

pub fn softmax(logits: &[f64]) -> Vec<f64> {
    let best = logits.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    let total: f64 = logits.iter().map(|logit| (logit - best).exp()).sum();
    logits.iter().map(|logit| (logit - best).exp() / total).collect()
}

/// By the series Φ(x) = ½ + φ(x) (x + x³/3 + x⁵/(3·5) + …). Beyond ±9, Φ is 0 or 1 in f64.
pub fn gelu(x: f32) -> f32 {
    let z = f64::from(x).clamp(-9.0, 9.0);
    let terms = (1..200).scan(z, |term, n| Some(std::mem::replace(term, *term * z * z / f64::from(2 * n + 1))));
    (f64::from(x) * (0.5 + (-z * z / 2.0).exp() / TAU.sqrt() * terms.sum::<f64>())) as f32
}

pub fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + (-x).exp())
}

pub fn gated(gates: &[f32], ups: &[f32], gating: Gating) -> Vec<f32> {
    let combine = |(&gate, &up): (&f32, &f32)| match gating {
        Gating::Silu => gate / (1.0 + (-gate).exp()) * up,
        // Unlike `min` and `max`, `clamp` keeps a NaN.
        Gating::Relu => gate.clamp(0.0, f32::INFINITY) * up,
        Gating::Gelu => gelu(gate) * up,
        Gating::GeluTanh => {
            let g = f64::from(gate);
            (0.5 * g * (1.0 + (FRAC_2_PI.sqrt() * (g + 0.044715 * g.powi(3))).tanh())) as f32 * up
        }
        Gating::ClampedSwiglu { alpha, limit } => {
            let (gate, up) = (gate.clamp(f32::NEG_INFINITY, limit), up.clamp(-limit, limit));
            gate * sigmoid(alpha * gate) * (up + 1.0)
        }
    };
    gates.iter().zip(ups).map(combine).collect()
}

#[cfg(test)]
mod tests {
    use super::gelu;

    #[test]
    fn gelu_follows_the_table_of_the_normal_distribution() {
        for (x, share) in [(-20.0, 0.0), (-3.0, 0.001_349_898), (0.0, 0.5), (1.0, 0.841_344_7), (20.0, 1.0)] {
            assert!((gelu(x) - x * share).abs() < 1e-7, "{x}");
        }
    }
}
