//! The options that shape a reply, shared by `ask` and `chat`.

use super::values::{Choices, one_of};
use super::wrong_call::WrongCall;
use crate::Generation;

const THINKING: Choices<bool> = &[("on", true, "It thinks first"), ("off", false, "It answers at once")];

#[derive(clap::Args)]
#[command(next_help_heading = "Reply", allow_negative_numbers = true)]
pub struct ReplyArgs {
    /// The most tokens in a reply
    #[arg(long, value_name = "N", default_value_t = 1024, value_parser = clap::value_parser!(u32).range(1..))]
    max_tokens: u32,
    /// 0 always takes the likeliest token; more draws at random
    #[arg(long, value_name = "T", default_value_t = 0.0)]
    temperature: f32,
    /// Makes the random draws repeatable
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// Draw among the K likeliest tokens; 0 keeps all
    #[arg(long, value_name = "K", default_value_t = 0)]
    top_k: u32,
    /// Draw among the likeliest tokens that together have this probability
    #[arg(long, value_name = "P", default_value_t = 1.0)]
    top_p: f32,
    /// Draw among the tokens at least P times as likely as the likeliest
    #[arg(long, value_name = "P", default_value_t = 0.0)]
    min_p: f32,
    /// Above 1, discourages tokens that stand in the prompt or the reply
    #[arg(long, value_name = "X", default_value_t = 1.0)]
    repetition_penalty: f32,
    /// Lowers a token's logit for each time it stands in the reply
    #[arg(long, value_name = "X", default_value_t = 0.0)]
    frequency_penalty: f32,
    /// Lowers a token's logit once it stands in the reply
    #[arg(long, value_name = "X", default_value_t = 0.0)]
    presence_penalty: f32,
    /// End the reply before this text; may be repeated
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    stop: Vec<String>,
    /// Whether a reasoning model thinks before it answers [default: off for SmolLM3, else as its template says]
    #[arg(long, value_name = "SWITCH", value_parser = one_of(THINKING))]
    thinking: Option<bool>,
    /// Print one JSON object a reply instead of streaming text
    #[arg(long)]
    pub json: bool,
    /// Add each token's id and log-probability to the JSON
    #[arg(long, requires = "json")]
    logprobs: bool,
}

impl ReplyArgs {
    pub fn generation(&self) -> Result<Generation, WrongCall> {
        let mut generation = (self.stop.iter().fold(Generation::default(), Generation::stop))
            .max_tokens(self.max_tokens as usize)
            .temperature(self.temperature)
            .top_k(self.top_k)
            .top_p(self.top_p)
            .min_p(self.min_p)
            .repetition_penalty(self.repetition_penalty)
            .frequency_penalty(self.frequency_penalty)
            .presence_penalty(self.presence_penalty);
        if let Some(seed) = self.seed {
            generation = generation.seed(seed);
        }
        if let Some(enabled) = self.thinking {
            generation = generation.thinking(enabled);
        }
        if self.logprobs {
            generation = generation.logprobs(0);
        }
        match generation.settings.validate_settings() {
            Err(rekindle_engine::Error::Invalid { field, reason }) => Err(WrongCall::of_field(field, &reason)),
            _ => Ok(generation),
        }
    }
}
