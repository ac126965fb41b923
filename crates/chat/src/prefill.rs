//! A reply that goes on from text that the client wrote.

use std::mem::take;

use rekindle_dialect::{CallFormat, Message};
use rekindle_engine::{Grammar, Model};
use rekindle_models::{ReasoningFormat, Tags, Thinking};

use crate::error::blame;
use crate::grammar::ReplyGrammar;
use crate::{Error, Result};

/// Whether `prefill` has reasoning of its own. Templates would drop that, or put an empty block before it.
pub(crate) fn has_reasoning(format: ReasoningFormat, prefill: &str) -> bool {
    let ReasoningFormat::Tags(Tags { open, close, .. }) = format else { return false };
    prefill.trim_start().starts_with(open.spelling) || prefill.contains(close.spelling)
}

/// What must be added of such a `prefill` to a prompt after which the reply would start with `thinking`.
pub(crate) fn after_prompt(format: ReasoningFormat, thinking: Thinking, prefill: &str) -> &str {
    match (format, thinking) {
        // The prompt has the opening tag already.
        (ReasoningFormat::Tags(Tags { open, .. }), Thinking::Begun) => {
            prefill.trim_start().strip_prefix(open.spelling).map_or(prefill, str::trim_start)
        }
        _ => prefill,
    }
}

/// Whether a reply that would start with `thinking` reasons after `prefill`, and the part of that which is its answer.
pub(crate) fn split(format: ReasoningFormat, thinking: Thinking, prefill: &str) -> (Thinking, &str) {
    if prefill.trim().is_empty() {
        return (thinking, "");
    }
    let ReasoningFormat::Tags(Tags { open, close, .. }) = format else { return (Thinking::Never, prefill) };
    match (prefill.split_once(close.spelling), prefill.trim_start().strip_prefix(open.spelling)) {
        (Some((_, answer)), thought) if thought.is_some() || thinking == Thinking::Begun => {
            (Thinking::Never, answer.trim_start())
        }
        (_, Some(thought)) if thought.trim().is_empty() => (Thinking::Begun, ""),
        (_, Some(_)) => (Thinking::Continued, ""),
        _ => (Thinking::Never, prefill),
    }
}

/// The end of a prefill, from the start of a tool call that it leaves open.
pub(crate) fn begun_call<'a>(prefill: &'a str, format: &CallFormat) -> Option<&'a str> {
    if format.open.is_empty() {
        return Some(prefill.trim_start()).filter(|call| call.starts_with('{'));
    }
    let is_closed =
        |call: &str| format.after_calls.last().is_some_and(|last| format.markers.contains(last) && call.contains(last));
    Some(&prefill[prefill.rfind(format.open)?..]).filter(|call| !is_closed(call))
}

/// Makes `message`, a prefill, ready to be followed by its reply, if it ended inside the reasoning.
pub fn move_prefill_to_reasoning(message: &mut Message, model: &Model) {
    let prefill = take(&mut message.content);
    let thought = after_prompt(model.reasoning(), Thinking::Begun, &prefill);
    message.reasoning.get_or_insert_default().push_str(thought);
}

/// Makes `message`, a prefill, ready to be followed by a call. If it began that call, the reply has reported it whole.
pub fn drop_begun_call(message: &mut Message, model: &Model) {
    if let Some(call) = begun_call(&message.content, model.dialect().call_format()) {
        let before = message.content[..message.content.len() - call.len()].trim_end();
        message.content.truncate(before.len());
    }
}

/// The grammar of the rest of a reply, so that it matches together with what the client wrote of it.
pub(crate) fn rest_of(reply: &ReplyGrammar, model: &Model, prefill: &str, begun_call: Option<&str>) -> Result<Grammar> {
    let open = reply.markup.calls.open;
    let (token, text, field) = match (begun_call, reply.markup.markers.token(open)) {
        (Some(call), Some(token)) => (Some(token), &call[open.len()..], "tools"),
        (Some(call), None) => (None, call, "tools"),
        _ if reply.answer.is_some() => (None, prefill, reply.field()),
        // Where the reply is a whole call or none, it is none once it has begun as prose.
        _ if open.is_empty() && !reply.tools.required => (None, prefill, "tools"),
        // Prose may stand before a marked call.
        _ => (None, "", "tools"),
    };
    let grammar = reply.compile(model)?.after_prefill(token.as_slice(), text).map_err(|error| blame(error, field))?;
    grammar.ok_or_else(|| {
        let reason = format!("goes on from a message that is not the start of any reply that {field} allows");
        Error::invalid("continue_final_message", reason)
    })
}
