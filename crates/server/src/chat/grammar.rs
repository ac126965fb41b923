//! The grammar of a whole reply: reasoning, then tool calls or a formatted answer.

use rekindle_models::Tokenizer;
use serde_json::{Value, json};

use super::dialect::{CALL_CLOSE, CALL_OPEN, CallFormat, THINK_CLOSE, THINK_OPEN, Thinking, special_token};
use super::tools::{Function, Tools};
use crate::generation::{Keywords, json_rule};
use crate::wire::Object;

/// Llama 3 may start a call with this token.
const PYTHON_TAG: &str = "<|python_tag|>";

pub struct ReplyGrammar {
    pub lark: String,
    /// Whatever begins as a call is a valid one.
    pub enforces_calls: bool,
}

/// `answer` is the rule for a reply that calls no tool. There is no grammar if nothing asks for one.
pub fn reply_grammar(
    tools: &Tools,
    answer: Option<&str>,
    format: CallFormat,
    thinking: Thinking,
    tokenizer: &Tokenizer,
) -> Option<ReplyGrammar> {
    let strict = tools.callable.iter().any(|function| function.strict);
    if !tools.required && !strict && answer.is_none() {
        return None;
    }
    let marker = |text| special_token(tokenizer, text).map_or_else(|| literal(text), |id| format!("<[{id}]>"));
    // Any text, up to and including a marker.
    let until = |rule, text| {
        let lazy = if special_token(tokenizer, text).is_some() { "" } else { "[lazy]" };
        format!("{rule}{lazy}: TEXT {}", marker(text))
    };
    let mut rules = vec!["TEXT: /(?s:.*)/".to_owned()];

    let mut ways = Vec::new();
    if !tools.callable.is_empty() {
        let calls: Vec<String> = tools.callable.iter().map(|function| call_rule(function, format)).collect();
        rules.push(format!("json_call: {}", calls.join(" | ")));
    }
    let free_text = !tools.required && answer.is_none();
    match format {
        _ if tools.callable.is_empty() => {}
        CallFormat::Hermes => {
            rules.push(format!(r#"call: "\n" json_call "\n" {}"#, marker(CALL_CLOSE)));
            rules.push(until("lead", CALL_OPEN));
            let open = marker(CALL_OPEN);
            ways.push(match (free_text, tools.parallel) {
                (true, true) => "(lead call)* TEXT".to_owned(),
                (true, false) => "lead call | TEXT".to_owned(),
                (false, true) => format!(r#"{open} call ("\n" {open} call)*"#),
                (false, false) => format!("{open} call"),
            });
        }
        CallFormat::Llama => {
            let tag = special_token(tokenizer, PYTHON_TAG).map(|id| format!("<[{id}]>? ")).unwrap_or_default();
            ways.push(format!("{tag}json_call"));
            ways.extend(free_text.then(|| r"/\s*[^{\s](?s:.*)/".to_owned()));
        }
    }
    ways.extend(answer.filter(|_| !tools.required).map(str::to_owned));
    rules.push(format!("answer: {}", ways.join(" | ")));

    rules.push(until("thought", THINK_CLOSE));
    let open = marker(THINK_OPEN);
    // Free text would compete with the gap and a spelled-out marker for the same characters, and covers both anyway.
    let gap = if free_text { "" } else { r"/\n{1,2}/?" };
    let reasoning = match thinking {
        Thinking::Begun => format!("thought {gap}"),
        Thinking::Possible if !free_text || special_token(tokenizer, THINK_OPEN).is_some() => {
            format!("({open} thought {gap})?")
        }
        Thinking::Possible | Thinking::Never => String::new(),
    };
    rules.push(format!("start: {reasoning} answer"));

    // With no tag around it, a call looks like the start of any other JSON.
    let enforces_calls = tools.required || format == CallFormat::Hermes;
    Some(ReplyGrammar { lark: rules.join("\n"), enforces_calls })
}

fn call_rule(function: &Function, format: CallFormat) -> String {
    let keywords = if function.strict { Keywords::All } else { Keywords::Supported };
    format!(r#"{} {} "}}""#, literal(&format.head(&function.name)), json_rule(arguments_schema(function), keywords))
}

/// A tool takes the parameters that it lists and no others, unless its schema says more about that.
fn arguments_schema(function: &Function) -> Object {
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
    schema
}

fn literal(text: &str) -> String {
    json!(text).to_string()
}
