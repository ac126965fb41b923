//! Replies that follow a grammar. Each kind of constraint is translated to Lark, which `llguidance` enforces.

mod budget;
mod builder;
mod compiler;
mod gbnf;
mod json;
mod lark;
mod lark_source;
mod regex;
mod structural_tag;

use llguidance::Matcher;

pub use self::builder::GrammarBuilder;
pub(crate) use self::compiler::Compiler;
use self::compiler::{Vocabulary, explain};
pub use self::json::JsonOptions;
use crate::{Error, Model, Result};

/// A compiled grammar at the start of a reply. Make one with [`Model::json_grammar`], [`Model::lark_grammar`] or a
/// [`GrammarBuilder`].
pub struct Grammar(Matcher);

impl Clone for Grammar {
    /// A clone shares nothing, so one reply cannot use up another's limits.
    fn clone(&self) -> Self {
        Self(self.0.deep_clone())
    }
}

impl Model {
    /// A grammar for JSON values that match `schema`. One that cannot be enforced whole is refused with the path at fault.
    pub fn json_grammar(&self, schema: serde_json::Value) -> Result<Grammar> {
        let mut builder = GrammarBuilder::new(self);
        let start = builder.json(&schema, &JsonOptions::default())?;
        builder.compile(&start)
    }

    /// A grammar in `llguidance`'s variant of Lark.
    pub fn lark_grammar(&self, source: String) -> Result<Grammar> {
        self.grammar_vocabulary()?.compile(source, Vec::new(), Default::default())
    }

    fn grammar_vocabulary(&self) -> Result<&Vocabulary> {
        self.grammars.get_or_init(|| Compiler::new(self)).vocabulary()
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

    /// Appends the bit set of the tokens that may come next, and returns its start. If the grammar has failed, none may.
    pub(crate) fn write_mask(&mut self, vocab_size: usize, masks: &mut Vec<u32>) -> usize {
        let start = masks.len();
        if let Ok(mask) = self.0.compute_mask_or_eos() {
            masks.extend_from_slice(mask.as_slice());
        }
        masks.resize(start + vocab_size.div_ceil(32), 0);
        start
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
