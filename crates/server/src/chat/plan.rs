//! How the reply to a chat request is constrained, and how it is split into reasoning, content and tool calls.

use rekindle_engine::{Grammar, Model};

use super::dialect::Dialect;
use super::grammar::reply_grammar;
use super::parser::{CallParser, ReplyParser};
use super::prompt::Chat;
use crate::body::JsonBody;
use crate::error::{ApiError, Result};
use crate::generation::Constraint;

pub struct ReplyPlan {
    pub grammar: Option<Grammar>,
    /// The request field to name if the grammar fails during the reply.
    pub grammar_field: &'static str,
    pub parser: ReplyParser,
    /// The parser looks for markers that are special tokens, so the engine must keep those in the text.
    pub needs_special_tokens: bool,
}

impl ReplyPlan {
    pub fn read(body: &JsonBody, model: &Model, dialect: &Dialect, chat: &Chat) -> Result<Self> {
        let (tools, thinking, format) = (&chat.tools, chat.thinking, dialect.call_format());
        let answer = body.parse::<Constraint>()?.rule()?;
        let grammar_field = if tools.required || answer.is_none() { "tools" } else { "response_format" };
        let grammar = reply_grammar(tools, answer.as_deref(), format, thinking, &model.tokenizer);
        let callable = tools.callable(format, grammar.as_ref().is_some_and(|grammar| grammar.enforces_calls));
        let grammar = grammar.map(|grammar| model.lark_grammar(grammar.lark)).transpose();
        Ok(Self {
            grammar: grammar.map_err(|error| ApiError::from_engine(error, "messages", grammar_field))?,
            grammar_field,
            needs_special_tokens: dialect.has_special_markers(callable.is_some(), thinking),
            parser: ReplyParser::new(thinking, callable.map(CallParser::new)),
        })
    }
}
