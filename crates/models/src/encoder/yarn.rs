//! An encoder's rotary embeddings, plain or stretched by YaRN (Peng et al., 2023).

use std::f64::consts::TAU;

use crate::json::Settings;
use crate::{Result, Rope};

#[derive(Debug, Clone, PartialEq)]
pub(super) struct Rotary {
    pub frequencies: Vec<f32>,
    /// What YaRN multiplies queries and keys by.
    pub gain: f32,
}

impl Rotary {
    /// `section` names the kind of scaling and holds its settings.
    pub fn read(section: &Settings, theta: f32, head_dim: usize, positions: usize) -> Result<Self> {
        let mut frequencies = Rope { theta, scaling: None }.frequencies(head_dim);
        let type_key = if section.mentions("rope_type") { "rope_type" } else { "type" };
        match section.get(type_key)? {
            None | Some("default") => return Ok(Self { frequencies, gain: 1.0 }),
            Some("yarn") => {}
            Some(_) => return Err(section.unsupported(type_key, "an encoder whose rope scaling is yarn, or none")),
        }
        if let Some(key) = ["mscale", "mscale_all_dim"].into_iter().find(|key| section.value(key).is_some()) {
            return Err(section.unsupported(key, "attention_factor"));
        }
        let factor = section.positive("factor")?.ok_or_else(|| section.damaged("yarn scaling lacks factor".into()))?;
        let original = section.positive("original_max_position_embeddings")?.map_or(positions as f64, f64::from);

        // The pair that turns so many times in the original context.
        let pair = |key, usual: f32| -> Result<f64> {
            let turns = f64::from(section.positive(key)?.unwrap_or(usual));
            Ok(head_dim as f64 * (original / (turns * TAU)).ln() / (2.0 * f64::from(theta).ln()))
        };
        let (mut fast, mut slow) = (pair("beta_fast", 32.0)?, pair("beta_slow", 1.0)?);
        if section.get("truncate")?.unwrap_or(true) {
            (fast, slow) = (fast.floor(), slow.ceil());
        }
        let (fast, slow) = (fast.max(0.0), slow.min(head_dim as f64 - 1.0));
        for (index, frequency) in frequencies.iter_mut().enumerate() {
            let slowed = ((index as f64 - fast) / (slow - fast).max(1e-3)).clamp(0.0, 1.0) as f32;
            *frequency = *frequency / factor * slowed + *frequency * (1.0 - slowed);
        }
        let gain = section.positive("attention_factor")?.unwrap_or(1.0 + 0.1 * factor.max(1.0).ln());
        Ok(Self { frequencies, gain })
    }
}
