//! Rotary position embeddings: their settings, and the frequencies that follow from them.
//!
//! Powers and logarithms are taken in f64, so that every C library gives the same bits in f32.

use std::{f32, f64};

#[derive(Debug, Clone, PartialEq)]
pub struct Rope {
    pub theta: f32,
    /// How many of a head's first elements are rotated. Zero in a layer without position embeddings.
    pub rotary_dim: usize,
    pub scaling: Option<RopeScaling>,
    /// What the rotated elements of queries and keys are multiplied by: transformers' `attention_factor`.
    pub magnitude: f32,
}

#[derive(Debug, Clone, PartialEq)]
pub enum RopeScaling {
    Llama3(Llama3Scaling),
    Yarn(Yarn),
    /// One for each frequency. It stands for linear scaling, LongRoPE and proportional rope, and in GGUF files for
    /// Llama 3's scaling too.
    Divisors(Vec<f32>),
}

/// Slows the frequencies that turn fewer than `low_turns` times in the original context by `factor`, keeps those
/// that turn more than `high_turns` times, and blends the rest.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Llama3Scaling {
    pub factor: f32,
    pub low_turns: f32,
    pub high_turns: f32,
    pub original_context: f32,
}

/// YaRN (Peng et al., 2023). It does the same, but blends evenly over the pairs' indices.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Yarn {
    pub factor: f32,
    pub beta_slow: f32,
    pub beta_fast: f32,
    pub original_context: f32,
    /// Whether the blend starts and ends at whole pairs.
    pub truncate: bool,
}

impl Rope {
    /// That of a layer without position embeddings.
    pub const NONE: Self = Self::plain(1.0, 0);

    pub const fn plain(theta: f32, rotary_dim: usize) -> Self {
        Self { theta, rotary_dim, scaling: None, magnitude: 1.0 }
    }

    /// Radians per position, for each rotated pair.
    pub fn frequencies(&self) -> Vec<f32> {
        let frequency = |pair: usize| {
            // Rounded where transformers rounds.
            let exponent = (2 * pair) as f32 / self.rotary_dim as f32;
            let plain = 1.0 / f64::from(self.theta).powf(exponent.into()) as f32;
            match &self.scaling {
                None => plain,
                Some(RopeScaling::Llama3(scaling)) => scaling.apply(plain),
                Some(RopeScaling::Yarn(yarn)) => yarn.apply(plain, pair, self),
                Some(RopeScaling::Divisors(divisors)) => plain / divisors[pair],
            }
        };
        (0..self.rotary_dim / 2).map(frequency).collect()
    }
}

impl Llama3Scaling {
    fn apply(self, frequency: f32) -> f32 {
        let turns = self.original_context / (f32::consts::TAU / frequency);
        let kept = ((turns - self.low_turns) / (self.high_turns - self.low_turns)).clamp(0.0, 1.0);
        (1.0 - kept) * frequency / self.factor + kept * frequency
    }
}

impl Yarn {
    fn apply(self, frequency: f32, pair: usize, rope: &Rope) -> f32 {
        let rotary_dim = rope.rotary_dim as f64;
        let pair_with_turns = |turns: f32| {
            let wavelength = f64::from(self.original_context) / (f64::from(turns) * f64::consts::TAU);
            rotary_dim * wavelength.ln() / (2.0 * f64::from(rope.theta).ln())
        };
        let (mut fast, mut slow) = (pair_with_turns(self.beta_fast), pair_with_turns(self.beta_slow));
        if self.truncate {
            (fast, slow) = (fast.floor(), slow.ceil());
        }
        let (fast, slow) = (fast.max(0.0), slow.min(rotary_dim - 1.0));
        let slowed = ((pair as f64 - fast) / (slow - fast).max(1e-3)).clamp(0.0, 1.0) as f32;
        frequency / self.factor * slowed + frequency * (1.0 - slowed)
    }
}
