//! Puts one grammar together from constraints of any kinds.

use serde_json::Value;

use super::budget::unusable;
use super::context_free::Root;
use super::lark::Lark;
use super::regex::{Regex, Solver, Spelling};
use super::{ArgumentSyntax, Grammar, JsonOptions, context_free, gbnf, lark_source};
use crate::{Model, Result};

/// The longest GBNF or Lark source.
const MAX_SOURCE_BYTES: usize = 1 << 19;

/// Each constraint becomes a named piece of a Lark grammar, which the caller's own rules may refer to. All pieces share
/// one bound on time and memory.
pub struct GrammarBuilder<'a> {
    pub(super) model: &'a Model,
    pub(super) lark: Lark,
}

impl<'a> GrammarBuilder<'a> {
    pub fn new(model: &'a Model) -> Self {
        Self { model, lark: Lark::default() }
    }

    /// JSON values that match `schema`.
    pub fn json(&mut self, schema: &Value, options: &JsonOptions) -> Result<String> {
        self.lark.json(schema, options)
    }

    /// A tool's arguments that match `schema`, which is an object's. They may be empty in Python and in tags.
    pub fn arguments(&mut self, schema: &Value, options: &JsonOptions, syntax: ArgumentSyntax) -> Result<String> {
        self.lark.arguments(schema, options, syntax)
    }

    /// Texts that match `pattern` from their start to their end.
    pub fn regex(&mut self, pattern: &str) -> Result<String> {
        let regex = self.parse_regex(pattern)?;
        self.lark.regex(&regex, Spelling::Raw)
    }

    /// Exactly one of `choices`.
    pub fn choice(&mut self, choices: &[String]) -> Result<String> {
        if choices.is_empty() {
            return Err(unusable("it must have at least one choice"));
        }
        self.lark.budget.spend(choices.iter().map(|choice| 1 + choice.len() / 4).sum())?;
        self.lark.regex(&Regex::any_of(choices.iter().map(Regex::literal)), Spelling::Raw)
    }

    /// A context-free grammar: GBNF if its first rule has `::=`, and otherwise Lark.
    pub fn grammar(&mut self, source: &str) -> Result<String> {
        check_length(source)?;
        if gbnf::is_gbnf(source) {
            let rules = gbnf::parse(source, &self.model.tokenizer, &mut self.lark.budget)?;
            let (Root::Terminal(name) | Root::Rule(name)) =
                context_free::define(&rules, Spelling::Raw, &mut self.lark)?;
            return Ok(name);
        }
        lark_source::check(source)?;
        self.lark.subgrammar(source)
    }

    /// Adds a Lark rule of the caller's. The builder's own names are `r` or `T` and a number.
    pub fn define(&mut self, name: &str, body: &str) -> Result<()> {
        self.lark.define(name, body)
    }

    /// `start` is the Lark expression for a whole reply.
    pub fn compile(mut self, start: &str) -> Result<Grammar> {
        self.lark.define("start", start)?;
        let limits = self.lark.limits();
        self.model.grammar_vocabulary()?.compile(self.lark.text, self.lark.subgrammars, limits)
    }

    pub(super) fn parse_regex(&mut self, pattern: &str) -> Result<Regex> {
        self.lark.budget.spend(pattern.len())?;
        let regex = Regex::full_match(pattern).map_err(unusable)?;
        match Solver::default().is_empty(&regex, &mut self.lark.budget)? {
            Some(false) => Ok(regex),
            Some(true) => Err(unusable("nothing matches it")),
            None => Err(unusable("its look-aheads are too complex to enforce")),
        }
    }
}

pub(super) fn check_length(source: &str) -> Result<()> {
    if source.len() > MAX_SOURCE_BYTES { Err(unusable(format!("it is over {MAX_SOURCE_BYTES} bytes"))) } else { Ok(()) }
}
