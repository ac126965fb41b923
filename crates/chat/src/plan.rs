//! How the reply to a chat request is constrained, where it stops, and how it is split into reasoning, text and calls.

use std::sync::Arc;

use rekindle_dialect::{Callable, Markers, Nesting};
use rekindle_engine::{Model, ReplyFormat, Request};
use rekindle_models::{Marker, ReasoningParser, Thinking};
use serde_json::json;

use crate::grammar::ReplyGrammar;
use crate::layout::Markup;
use crate::prompt::ChatPrompt;
use crate::{Constraint, Error, Prepared, ReplyParser, Result, SearchCost, prefill};

/// The lowest bias that a request may have.
const BANNING_BIAS: f32 = -100.0;

pub(crate) fn plan(
    model: &Model,
    ChatPrompt { prompt, tools, thinking, continues, begun_answer, quotes_calls }: ChatPrompt,
    constraint: Option<Constraint>,
    settings: Request,
) -> Result<Prepared> {
    // OpenAI takes a format beside a forced call, for the turns in which the model answers.
    if let Some(constraint) = constraint.as_ref().filter(|it| tools.required && !it.is_output_format()) {
        let reason = "cannot stand beside a tool_choice that requires a call; send one constraint";
        return Err(Error::invalid(constraint.field, reason));
    }
    let (dialect, served_from) = (model.dialect(), prompt.served_from);
    let mut request = prompt.request(settings);
    let (tokenizer, format, may_call) = (&model.tokenizer, dialect.call_format(), !tools.callable.is_empty());
    // A model that quotes a user's text or a tool's result must not thereby make a call, or open or close its reasoning.
    let plain_text = tokenizer.plain_text(&Vec::from_iter(request.text()));
    let marker = |spelling| Marker::new(spelling, tokenizer).in_reply_to(&plain_text, tokenizer);
    let markers = Markers::new(format.markers.iter().copied().filter(|_| may_call).map(marker));
    let other_open = format.other_open.filter(|_| !quotes_calls);
    // A grammar cannot tell where the answer starts in free text, and so could not check a call that stands there.
    let is_checkable = thinking == Thinking::Never || !tools.has_strict();
    let unmarked = dialect.may_omit_markers() && !quotes_calls && !continues && constraint.is_none() && is_checkable;
    let markup = Markup {
        calls: format,
        markers,
        unmarked,
        other_open,
        reasoning: model.reasoning().in_reply_to(&plain_text, tokenizer),
        thinking,
    };

    let reply =
        ReplyGrammar { tools: &tools, answer: constraint.as_ref().filter(|_| !tools.required), markup: &markup };
    let (enforced, grammar_field) = (reply.enforces_calls(), reply.field());
    let begun_call = prefill::begun_call(&begun_answer, format).filter(|_| may_call && enforced);
    request.grammar =
        reply.is_needed().then(|| prefill::rest_of(&reply, model, &begun_answer, begun_call)).transpose()?;
    request.continues_text = continues;
    if let Some(token) = dialect.other_call_token.filter(|_| may_call) {
        request.sampling.logit_bias.entry(token).or_insert(BANNING_BIAS);
    }
    let reasoning = ReasoningParser::new(markup.reasoning, thinking);
    let marker_tokens = markup.markers.tokens().chain(markup.reasoning.tokens()).collect();

    let schemas = tools.callable.iter().map(|tool| (tool.name.clone(), Arc::new(json!(tool.parameters))));
    let callable = Callable {
        format,
        markers: markup.markers,
        tools: schemas.collect(),
        parallel: tools.parallel,
        enforced,
        has_strict_tool: tools.has_strict(),
        other_open,
        unmarked,
    };
    let pieces = rekindle_dialect::ReplyParser::new(reasoning.clone(), may_call.then_some(callable))
        .within(begun_call.unwrap_or_default());
    request.format = Some(ReplyFormat {
        reasoning,
        markers: marker_tokens,
        end_of_turn: dialect.own_result_tag().filter(|_| may_call).map(marker),
        nesting: Nesting::default().after(&begun_answer, begun_call.is_some()),
        calls: may_call.then(|| pieces.clone()),
    });
    let custom_tools = tools.callable.into_iter().filter(|tool| tool.custom.is_some()).map(|tool| tool.name).collect();
    let parser = ReplyParser::new(pieces, custom_tools, &request);
    Ok(Prepared { request, parser, grammar_field, served_from, search: SearchCost::default() })
}
