//! Rotary position embeddings: their settings, and the frequencies that follow from them.

use std::f32::consts::TAU;

use crate::Result;
use crate::json::Settings;

#[derive(Debug, Clone, PartialEq)]
pub struct Rope {
    pub theta: f32,
    pub scaling: Option<RopeScaling>,
}

#[derive(Debug, Clone, PartialEq)]
pub enum RopeScaling {
    Llama3(Llama3Scaling),
    /// One for each frequency. GGUF files state Llama 3's scaling in this way.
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

impl Rope {
    /// Reads `rope_theta` and `rope_scaling`, or `rope_parameters`, which holds both since transformers 5.
    pub(crate) fn read(config: &Settings) -> Result<Self> {
        let section = config.section("rope_scaling")?.or(config.section("rope_parameters")?).unwrap_or_default();
        for settings in [config, &section] {
            if settings.get::<f64>("partial_rotary_factor")?.is_some_and(|share| share != 1.0) {
                return Err(settings.unsupported("partial_rotary_factor", "a model that rotates whole heads"));
            }
        }
        for key in ["full_attention", "sliding_attention", "mrope_section"] {
            if section.mentions(key) {
                return Err(section.unsupported(key, "a model with one rotation for all layers and positions"));
            }
        }
        let theta = section.positive("rope_theta")?.or(config.positive("rope_theta")?).unwrap_or(10_000.0);
        let type_key = if section.mentions("rope_type") { "rope_type" } else { "type" };
        let scaling = match section.get(type_key)? {
            None | Some("default") => None,
            Some("llama3") => Some(RopeScaling::Llama3(Llama3Scaling::read(&section)?)),
            Some(_) => return Err(section.unsupported(type_key, "a model whose rope scaling is llama3, or none")),
        };
        Ok(Self { theta, scaling })
    }

    /// Radians per position, for each pair of a head's elements.
    pub fn frequencies(&self, head_dim: usize) -> Vec<f32> {
        let frequency = |pair: usize| {
            // Rounded where transformers rounds. The power is taken in f64 so that every C library gives these bits.
            let exponent = (2 * pair) as f32 / head_dim as f32;
            let plain = 1.0 / f64::from(self.theta).powf(exponent.into()) as f32;
            match &self.scaling {
                None => plain,
                Some(RopeScaling::Llama3(scaling)) => scaling.apply(plain),
                Some(RopeScaling::Divisors(divisors)) => plain / divisors[pair],
            }
        };
        (0..head_dim / 2).map(frequency).collect()
    }
}

impl Llama3Scaling {
    fn read(section: &Settings) -> Result<Self> {
        let number = |key| section.positive(key)?.ok_or_else(|| section.damaged(format!("llama3 scaling lacks {key}")));
        let scaling = Self {
            factor: number("factor")?,
            low_turns: number("low_freq_factor")?,
            high_turns: number("high_freq_factor")?,
            original_context: number("original_max_position_embeddings")?,
        };
        if scaling.high_turns <= scaling.low_turns {
            return Err(section.damaged("high_freq_factor is not above low_freq_factor".into()));
        }
        Ok(scaling)
    }

    fn apply(self, frequency: f32) -> f32 {
        let turns = self.original_context / (TAU / frequency);
        let kept = ((turns - self.low_turns) / (self.high_turns - self.low_turns)).clamp(0.0, 1.0);
        (1.0 - kept) * frequency / self.factor + kept * frequency
    }
}
