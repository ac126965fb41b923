//! A compiled grammar, which follows a reply token by token.

use llguidance::Matcher;

use super::budget::{too_large, unusable};
use crate::{Error, Result};

/// A compiled grammar at the start of a reply. Make one with [`Model::json_grammar`](crate::Model::json_grammar),
/// [`Model::lark_grammar`](crate::Model::lark_grammar) or a [`GrammarBuilder`](super::GrammarBuilder).
pub struct Grammar(pub(super) Matcher);

impl Clone for Grammar {
    /// A clone shares nothing, so one reply cannot use up another's limits.
    fn clone(&self) -> Self {
        Self(self.0.deep_clone())
    }
}

impl Grammar {
    /// The grammar of what may follow `tokens` and then `text`, with which the prompt has begun the reply. It is `None`
    /// if no match begins that way.
    pub fn after_prefill(mut self, tokens: &[u32], text: &str) -> Result<Option<Self>> {
        let vocabulary = self.0.tok_env().map_err(explain)?;
        // The grammar sees only bytes, so these need not be the prompt's own tokens.
        let tokens = [tokens, &vocabulary.tok_trie().greedy_tokenize(text.as_bytes())].concat();
        let accepted = self.0.try_consume_tokens(&tokens).map_err(explain)?;
        Ok((accepted == tokens.len()).then_some(self))
    }

    /// The bit set of the tokens that may come next. If the grammar has failed, none may.
    pub(crate) fn mask(&mut self, vocab_size: usize) -> Vec<u32> {
        let mut mask = self.0.compute_mask_or_eos().map_or(Vec::new(), |mask| mask.as_slice().to_vec());
        mask.resize(vocab_size.div_ceil(32), 0);
        mask
    }

    /// A cheap copy. It shares this one's lexer, and so its cached states, its limits and its failure.
    pub(crate) fn fork(&self) -> Self {
        Self(self.0.clone())
    }

    /// Takes a token that the mask allowed, and returns whether nothing can follow it.
    pub(crate) fn accept(&mut self, token: u32) -> Result<bool> {
        // A prefill may be a whole match, after which the mask allows only stop tokens.
        let is_complete = self.0.is_stopped() && !self.0.is_error();
        if !is_complete {
            self.0.consume_token(token).map_err(explain)?;
        }
        Ok(self.0.is_stopped())
    }

    /// Why the grammar allows no token, if it ran into one of its limits.
    pub(crate) fn failure(&self) -> Option<Error> {
        self.0.get_error().map(explain)
    }
}

/// Puts an error of `llguidance` in terms of what the caller sent.
pub fn explain(error: impl ToString) -> Error {
    let message = error.to_string();
    let first = message.lines().next().unwrap_or_default();
    // It asserts that a grammar has fewer than 65,536 symbols.
    if first.starts_with("panic:") {
        return too_large();
    }
    let limits = ["too big", "Too many items", "Current row has", "too many states", "too many expressions", "fuel"];
    if limits.iter().any(|limit| first.contains(limit)) {
        return unusable(format!("it is too large or too complex for a grammar ({first}); simplify it"));
    }
    match message.lines().find_map(|line| line.strip_prefix("error:")) {
        Some(cause) => unusable(format!("{first}{cause}")),
        None if first.contains("NoExtensionBias") => unusable("nothing matches it"),
        None => unusable(first),
    }
}
