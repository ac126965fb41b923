//! The tokens that a reply may not sample: vLLM's `allowed_token_ids`, `bad_words` and `min_tokens`.

use std::sync::Arc;

use crate::{Error, Request};

pub(crate) struct TokenFilter {
    /// A bit set, in the layout of a sampling mask.
    allowed: Option<Vec<u32>>,
    bad_words: Arc<[Vec<u32>]>,
    min_tokens: usize,
    /// Masked until the reply has `min_tokens` tokens.
    stop_tokens: Vec<u32>,
    reply: Vec<u32>,
}

impl TokenFilter {
    pub fn new(request: &Request, eos_tokens: &[u32], vocab_size: usize) -> Self {
        let bit_set = |tokens: &[u32]| {
            let mut words = vec![0; vocab_size.div_ceil(32)];
            tokens.iter().for_each(|&token| words[token as usize / 32] |= 1 << (token % 32));
            words
        };
        Self {
            allowed: request.allowed_token_ids.as_deref().map(bit_set),
            bad_words: request.bad_words.clone(),
            min_tokens: request.min_tokens,
            stop_tokens: [eos_tokens, &request.stop_token_ids].concat(),
            reply: Vec::new(),
        }
    }

    /// The request's field that restricts the next token, if any does.
    fn active_field(&self) -> Option<&'static str> {
        let fields = [
            ("allowed_token_ids", self.allowed.is_some()),
            ("bad_words", !self.bad_words.is_empty()),
            ("min_tokens", self.reply.len() < self.min_tokens),
        ];
        fields.into_iter().find_map(|(field, active)| active.then_some(field))
    }

    pub fn is_active(&self) -> bool {
        self.active_field().is_some()
    }

    pub fn record(&mut self, token: u32) {
        if self.is_active() {
            self.reply.push(token);
        }
    }

    /// Clears from `mask` the tokens that may not follow the reply and then `drafted`.
    pub fn restrict(&self, drafted: &[u32], mask: &mut [u32]) {
        mask.iter_mut().zip(self.allowed.iter().flatten()).for_each(|(word, allowed)| *word &= allowed);
        let mut forbid = |token: u32| mask[token as usize / 32] &= !(1 << (token % 32));
        if self.reply.len() + drafted.len() < self.min_tokens {
            self.stop_tokens.iter().copied().for_each(&mut forbid);
        }
        for (&last, start) in self.bad_words.iter().filter_map(|word| word.split_last()) {
            if self.reply.iter().chain(drafted).rev().take(start.len()).eq(start.iter().rev()) {
                forbid(last);
            }
        }
    }

    /// The error for a mask that this filter has helped to empty.
    pub fn dead_end(&self) -> Option<Error> {
        let reason = "and the request's other constraints together allow no token at some point of the reply";
        self.active_field().map(|field| Error::invalid(field, reason))
    }
}
