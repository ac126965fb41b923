//! Turns items into the conversation layer's messages.

use rekindle_chat::{Call, Message, Role, drop_begun_call, move_prefill_to_reasoning};
use rekindle_engine::Model;

use crate::responses::{Item, ItemKind, ItemRole, Prefill};

/// `instructions` become a system message before the items.
pub fn to_messages(instructions: Option<&str>, items: &[&Item], model: &Model) -> Vec<Message> {
    let instructions = instructions.filter(|text| !text.is_empty());
    let mut messages = Vec::from_iter(instructions.map(|text| Message::new(Role::System, text)));
    for Item { kind, text, follows, .. } in items {
        if *follows == Some(Prefill::Reasoning) {
            move_prefill_to_reasoning(assistant_message(&mut messages), model);
        }
        match kind {
            ItemKind::Message(ItemRole::System | ItemRole::Developer) => {
                messages.push(Message::new(Role::System, text))
            }
            ItemKind::Message(ItemRole::User) => messages.push(Message::new(Role::User, text)),
            ItemKind::Message(ItemRole::Assistant) if follows.is_some() => {
                assistant_message(&mut messages).content.push_str(text)
            }
            ItemKind::Reasoning if follows.is_some() => {
                assistant_message(&mut messages).reasoning.get_or_insert_default().push_str(text)
            }
            ItemKind::Message(ItemRole::Assistant) => append(&mut assistant_message(&mut messages).content, text),
            // Another server's reasoning, which only that server can read.
            ItemKind::Reasoning if text.is_empty() => {}
            ItemKind::Reasoning => append(assistant_message(&mut messages).reasoning.get_or_insert_default(), text),
            ItemKind::Call { call_id, tool, is_custom } => {
                let name = tool.flattened();
                let call = if *is_custom { Call::custom(call_id, name, text) } else { Call::new(call_id, name, text) };
                let message = assistant_message(&mut messages);
                if *follows == Some(Prefill::Answer) {
                    drop_begun_call(message, model);
                }
                message.tool_calls.push(call);
            }
            ItemKind::CallOutput { call_id, .. } => messages.push(Message::tool_result(call_id, text)),
            ItemKind::AdditionalTools(_) => {}
        }
    }
    messages
}

/// The message that the assistant's next item belongs to. Adjacent reasoning, text and calls were one reply.
fn assistant_message(messages: &mut Vec<Message>) -> &mut Message {
    if messages.last().is_none_or(|last| last.role != Role::Assistant) {
        messages.push(Message::new(Role::Assistant, ""));
    }
    messages.last_mut().expect("a message was pushed if there was none")
}

fn append(text: &mut String, more: &str) {
    if !text.is_empty() && !more.is_empty() {
        text.push('\n');
    }
    text.push_str(more);
}
