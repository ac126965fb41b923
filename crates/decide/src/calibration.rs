//! The temperatures that turn logits into probabilities, and their file.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use rekindle_models::LayaSettings;
use serde::{Deserialize, Serialize};

use crate::{Error, Question, QuestionType, Result};

pub(crate) const TEMPERATURES: RangeInclusive<f64> = 0.05..=50.0;
pub(crate) const YES_NO_BUCKET: &str = "noul:2";
/// Each bucket's name, and the most candidates that its questions have.
const SIZES: [(&str, usize); 4] = [("2", 2), ("3-5", 5), ("6-10", 10), ("11+", usize::MAX)];

/// A temperature for each bucket of questions, named by type and number of candidates as in `choice:3-5`.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Calibration {
    /// The model that it was fitted for.
    pub model: Option<String>,
    /// Whether it was fitted with rotations.
    pub rotations: Option<bool>,
    /// The [`PROMPT_VERSION`](Self::PROMPT_VERSION) that it was fitted under. Files of version 1 lack this field.
    pub prompt_version: Option<u32>,
    pub temperatures: BTreeMap<String, f64>,
}

fn buckets() -> impl Iterator<Item = (QuestionType, String)> {
    QuestionType::ALL.into_iter().flat_map(|kind| SIZES.map(|(size, _)| (kind, format!("{}:{size}", kind.name()))))
}

impl Question {
    /// The name of its temperature.
    pub fn bucket(&self) -> String {
        let (size, _) = SIZES.iter().find(|&&(_, most)| self.candidates.len() <= most).expect("the last takes all");
        format!("{}:{size}", self.kind.name())
    }
}

impl Calibration {
    /// Changes with the way that chat models are asked, since a temperature suits only the logits it was fitted to.
    pub const PROMPT_VERSION: u32 = 2;

    pub fn parse(json: &str) -> Result<Self> {
        let wrong = |reason: String| Error::invalid("the calibration", reason);
        let calibration: Self = serde_json::from_str(json).map_err(|error| wrong(format!("is wrong: {error}")))?;
        for (name, temperature) in &calibration.temperatures {
            if !buckets().any(|(_, bucket)| bucket == *name) {
                return Err(wrong(format!("has the bucket {name:?}; buckets are named like noul:2 and choice:3-5")));
            }
            if !TEMPERATURES.contains(temperature) {
                let (least, most) = TEMPERATURES.into_inner();
                return Err(wrong(format!("gives {name} the temperature {temperature}, not one of {least} to {most}")));
            }
        }
        Ok(calibration)
    }

    /// Whether its yes/no temperature was fitted under version 1, which gave chat models another yes/no prompt.
    /// A file that names no model was written by hand, and fitted to nothing.
    pub(crate) fn has_outdated_yes_no(&self) -> bool {
        self.model.is_some() && self.prompt_version.is_none() && self.temperatures.contains_key(YES_NO_BUCKET)
    }

    pub(crate) fn of_laya(settings: &LayaSettings) -> Self {
        let temperature = |(kind, bucket): (QuestionType, String)| {
            let temperature = settings.bucket_temperatures.get(&bucket).copied();
            (bucket, temperature.unwrap_or(settings.temperatures[kind as usize]))
        };
        Self { temperatures: buckets().map(temperature).collect(), ..Self::default() }
    }

    pub fn temperature(&self, bucket: &str) -> f64 {
        self.temperatures.get(bucket).copied().unwrap_or(1.0)
    }
}
