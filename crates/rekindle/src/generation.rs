//! How a reply is generated.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use rekindle_chat::{ChatRequest, Message, ToolChoice};
use rekindle_engine::Request;
use serde_json::{Map, Value};

/// Settings for one reply. The default is greedy, and goes on until the model stops or its context ends.
///
/// Penalties and biases apply first, then the temperature, then `top_k`, `top_p` and `min_p` in that order. A value out
/// of range is refused when the reply starts.
#[derive(Clone, Default)]
#[must_use]
pub struct Generation {
    pub(crate) settings: Request,
    pub(crate) template_variables: Map<String, Value>,
    interrupt: Option<Arc<AtomicBool>>,
}

impl fmt::Debug for Generation {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let Request { max_tokens, sampling, stop, .. } = &self.settings;
        let mut fields = formatter.debug_struct("Generation");
        fields.field("max_tokens", max_tokens).field("sampling", sampling).field("stop", stop).finish_non_exhaustive()
    }
}

impl Generation {
    pub(crate) fn request(&self, messages: Vec<Message>) -> ChatRequest {
        let Self { settings, template_variables, interrupt } = self.clone();
        // A reply has no place for calls to the tools that a stored conversation may have.
        ChatRequest {
            messages,
            settings,
            template_variables,
            interrupt,
            tool_choice: ToolChoice::None,
            ..ChatRequest::default()
        }
    }

    /// The most tokens in the reply.
    pub fn max_tokens(mut self, tokens: usize) -> Self {
        self.settings.max_tokens = Some(tokens);
        self
    }

    /// From 0, which is greedy, to 100.
    pub fn temperature(mut self, temperature: f32) -> Self {
        self.settings.sampling.temperature = temperature;
        self
    }

    /// Fixes the random draws. Without one, each reply draws its own.
    pub fn seed(mut self, seed: u64) -> Self {
        self.settings.sampling.seed = Some(seed);
        self
    }

    /// Draws among the `k` likeliest tokens only. 0 keeps all.
    pub fn top_k(mut self, k: u32) -> Self {
        self.settings.sampling.top_k = k;
        self
    }

    /// Draws among the fewest likeliest tokens that together have probability `p`.
    pub fn top_p(mut self, p: f32) -> Self {
        self.settings.sampling.top_p = p;
        self
    }

    /// Draws among the tokens that are at least `p` times as likely as the likeliest.
    pub fn min_p(mut self, p: f32) -> Self {
        self.settings.sampling.min_p = p;
        self
    }

    /// Above 1, discourages tokens that stand in the prompt or the reply. From 0.01 to 100.
    pub fn repetition_penalty(mut self, penalty: f32) -> Self {
        self.settings.sampling.repetition_penalty = penalty;
        self
    }

    /// Lowers a token's logit by this much for each time that it stands in the reply. From -2 to 2.
    pub fn frequency_penalty(mut self, penalty: f32) -> Self {
        self.settings.sampling.frequency_penalty = penalty;
        self
    }

    /// Lowers a token's logit by this much once it stands in the reply. From -2 to 2.
    pub fn presence_penalty(mut self, penalty: f32) -> Self {
        self.settings.sampling.presence_penalty = penalty;
        self
    }

    /// Adds `bias`, from -100 to 100, to the logit of the token with this id.
    pub fn logit_bias(mut self, token: u32, bias: f32) -> Self {
        self.settings.sampling.logit_bias.insert(token, bias);
        self
    }

    /// Adds a string that ends the reply and is left out of it.
    pub fn stop(mut self, text: impl Into<String>) -> Self {
        self.settings.stop.push(text.into());
        self
    }

    /// Reports each token's log-probability, and that of the `top` likeliest tokens, at most 20.
    pub fn logprobs(mut self, top: usize) -> Self {
        self.settings.logprobs = Some(top);
        self
    }

    /// Once another thread or a signal handler sets `flag`, the reply ends with an error of the kind
    /// [`Interrupted`](crate::ErrorKind::Interrupted), also while its files are searched or its prompt is read.
    pub fn interrupt(mut self, flag: Arc<AtomicBool>) -> Self {
        self.interrupt = Some(flag);
        self
    }

    /// Whether a reasoning model, such as Qwen3, thinks before it answers. This sets its chat template's
    /// `enable_thinking`. By default SmolLM3 and Gemma 4 do not think, and Qwen3 and gpt-oss do.
    pub fn thinking(mut self, enabled: bool) -> Self {
        self.template_variables.insert("enable_thinking".to_owned(), enabled.into());
        self
    }
}
