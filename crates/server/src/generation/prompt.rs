//! One prompt of a request, which its `n` choices share, and what a response tells of it.

use std::sync::{Arc, OnceLock};

use rekindle_engine::Logprobs;
use serde::Serialize;

use super::logprobs::{PromptLogprobs, Speller, prompt_logprobs};
use super::options::Returns;

pub struct Prompt {
    pub tokens: Vec<u32>,
    /// Computed for the first choice alone, and there before any choice gets a token.
    pub scores: OnceLock<Vec<Logprobs>>,
}

/// vLLM's fields about a prompt. Each is there only if it was asked for.
#[derive(Serialize)]
pub struct PromptFields {
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_token_ids: Option<Vec<u32>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_logprobs: Option<PromptLogprobs>,
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_text: Option<String>,
}

impl Prompt {
    pub fn new(tokens: Vec<u32>) -> Arc<Self> {
        Arc::new(Self { tokens, scores: OnceLock::new() })
    }

    pub(super) fn fields(&self, returns: Returns, speller: &Speller) -> PromptFields {
        let scores = self.scores.get().zip(returns.prompt_logprobs);
        PromptFields {
            prompt_token_ids: returns.token_ids.then(|| self.tokens.clone()),
            prompt_logprobs: scores.map(|(scores, top)| prompt_logprobs(&self.tokens, scores, top, speller)),
            prompt_text: returns.prompt_text.then(|| speller.tokenizer.decode(&self.tokens, true)),
        }
    }
}
