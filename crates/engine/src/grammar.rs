//! Replies that follow a grammar, through `llguidance`.

use std::sync::Arc;

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};

use crate::{Error, Model, Result};

/// A compiled grammar at the start of a reply. Make one with [`Model::json_grammar`] or [`Model::lark_grammar`].
pub struct Grammar(Matcher);

impl Clone for Grammar {
    /// A clone shares nothing, so one reply cannot use up another's limits.
    fn clone(&self) -> Self {
        Self(self.0.deep_clone())
    }
}

impl Model {
    /// A grammar for JSON values that match `schema`.
    pub fn json_grammar(&self, schema: serde_json::Value) -> Result<Grammar> {
        self.grammars.get_or_init(|| Compiler::new(self)).compile(TopLevelGrammar::from_json_schema(schema))
    }

    /// A grammar in `llguidance`'s variant of Lark.
    pub fn lark_grammar(&self, source: String) -> Result<Grammar> {
        self.grammars.get_or_init(|| Compiler::new(self)).compile(TopLevelGrammar::from_lark(source))
    }
}

impl Grammar {
    /// Appends the bit set of the tokens that may come next, and returns its start. If the grammar has failed, none may.
    pub(crate) fn write_mask(&mut self, vocab_size: usize, masks: &mut Vec<u32>) -> usize {
        let start = masks.len();
        if let Ok(mask) = self.0.compute_mask() {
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
        self.0.consume_token(token).map_err(invalid)?;
        Ok(self.0.is_stopped())
    }

    /// Why the grammar allows no token, if it ran into one of its limits.
    pub(crate) fn failure(&self) -> Option<Error> {
        self.0.get_error().map(invalid)
    }
}

/// Compiles grammars for one vocabulary.
pub(crate) struct Compiler(Result<ParserFactory, String>);

impl Compiler {
    pub fn new(model: &Model) -> Self {
        let vocab_size = model.config.vocab_size as u32;
        let word = |token| {
            let marker: &[u8] = if model.tokenizer.is_special(token) { &[TokTrie::SPECIAL_TOKEN_MARKER] } else { &[] };
            [marker, model.tokenizer.token_bytes(token)].concat()
        };
        let Some(&stop_token) = model.stop_tokens.first() else {
            return Self(Err("the model has no stop token".to_owned()));
        };
        let words: Vec<Vec<u8>> = (0..vocab_size).map(word).collect();
        let trie = TokTrie::from(&TokRxInfo::new(vocab_size, stop_token), &words).with_eos_tokens(&model.stop_tokens);
        let vocabulary: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
        Self(ParserFactory::new_simple(&vocabulary).map_err(|error| error.to_string()).map(|mut factory| {
            // Its logs and long errors would repeat the reply's text.
            factory.quiet().limits_mut().verbose_errors = false;
            factory
        }))
    }

    pub fn compile(&self, grammar: TopLevelGrammar) -> Result<Grammar> {
        let parser = self.0.as_ref().map_err(invalid)?.create_parser(grammar).map_err(invalid)?;
        Ok(Grammar(Matcher::new(Ok(parser))))
    }
}

fn invalid(error: impl ToString) -> Error {
    let message = error.to_string();
    let first = message.lines().next().unwrap_or_default();
    // The place that it names is one in a grammar which the caller has never seen.
    let what = first.strip_prefix("at ").and_then(|rest| rest.split_once("): ")).map_or(first, |(_, what)| what);
    let reason = match message.lines().find_map(|line| line.strip_prefix("error:")) {
        Some(cause) => format!("{what}{cause}"),
        None if what.contains("coerce_one_of") => "the branches of a oneOf may overlap; use anyOf".to_owned(),
        None if what.contains("NoExtensionBias") => "nothing matches it".to_owned(),
        None => what.to_owned(),
    };
    Error::invalid("grammar", format!("cannot be used: {reason}"))
}
