//! Tools, calls and results as text in messages, for a template that does not write them itself.

use std::mem::take;

use rekindle_models::ChatTemplate;
use serde_json::Value;

use crate::call_id::Spelling;
use crate::format::{CallFormat, Syntax};
use crate::message::{Call, Message, Role};

pub const INTRODUCTION: &str = "You can call these tools:";
pub const RESULT_OPEN: &str = "<tool_response>";
const RESULT_CLOSE: &str = "</tool_response>";
const INSTRUCTIONS: &str = r#"To call a tool, write its name and its arguments as JSON in this form:
<tool_call>
{"name": "TOOL", "arguments": {"PARAMETER": "VALUE"}}
</tool_call>
The result comes back in <tool_response> tags. If you need no tool, answer directly."#;

/// Moves each message's calls into its content, in a `format` of JSON or Python.
pub fn spell_out_calls(messages: &mut [Message], format: &CallFormat, template: &ChatTemplate) {
    let spelling = |call: &Call| Spelling::of_id(&call.id).unwrap_or_default();
    let write_call = |call: &Call| {
        let arguments = if format.syntax == Syntax::Python { call.keywords() } else { call.json() };
        if format.is_json_object() && spelling(call).has_name_last {
            return format!(r#"{{"arguments": {arguments}, "name": "{}"}}"#, call.name);
        }
        [format.before_name, &call.name, format.after_name, &arguments, format.after_arguments].concat()
    };
    let close = template.markup(&format.after_calls.concat());
    for message in messages {
        let calls = take(&mut message.tool_calls);
        let Some(first) = calls.first() else { continue };
        let open = format.other_open.filter(|_| spelling(first).has_other_open).unwrap_or(format.open);
        let open = template.markup(&[open, format.before_calls].concat());
        for block in calls.chunks(if format.separator.is_some() { calls.len() } else { 1 }) {
            let written = Vec::from_iter(block.iter().map(write_call)).join(format.separator.unwrap_or_default());
            message
                .append(spelling(&block[0]).gap.unwrap_or(format.between_blocks), &[&*open, &written, &close].concat());
        }
    }
}

/// Makes the results of tools the user's messages, in tags.
pub fn spell_out_results(messages: Vec<Message>, template: &ChatTemplate) -> Vec<Message> {
    let [open, close] = [RESULT_OPEN, RESULT_CLOSE].map(|tag| template.markup(tag));
    let mut spelled: Vec<Message> = Vec::new();
    let mut after_result = false;
    for mut message in messages {
        let is_result = message.role == Role::Tool;
        if is_result {
            message = Message::new(Role::User, format!("{open}\n{}\n{close}", message.content));
        }
        // Many templates insist that the user and the assistant take turns.
        match spelled.last_mut().filter(|_| after_result && message.role == Role::User) {
            Some(results) => results.append("\n", &message.content),
            None => spelled.push(message),
        }
        after_result = is_result;
    }
    spelled
}

/// Adds the tool prompt, if there are `tools`.
pub fn describe_tools(
    messages: &mut Vec<Message>,
    tools: &[Value],
    takes_system_message: bool,
    template: &ChatTemplate,
) {
    if tools.is_empty() {
        return;
    }
    let functions: String = tools.iter().map(|tool| format!("{}\n", tool["function"])).collect();
    let prompt = format!("{INTRODUCTION}\n<tools>\n{functions}</tools>\n\n{}", template.markup(INSTRUCTIONS));
    match messages.first_mut() {
        Some(first) if first.role == Role::System => first.append("\n\n", &prompt),
        Some(first) if !takes_system_message => first.content = format!("{prompt}\n\n{}", first.content),
        _ => messages.insert(0, Message::new(Role::System, prompt)),
    }
}
