//! An encoder's rotary embeddings, plain or stretched by YaRN.

use serde_json::{Map, json};

use crate::Result;
use crate::config::Config;
use crate::json::Settings;

#[derive(Debug, Clone, PartialEq)]
pub(super) struct Rotary {
    pub frequencies: Vec<f32>,
    /// What YaRN multiplies queries and keys by.
    pub gain: f32,
}

impl Rotary {
    /// `section` names the kind of scaling and holds its settings.
    pub fn read(section: &Settings, theta: f32, head_dim: usize, positions: usize) -> Result<Self> {
        let type_key = if section.mentions("rope_type") { "rope_type" } else { "type" };
        if !matches!(section.get(type_key)?, None | Some("default" | "yarn")) {
            return Err(section.unsupported(type_key, "an encoder whose rope scaling is yarn, or none"));
        }
        let mut parameters = Map::from_iter(section.iter().map(|(key, value)| (key.to_owned(), value.clone())));
        parameters.insert("rope_theta".to_owned(), theta.into());
        let fields = [("rope_parameters", json!(parameters)), ("max_position_embeddings", json!(positions))];
        let settings =
            Settings::new(section.path(), fields.map(|(key, value)| (key.to_owned(), value)).into_iter().collect());
        let rope = Config::json(&settings)?.rope(head_dim)?;
        Ok(Self { frequencies: rope.frequencies(), gain: rope.magnitude })
    }
}
