//! Tools as plain text, for a model whose template ignores them or writes calls in an unknown format.

use std::mem::take;

use rekindle_models::python_json;
use serde_json::Value;

use super::call_format::{CALL_CLOSE, CALL_OPEN, CallFormat};
use super::message::{Message, Role};

const INTRODUCTION: &str = "You can call these tools:";
const INSTRUCTIONS: &str = r#"To call a tool, write its name and its arguments as JSON in this form:
<tool_call>
{"name": "TOOL", "arguments": {"PARAMETER": "VALUE"}}
</tool_call>
The result comes back in <tool_response> tags. If you need no tool, answer directly."#;

/// Rewrites a conversation so that it has only system, user and assistant messages, and all of it in their content.
/// With `keep_results`, the results of tools stay messages of their own role.
pub fn spell_out_calls(
    messages: Vec<Message>,
    write_arguments: fn(&Value) -> String,
    keep_results: bool,
) -> Vec<Message> {
    let mut spelled: Vec<Message> = Vec::new();
    let mut after_result = false;
    for mut message in messages {
        for call in take(&mut message.tool_calls) {
            let (head, arguments) = (
                CallFormat::Hermes.head(&call.name),
                write_arguments(&serde_json::from_str(&call.arguments).unwrap_or(call.arguments.into())),
            );
            append(&mut message.content, "\n", &format!("{CALL_OPEN}\n{head}{arguments}}}\n{CALL_CLOSE}"));
        }
        let is_result = message.role == Role::Tool && !keep_results;
        if is_result {
            message = Message { content: tagged_result(&message.content), ..Message::default() };
        }
        // Many templates insist that the user and the assistant take turns.
        match spelled.last_mut().filter(|_| after_result && message.role == Role::User) {
            Some(results) => append(&mut results.content, "\n", &message.content),
            None => spelled.push(message),
        }
        after_result = is_result;
    }
    spelled
}

pub fn tagged_result(result: &str) -> String {
    format!("<tool_response>\n{result}\n</tool_response>")
}

/// A call's arguments with the spacing that models write them in.
pub fn as_trained(arguments: &Value) -> String {
    python_json(arguments, [", ", ": "], false)
}

/// Adds the tool prompt, if there are `tools`.
pub fn describe_tools(mut messages: Vec<Message>, tools: &[Value], takes_system_message: bool) -> Vec<Message> {
    if tools.is_empty() {
        return messages;
    }
    let functions: String = tools.iter().map(|tool| format!("{}\n", tool["function"])).collect();
    let mut prompt = format!("{INTRODUCTION}\n<tools>\n{functions}</tools>\n\n{INSTRUCTIONS}");
    match messages.first_mut() {
        Some(first) if first.role == Role::System => append(&mut first.content, "\n\n", &prompt),
        Some(first) if !takes_system_message => {
            append(&mut prompt, "\n\n", &first.content);
            first.content = prompt;
        }
        _ => messages.insert(0, Message { role: Role::System, content: prompt, ..Message::default() }),
    }
    messages
}

fn append(text: &mut String, separator: &str, more: &str) {
    if !text.is_empty() {
        text.push_str(separator);
    }
    text.push_str(more);
}
