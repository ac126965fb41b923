//! The encoder's operations, an element at a time.

use std::f64::consts::TAU;

use super::{Matrix, Reference, Rows};
use crate::{Activation, EncoderBackend, LayerNorm, Result};

fn normalized(x: &[f32], norm: &LayerNorm<Reference>) -> Vec<f32> {
    let average = |term: &dyn Fn(f64) -> f64| x.iter().map(|&x| term(x.into())).sum::<f64>() / x.len() as f64;
    let mean = average(&|x| x);
    let deviation = (average(&|x| (x - mean).powi(2)) + f64::from(norm.epsilon)).sqrt();
    let standard = x.iter().map(|&x| ((f64::from(x) - mean) / deviation) as f32);
    standard.zip(&norm.gain).zip(&norm.bias).map(|((x, gain), bias)| x * gain + bias).collect()
}

/// By the series Φ(x) = ½ + φ(x) (x + x³/3 + x⁵/(3·5) + …). Beyond ±9, Φ is 0 or 1 in f64.
fn gelu(x: f32) -> f32 {
    let z = f64::from(x).clamp(-9.0, 9.0);
    let terms = (1..200).scan(z, |term, n| Some(std::mem::replace(term, *term * z * z / f64::from(2 * n + 1))));
    (f64::from(x) * (0.5 + (-z * z / 2.0).exp() / TAU.sqrt() * terms.sum::<f64>())) as f32
}

impl EncoderBackend for Reference {
    fn layer_norm(&mut self, x: &Rows, norm: &LayerNorm<Self>, out: &mut Rows) -> Result<()> {
        *out = x.iter().map(|row| normalized(row, norm)).collect();
        Ok(())
    }

    fn layer_norm_in_place(&mut self, x: &mut Rows, norm: &LayerNorm<Self>) -> Result<()> {
        self.layer_norm(&x.clone(), norm, x)
    }

    fn project_activated(
        &mut self,
        x: &Rows,
        weights: &Matrix,
        activation: Activation,
        _room: &mut Rows,
        out: &mut Rows,
    ) -> Result<()> {
        let activate = |x: f32| match activation {
            Activation::Gelu => gelu(x),
            Activation::Relu if x < 0.0 => 0.0,
            Activation::Relu => x,
        };
        *out = x.iter().map(|row| weights.times(row).map(activate).collect()).collect();
        Ok(())
    }

    fn project_gelu_gated(&mut self, x: &Rows, (gate, up): &(Matrix, Matrix), out: &mut Rows) -> Result<()> {
        *out = x.iter().map(|row| gate.times(row).zip(up.times(row)).map(|(g, u)| gelu(g) * u).collect()).collect();
        Ok(())
    }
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
