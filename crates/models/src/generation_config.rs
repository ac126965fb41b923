//! What a checkpoint says about generating: in `generation_config.json`, or under a GGUF file's `general.sampling`.

use std::fmt;
use std::ops::RangeInclusive;

use crate::json::Settings;

/// The sampling settings that a model's authors recommend. These are the ones that vLLM reads.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct SamplingDefaults {
    pub temperature: Option<f32>,
    /// 0 keeps every token.
    pub top_k: Option<u32>,
    pub top_p: Option<f32>,
    pub min_p: Option<f32>,
    pub repetition_penalty: Option<f32>,
    pub max_tokens: Option<usize>,
}

/// The key of each field in `generation_config.json`, and in a GGUF file.
pub(crate) const GGUF_KEYS: [(&str, &str); 5] = [
    ("temperature", "general.sampling.temp"),
    ("top_k", "general.sampling.top_k"),
    ("top_p", "general.sampling.top_p"),
    ("min_p", "general.sampling.min_p"),
    ("repetition_penalty", "general.sampling.penalty_repeat"),
];

impl SamplingDefaults {
    /// A value that no request could have is left out with a warning, since the model runs well without it.
    pub(crate) fn read(config: &Settings) -> Self {
        let number = |key: &str, range: RangeInclusive<f64>| {
            let value = config.value(key)?;
            let number = value.as_f64().filter(|number| range.contains(number));
            if number.is_none() {
                let (file, least, most) = (config.path().display(), range.start(), range.end());
                tracing::warn!("ignoring {key} = {value} in {file}, which is not a number from {least} to {most}");
            }
            number
        };
        let float = |key, range| number(key, range).map(|number| number as f32);
        let most_tokens = f64::from(u32::MAX);
        Self {
            temperature: float("temperature", 0.0..=100.0),
            // Both −1 and 0 turn it off.
            top_k: number("top_k", -1.0..=most_tokens).map(|count| count.max(0.0) as u32),
            top_p: float("top_p", 0.0..=1.0),
            min_p: float("min_p", 0.0..=1.0),
            repetition_penalty: float("repetition_penalty", 0.01..=100.0),
            max_tokens: number("max_new_tokens", 1.0..=most_tokens).map(|count| count as usize),
        }
    }
}

/// Lists those that are set, under the names of a request's fields.
impl fmt::Display for SamplingDefaults {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let settings = [
            self.temperature.map(|value| format!("temperature {value}")),
            self.top_k.map(|value| format!("top_k {value}")),
            self.top_p.map(|value| format!("top_p {value}")),
            self.min_p.map(|value| format!("min_p {value}")),
            self.repetition_penalty.map(|value| format!("repetition_penalty {value}")),
            self.max_tokens.map(|value| format!("max_tokens {value}")),
        ];
        f.write_str(&settings.into_iter().flatten().collect::<Vec<_>>().join(", "))
    }
}
