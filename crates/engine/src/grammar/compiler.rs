//! Compiles Lark for one vocabulary.

use std::sync::Arc;
use std::thread;

use aho_corasick::{AhoCorasick, MatchKind};
use llguidance::api::{GrammarInit, GrammarWithLexer, ParserLimits, TopLevelGrammar};
use llguidance::toktrie::{ApproximateTokEnv, InferenceCapabilities, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Logger, Matcher, ParserFactory};
use rekindle_models::Tokenizer;

use super::budget::{too_large, unusable};
use super::matcher::{Grammar, explain};
use crate::Result;

/// `llguidance` recurses once for each rule or group inside another, and an overflow would end the process. So it gets a
/// stack in proportion to the grammar, of which only the pages that are used take memory.
const STACK_BYTES_PER_SOURCE_BYTE: usize = 4096;
const MIN_STACK_BYTES: usize = 8 << 20;
const MAX_STACK_BYTES: usize = 1 << 30;

/// The error is why a model can have no grammars.
pub(crate) struct Compiler(Result<Vocabulary, String>);

pub struct Vocabulary {
    factory: ParserFactory,
    special_ids: Vec<u32>,
    /// Finds the spellings of `special_ids`.
    special_spellings: AhoCorasick,
}

impl Compiler {
    pub fn new(tokenizer: &Tokenizer, vocab_size: usize, stop_tokens: &[u32]) -> Self {
        Self(Vocabulary::new(tokenizer, vocab_size as u32, stop_tokens))
    }

    pub fn vocabulary(&self) -> Result<&Vocabulary> {
        self.0.as_ref().map_err(unusable)
    }
}

impl Vocabulary {
    fn new(tokenizer: &Tokenizer, vocab_size: u32, stop_tokens: &[u32]) -> Result<Self, String> {
        let word = |token| {
            // A stop token that is not special, such as Qwen's `<|file_sep|>`, must not pass for text inside a string.
            let is_control = tokenizer.is_special(token) || stop_tokens.contains(&token);
            let marker: &[u8] = if is_control { &[TokTrie::SPECIAL_TOKEN_MARKER] } else { &[] };
            [marker, tokenizer.token_bytes(token)].concat()
        };
        let &stop_token = stop_tokens.first().ok_or("the model has no stop token")?;
        let words: Vec<Vec<u8>> = (0..vocab_size).map(word).collect();
        let trie = TokTrie::from(&TokRxInfo::new(vocab_size, stop_token), &words).with_eos_tokens(stop_tokens);
        let vocabulary: TokEnv = Arc::new(ApproximateTokEnv::new(trie));

        let is_spelled_special = |&token: &u32| tokenizer.is_special(token) && !tokenizer.token_bytes(token).is_empty();
        let special_ids: Vec<u32> = (0..vocab_size).filter(is_spelled_special).collect();
        let special_spellings = AhoCorasick::builder()
            .match_kind(MatchKind::LeftmostLongest)
            .build(special_ids.iter().map(|&token| tokenizer.token_bytes(token)))
            .map_err(|error| error.to_string())?;
        let factory = ParserFactory::new_simple(&vocabulary).map_err(|error| error.to_string())?;
        Ok(Self { factory, special_ids, special_spellings })
    }

    /// `source` may refer to the `subgrammars` as `@g0`, `@g1` and so on.
    pub fn compile(&self, source: String, subgrammars: Vec<String>, limits: ParserLimits) -> Result<Grammar> {
        let source_bytes = source.len() + subgrammars.iter().map(String::len).sum::<usize>();
        let stack_bytes = (source_bytes * STACK_BYTES_PER_SOURCE_BYTE).clamp(MIN_STACK_BYTES, MAX_STACK_BYTES);
        let mut grammar = TopLevelGrammar::from_lark(source);
        for (index, source) in subgrammars.into_iter().enumerate() {
            grammar
                .grammars
                .push(GrammarWithLexer { name: Some(format!("g{index}")), ..GrammarWithLexer::from_lark(source) });
        }
        let compile = || {
            // Its logs and long errors would repeat the reply's text.
            let (logger, limits) = (Logger::new(0, 0), ParserLimits { verbose_errors: false, ..limits });
            let (grammar, capabilities) = (GrammarInit::Serialized(grammar), InferenceCapabilities::default());
            let parser = self.factory.create_parser_from_init_ext(grammar, logger, capabilities, limits);
            let mut matcher = Matcher::new(Ok(parser.map_err(explain)?));
            // A grammar that allows no first token is refused now, before a stream has begun.
            matcher.compute_mask().map_err(explain)?;
            Ok(Grammar(matcher))
        };
        thread::scope(|scope| {
            let compiling = thread::Builder::new().stack_size(stack_bytes).spawn_scoped(scope, compile);
            let compiling =
                compiling.map_err(|error| unusable(format!("no thread could be started for it: {error}")))?;
            compiling.join().unwrap_or_else(|_| Err(too_large()))
        })
    }

    /// Splits `text` at the spellings of special tokens, into runs of text and the token after each, if any.
    pub fn split_at_special_tokens<'t>(&self, text: &'t str) -> Vec<(&'t str, Option<u32>)> {
        let (mut runs, mut start) = (Vec::new(), 0);
        for found in self.special_spellings.find_iter(text) {
            runs.push((&text[start..found.start()], Some(self.special_ids[found.pattern().as_usize()])));
            start = found.end();
        }
        runs.push((&text[start..], None));
        runs
    }
}
