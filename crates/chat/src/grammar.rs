//! The grammar of a whole reply: reasoning, then tool calls or a constrained answer.

use rekindle_dialect::{CALL_CLOSE, CALL_OPEN, CallFormat};
use rekindle_engine::{Error, Grammar, GrammarBuilder, JsonOptions, Model};
use rekindle_models::{ChatTemplate, Harmony, Marker, ReasoningFormat, Tags, Thinking};
use serde_json::{Value, json};

use crate::error::blame;
use crate::tools::{Function, Tools};
use crate::{Constraint, Result};

/// Llama 3 may start a call with this token.
const PYTHON_TAG: &str = "<|python_tag|>";
/// Each attempt may use up the builder's whole budget.
const MAX_ATTEMPTS: usize = 3;

pub struct ReplyGrammar<'a> {
    pub tools: &'a Tools,
    /// What a reply that calls no tool must match.
    pub answer: Option<&'a Constraint>,
    pub format: CallFormat,
    pub thinking: Thinking,
}

/// Why an attempt to compile the grammar failed.
enum Failure {
    Refused(crate::Error),
    /// The schema of the tool at this index, which is not strict, cannot be enforced even in part.
    LooseTool(usize),
    /// No one part is at fault.
    Whole(Error),
}

impl ReplyGrammar<'_> {
    pub fn is_needed(&self) -> bool {
        self.tools.required || self.answer.is_some() || self.tools.callable.iter().any(|function| function.strict)
    }

    /// Whether whatever begins as a call is a valid one.
    pub fn enforces_calls(&self) -> bool {
        // With no tag around it, a call looks like the start of any other JSON.
        self.is_needed() && (self.tools.required || self.format == CallFormat::Hermes)
    }

    /// The request field to name if the grammar fails.
    pub fn field(&self) -> &'static str {
        self.answer.map_or("tools", |answer| answer.field)
    }

    /// A tool that is not strict never fails a request: if its schema is too much, its arguments are any object.
    pub fn compile(&self, model: &Model) -> Result<Grammar> {
        let strict: Vec<bool> = self.tools.callable.iter().map(|function| function.strict).collect();
        let (mut enforced, mut attempts) = (vec![true; strict.len()], 0);
        loop {
            attempts += 1;
            match self.attempt(model, &enforced) {
                Ok(grammar) => return Ok(grammar),
                Err(Failure::Refused(error)) => return Err(error),
                Err(Failure::LooseTool(index)) if attempts < MAX_ATTEMPTS - 1 => enforced[index] = false,
                Err(Failure::Whole(error)) if enforced == strict => return Err(blame(error, self.field())),
                Err(Failure::LooseTool(_) | Failure::Whole(_)) => enforced.clone_from(&strict),
            }
        }
    }

    /// `enforced` says, for each tool, whether its arguments are held to its schema.
    fn attempt(&self, model: &Model, enforced: &[bool]) -> Result<Grammar, Failure> {
        let mut builder = GrammarBuilder::new(model);
        let answer = self.answer.map(|answer| answer.add_to(&mut builder)).transpose().map_err(Failure::Refused)?;
        let calls = self.calls(&mut builder, enforced)?;
        let (rules, start) = self.rules(&calls, answer, model);
        rules.iter().try_for_each(|(name, body)| builder.define(name, body)).map_err(Failure::Whole)?;
        builder.compile(&start).map_err(Failure::Whole)
    }

    /// The Lark expression for the JSON of a call to each tool.
    fn calls(&self, builder: &mut GrammarBuilder, enforced: &[bool]) -> Result<Vec<String>, Failure> {
        let mut functions: Vec<(usize, &Function)> = self.tools.callable.iter().enumerate().collect();
        // The strict tools have the first claim on the budget.
        functions.sort_by_key(|(_, function)| !function.strict);
        let call = |(index, function): (usize, &Function)| {
            let schema = if enforced[index] { arguments_schema(function) } else { json!({"type": "object"}) };
            let options = JsonOptions { lenient: !function.strict, any_order: !function.strict, ..Default::default() };
            match builder.json(&schema, &options) {
                Ok(arguments) => Ok(format!(r#"{} {arguments} "}}""#, literal(&self.format.head(&function.name)))),
                Err(Error::Invalid { reason, .. }) if function.strict => {
                    Err(Failure::Refused(crate::Error::StrictTool { name: function.name.clone(), reason }))
                }
                Err(_) if enforced[index] => Err(Failure::LooseTool(index)),
                Err(error) => Err(Failure::Whole(error)),
            }
        };
        functions.into_iter().map(call).collect()
    }

    /// The rules around the `calls` and the `answer`, and the expression for a whole reply.
    fn rules(&self, calls: &[String], answer: Option<String>, model: &Model) -> (Vec<(String, String)>, String) {
        let marker = |spelling| Marker::new(spelling, &model.tokenizer);
        let mut rules = vec![("TEXT".to_owned(), "/(?s:.*)/".to_owned())];

        let free_text = !self.tools.required && answer.is_none();
        let mut ways = Vec::from_iter(answer);
        if !calls.is_empty() {
            rules.push(("json_call".to_owned(), calls.join(" | ")));
        }
        match self.format {
            _ if calls.is_empty() => {}
            CallFormat::Hermes => {
                rules.push(("call".to_owned(), format!(r#""\n" json_call "\n" {}"#, expression(marker(CALL_CLOSE)))));
                rules.push(text_until("lead", marker(CALL_OPEN)));
                let open = expression(marker(CALL_OPEN));
                ways.push(match (free_text, self.tools.parallel) {
                    (true, true) => "(lead call)* TEXT".to_owned(),
                    (true, false) => "lead call | TEXT".to_owned(),
                    (false, true) => format!(r#"{open} call ("\n" {open} call)*"#),
                    (false, false) => format!("{open} call"),
                });
            }
            CallFormat::Llama => {
                let tag = marker(PYTHON_TAG).special_token.map(|id| format!("<[{id}]>? ")).unwrap_or_default();
                ways.push(format!("{tag}json_call"));
                ways.extend(free_text.then(|| r"/\s*[^{\s](?s:.*)/".to_owned()));
            }
        }

        let reasoning = self.reasoning(model, free_text, &mut rules);
        (rules, format!("{reasoning} ({})", ways.join(" | ")))
    }

    /// The expression for all that precedes the answer, whose `rules` it adds. Reasoning is never constrained.
    fn reasoning(&self, model: &Model, free_text: bool, rules: &mut Vec<(String, String)>) -> String {
        let expects_reasoning = model.chat_template().is_ok_and(ChatTemplate::expects_reasoning);
        match model.reasoning() {
            _ if self.thinking == Thinking::Never => String::new(),
            // A model that does not reason would use the block to escape the constraint.
            _ if self.thinking == Thinking::Possible && !expects_reasoning && !free_text => String::new(),
            ReasoningFormat::None => String::new(),
            ReasoningFormat::Tags(Tags { open, close, .. }) => {
                rules.push(text_until("thought", close));
                // Free text would compete with the gap and a spelled-out marker for the same characters, and covers
                // both anyway.
                let gap = if free_text { "" } else { r"/\n{1,2}/?" };
                match self.thinking {
                    Thinking::Possible if free_text && open.special_token.is_none() => String::new(),
                    Thinking::Possible => format!("({} thought {gap})?", expression(open)),
                    _ => format!("thought {gap}"),
                }
            }
            ReasoningFormat::Harmony(Harmony { start, channel, message, end, .. }) => {
                rules.push(text_until("thought", end));
                let [start, channel, message] = [start, channel, message].map(expression);
                format!(r#"{channel} ("analysis" {message} thought {start} "assistant" {channel})? "final" {message}"#)
            }
        }
    }
}

fn expression(marker: Marker) -> String {
    marker.special_token.map_or_else(|| literal(marker.spelling), |id| format!("<[{id}]>"))
}

/// The rule `name` for any text, up to and including `marker`.
fn text_until(name: &str, marker: Marker) -> (String, String) {
    let lazy = if marker.special_token.is_some() { "" } else { "[lazy]" };
    (format!("{name}{lazy}"), format!("TEXT {}", expression(marker)))
}

/// A tool takes the parameters that it lists and no others, unless its schema says more about that.
fn arguments_schema(function: &Function) -> Value {
    let mut schema = function.parameters.clone().unwrap_or_default();
    let properties = schema.get("properties").and_then(Value::as_object);
    let is_listed =
        |name: &Value| properties.zip(name.as_str()).is_some_and(|(listed, name)| listed.contains_key(name));
    let lists_all = schema.get("required").and_then(Value::as_array).into_iter().flatten().all(is_listed)
        && ["$ref", "allOf", "anyOf", "oneOf", "minProperties"].iter().all(|&keyword| !schema.contains_key(keyword));
    if lists_all && (properties.is_some() || schema.is_empty()) {
        schema.entry("additionalProperties").or_insert(json!(false));
    }
    schema.insert("type".into(), json!("object"));
    schema.into()
}

fn literal(text: &str) -> String {
    json!(text).to_string()
}
