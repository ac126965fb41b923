//! Reorders nothing, but joins and splits messages for templates that take only some sequences of them.

use crate::message::{Message, Role};

/// Joins the system messages at the start. A later one stays in its place, as part of the message before it: a turn of
/// the user's own would make Qwen's templates drop the reasoning before it, and so miss the cache.
pub(crate) fn fold_system_messages(messages: Vec<Message>) -> Vec<Message> {
    let mut folded: Vec<Message> = Vec::new();
    let mut awaits_user = false;
    for message in messages {
        let role = message.role;
        match (folded.last_mut(), role) {
            (Some(last), Role::System) if last.role != Role::Assistant => last.append("\n\n", &message.content),
            (Some(last), Role::User) if awaits_user => last.append("\n\n", &message.content),
            (Some(_), Role::System) => {
                folded.push(Message { role: Role::User, ..message });
                awaits_user = true;
            }
            _ => folded.push(message),
        }
        awaits_user &= role == Role::System;
    }
    folded
}

/// Agents send several messages of the user in a row, and one straight after a tool's result. Mistral's and Gemma 3's
/// templates refuse both.
pub(crate) fn take_turns(messages: Vec<Message>) -> Vec<Message> {
    let mut turns: Vec<Message> = Vec::new();
    for message in messages {
        let speaker = turns.iter().rev().map(|turn| turn.role).find(|&role| role != Role::System);
        match (turns.last_mut().filter(|_| message.role == Role::User), speaker) {
            (Some(last), _) if last.role == Role::User => last.append("\n\n", &message.content),
            (Some(_), Some(Role::User | Role::Tool)) => turns.extend([Message::new(Role::Assistant, "OK."), message]),
            _ => turns.push(message),
        }
    }
    turns
}

/// Gives each call a message of its own, followed by its result. The templates of Llama 3 and gpt-oss take no more.
pub(crate) fn one_call_each(messages: Vec<Message>) -> Vec<Message> {
    let (mut split, mut messages) = (Vec::new(), messages.into_iter().peekable());
    while let Some(mut message) = messages.next() {
        if message.tool_calls.len() < 2 {
            split.push(message);
            continue;
        }
        let mut results = Vec::from_iter(std::iter::from_fn(|| messages.next_if(|next| next.role == Role::Tool)));
        let calls = std::mem::take(&mut message.tool_calls);
        let mut first = Some(message);
        for call in calls {
            let answers = |result: &Message| result.tool_call_id.as_ref().is_none_or(|id| *id == call.id);
            let result = results.iter().position(answers).map(|index| results.remove(index));
            let reply = first.take().unwrap_or_else(|| Message::new(Role::Assistant, ""));
            split.extend([Message { tool_calls: vec![call], ..reply }].into_iter().chain(result));
        }
        split.append(&mut results);
    }
    split
}
