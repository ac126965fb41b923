//! How the reply to a chat request is constrained, and how it is split into reasoning, text and tool calls.

use rekindle_dialect::{CALL_CLOSE, CALL_OPEN, CallFormat, CallParser, Callable, Dialect};
use rekindle_engine::{Grammar, Model, ReasoningParser};
use rekindle_models::Marker;

use crate::error::blame;
use crate::grammar::ReplyGrammar;
use crate::prompt::ChatPrompt;
use crate::{Constraint, Error, Prepared, ReplyParser, Result};

/// The lowest bias that a request may have.
const BANNING_BIAS: f32 = -100.0;

pub(crate) fn plan(
    model: &Model,
    dialect: &Dialect,
    chat: ChatPrompt,
    constraint: Option<Constraint>,
    settings: rekindle_engine::Request,
) -> Result<Prepared> {
    let (tools, thinking, format) = (&chat.tools, chat.thinking, dialect.call_format());
    // OpenAI takes a format beside a forced call, for the turns in which the model answers.
    if let Some(constraint) = constraint.as_ref().filter(|it| tools.required && !it.is_output_format()) {
        let reason = "cannot stand beside a tool_choice that requires a call; send one constraint";
        return Err(Error::invalid(constraint.field, reason));
    }
    let reply = ReplyGrammar { tools, answer: constraint.as_ref().filter(|_| !tools.required), format, thinking };
    let names: Vec<String> = tools.callable.iter().map(|function| function.name.clone()).collect();
    let callable = (!names.is_empty()).then_some(Callable {
        format,
        names,
        parallel: tools.parallel,
        enforced: reply.enforces_calls(),
    });
    let begun_call = begun_call(&chat.begun_answer, format).filter(|_| callable.is_some() && reply.enforces_calls());
    let grammar = reply.is_needed().then(|| after_prefill(&reply, model, &chat.begun_answer, begun_call));
    let grammar_field = reply.field();
    let served_from = chat.prompt.served_from;
    let mut request = chat.prompt.request(settings);
    (request.grammar, request.continues_text) = (grammar.transpose()?, chat.continues);
    request.keep_special_tokens |= callable.is_some() && dialect.has_special_call_tags;
    if let Some(token) = dialect.other_call_token.filter(|_| callable.is_some()) {
        request.sampling.logit_bias.entry(token).or_insert(BANNING_BIAS);
    }
    let pieces = rekindle_dialect::ReplyParser::new(
        ReasoningParser::new(model.reasoning(), thinking),
        callable.map(|callable| CallParser::new(callable).within(begun_call.unwrap_or_default())),
    );
    Ok(Prepared { parser: ReplyParser::new(pieces, &request), request, grammar_field, served_from })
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
        Error::invalid("continue_final_message", reason)
    })
}
