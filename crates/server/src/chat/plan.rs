//! How the reply to a chat request is constrained, and how it is split into reasoning, content and tool calls.

use rekindle_engine::{Grammar, Model, ReasoningParser};
use rekindle_models::Marker;

use super::call_format::{CALL_CLOSE, CALL_OPEN, CallFormat};
use super::dialect::Dialect;
use super::grammar::ReplyGrammar;
use super::parser::{CallParser, ReplyParser};
use super::prompt::Chat;
use crate::body::JsonBody;
use crate::error::{ApiError, Result};
use crate::generation::{Constraint, blame};

pub struct ReplyPlan {
    pub grammar: Option<Grammar>,
    /// The request field to name if the grammar fails during the reply.
    pub grammar_field: &'static str,
    pub parser: ReplyParser,
    /// The parser looks for markers that are special tokens, so the engine must keep those in the text.
    pub needs_special_tokens: bool,
    /// A token that the reply should not have, because it starts a call in a format that the parser cannot read.
    pub unwanted_token: Option<u32>,
}

impl ReplyPlan {
    pub fn read(body: &JsonBody, model: &Model, dialect: &Dialect, chat: &Chat) -> Result<Self> {
        let (tools, thinking, format) = (&chat.tools, chat.thinking, dialect.call_format());
        let constraint = Constraint::read(body)?;
        // OpenAI takes a `response_format` beside a forced call, for the turns in which the model answers.
        if let Some(constraint) = constraint.as_ref().filter(|it| tools.required && it.field != "response_format") {
            let reason = "cannot stand beside a tool_choice that requires a call; send one constraint";
            return Err(ApiError::invalid(constraint.field, reason));
        }
        let reply = ReplyGrammar { tools, answer: constraint.as_ref().filter(|_| !tools.required), format, thinking };
        let callable = tools.callable(format, reply.enforces_calls());
        let begun_call =
            begun_call(&chat.begun_answer, format).filter(|_| callable.is_some() && reply.enforces_calls());
        let grammar = reply.is_needed().then(|| after_prefill(&reply, model, &chat.begun_answer, begun_call));
        Ok(Self {
            grammar: grammar.transpose()?,
            grammar_field: reply.field(),
            needs_special_tokens: callable.is_some() && dialect.has_special_call_tags,
            unwanted_token: dialect.other_call_token.filter(|_| callable.is_some()),
            parser: ReplyParser::new(
                ReasoningParser::new(model.reasoning(), thinking),
                callable.map(|callable| CallParser::new(callable).within(begun_call.unwrap_or_default())),
            ),
        })
    }
}

/// The end of a prefill, from the start of a tool call that it leaves open.
fn begun_call(prefill: &str, format: CallFormat) -> Option<&str> {
    match format {
        CallFormat::Hermes => Some(&prefill[prefill.rfind(CALL_OPEN)?..]).filter(|call| !call.contains(CALL_CLOSE)),
        CallFormat::Llama => Some(prefill.trim_start()).filter(|call| call.starts_with('{')),
    }
}

/// The grammar of the rest of a reply, so that it matches together with what the client wrote of it.
fn after_prefill(reply: &ReplyGrammar, model: &Model, prefill: &str, begun_call: Option<&str>) -> Result<Grammar> {
    let opening = Marker::new(CALL_OPEN, &model.tokenizer).special_token;
    let (token, text, field) = match begun_call {
        Some(call) => match call.strip_prefix(CALL_OPEN).filter(|_| opening.is_some()) {
            Some(rest) => (opening, rest, "tools"),
            None => (None, call, "tools"),
        },
        None if reply.answer.is_some() => (None, prefill, reply.field()),
        // Where the reply is a whole call or none, it is none once it has begun as prose.
        None if reply.format == CallFormat::Llama && !reply.tools.required => (None, prefill, "tools"),
        // Prose may stand before a tagged call.
        None => (None, "", "tools"),
    };
    let grammar = reply.compile(model)?.after_prefill(token.as_slice(), text).map_err(|error| blame(error, field))?;
    grammar.ok_or_else(|| {
        let reason = format!("goes on from a message that is not the start of any reply that {field} allows");
        ApiError::invalid("continue_final_message", reason)
    })
}
