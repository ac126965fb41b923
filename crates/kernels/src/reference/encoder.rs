//! The encoder's operations, an element at a time.

use super::Reference;
use super::math::{Matrix, Rows, gelu};
use crate::{Activation, EncoderBackend, LayerNorm, Result};

fn normalized(x: &[f32], norm: &LayerNorm<Reference>) -> Vec<f32> {
    let average = |term: &dyn Fn(f64) -> f64| x.iter().map(|&x| term(x.into())).sum::<f64>() / x.len() as f64;
    let mean = average(&|x| x);
    let deviation = (average(&|x| (x - mean).powi(2)) + f64::from(norm.epsilon)).sqrt();
    let standard = x.iter().map(|&x| ((f64::from(x) - mean) / deviation) as f32);
    standard.zip(&norm.gain).zip(&norm.bias).map(|((x, gain), bias)| x * gain + bias).collect()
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
        _scratch: &mut Rows,
        out: &mut Rows,
    ) -> Result<()> {
        let activate = |x: f32| match activation {
            Activation::Gelu => gelu(x),
            Activation::Relu if x < 0.0 => 0.0,
            Activation::Relu => x,
        };
        *out = x.iter().map(|row| weights.times(row).into_iter().map(activate).collect()).collect();
        Ok(())
    }
}
