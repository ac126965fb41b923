//! Joins, splits and orders messages for templates that take only some sequences of them.

use std::collections::HashMap;

use crate::message::{Message, Role};

/// Puts the results of a message's calls into the order of those calls, and before any system message among them. Most
/// templates show no ids, so only its place tells which call a result answers.
pub(crate) fn order_results(messages: &mut [Message]) {
    for turn in messages.chunk_by_mut(|_, next| matches!(next.role, Role::Tool | Role::System)) {
        let (reply, results) = turn.split_first_mut().expect("a chunk is not empty");
        let places: HashMap<&str, usize> = reply.tool_calls.iter().map(|call| call.id.as_str()).zip(0..).collect();
        // Clients that give all calls one id leave only the order to go by.
        let place = |result: &Message| {
            places.get(result.tool_call_id.as_deref()?).copied().filter(|_| places.len() == reply.tool_calls.len())
        };
        if !places.is_empty() {
            results.sort_by_key(|result| (result.role == Role::System, place(result).unwrap_or(usize::MAX)));
        }
    }
}

/// Mistral Nemo's template writes the system message into the user's last, but only while nothing follows that.
pub(crate) fn move_system_message_to_last_question(messages: &mut Vec<Message>) {
    let last_question = messages.iter().rposition(|message| message.role == Role::User);
    if let Some(question) = last_question.filter(|_| messages[0].role == Role::System) {
        let system = messages.remove(0).content;
        messages[question - 1].content.insert_str(0, &(system + "\n\n"));
    }
}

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

/// Agents send several messages of the user in a row, one straight after a call or a result, and replies that were cut
/// short before they had anything. Mistral's and Gemma 3's templates refuse all of these.
pub(crate) fn take_turns(messages: Vec<Message>) -> Vec<Message> {
    let (mut turns, count, mut is_answered) = (Vec::<Message>::new(), messages.len(), true);
    for (number, message) in (1..).zip(messages) {
        let role = message.role;
        match (role, turns.last_mut()) {
            (Role::Assistant, _) if message.is_empty() && number < count => continue,
            (Role::User, Some(last)) if last.role == Role::User => last.append("\n\n", &message.content),
            (Role::User, _) if !is_answered => turns.extend([Message::new(Role::Assistant, "OK."), message]),
            _ => {
                is_answered |= role == Role::Assistant && message.tool_calls.is_empty();
                turns.push(message);
            }
        }
        is_answered &= role != Role::User;
    }
    turns
}

/// Gives each call a message of its own, followed by its result. The templates of Llama 3 and gpt-oss take no more.
pub(crate) fn one_call_each(messages: Vec<Message>) -> Vec<Message> {
    let (mut split, mut messages) = (Vec::new(), messages.into_iter().peekable());
    while let Some(mut message) = messages.next() {
        let later = message.tool_calls.split_off(message.tool_calls.len().min(1));
        split.push(message);
        for call in later {
            let precedes = |next: &Message| next.role == Role::Tool && next.tool_call_id.as_ref() != Some(&call.id);
            split.extend(messages.next_if(precedes));
            split.push(Message { tool_calls: vec![call], ..Message::new(Role::Assistant, "") });
        }
    }
    split
}
