//! The turns of a conversation about files that are searched.

use rekindle_dialect::{Message, Role};
use rekindle_handoff::Source;

use super::NOTHING_FOUND;
use crate::request::checked_messages;
use crate::{Error, Result};

/// Earlier turns stand after the leading section, and so are read again whenever that changes. Only the latest that
/// fit in this, about 500 tokens, are shown, but always the one before the question.
const MAX_SHOWN_BYTES: usize = 2000;
/// So many earlier questions, with their answers, guide the search.
const SEARCHED_EXCHANGES: usize = 3;

pub(super) struct History {
    /// The system messages at the start.
    system: Vec<Message>,
    /// Each starts with a message of the user's. The last is the question's, so there is at least one.
    exchanges: Vec<Vec<Message>>,
}

impl History {
    /// The `stored` turns of a context, and then a request's `messages`.
    pub fn new(stored: &Source, messages: Vec<Message>) -> Result<Self> {
        let stored = serde_json::from_value::<Vec<Message>>(stored.messages().into());
        let stored =
            stored.map_err(|error| Error::invalid("context", format!("has turns that cannot be used: {error}")))?;
        let (mut system, mut exchanges) = (Vec::<Message>::new(), Vec::<Vec<Message>>::new());
        for messages in [stored, checked_messages(messages)?] {
            let mut messages = messages.into_iter().peekable();
            while let Some(message) = messages.next_if(|message| message.role == Role::System) {
                if !system.iter().any(|known| known.content == message.content) {
                    system.push(message);
                }
            }
            for message in messages {
                match exchanges.last_mut() {
                    _ if message.role == Role::User => exchanges.push(vec![message]),
                    Some(exchange) => exchange.push(message),
                    None => return Err(no_question()),
                }
            }
        }
        if exchanges.last().is_none_or(|last| last[0].content.trim().is_empty()) {
            return Err(no_question());
        }
        Ok(Self { system, exchanges })
    }

    pub fn question(&self) -> &str {
        &self.exchanges[self.exchanges.len() - 1][0].content
    }

    pub fn previous_question(&self) -> Option<&str> {
        self.answered().next().map(|exchange| exchange[0].content.as_str())
    }

    /// The text of the latest ones, the latest first.
    pub fn earlier_exchanges(&self) -> Vec<String> {
        let text = |exchange: &Vec<Message>| Vec::from_iter(exchange.iter().map(|turn| &*turn.content)).join("\n");
        self.answered().take(SEARCHED_EXCHANGES).map(text).collect()
    }

    /// The exchanges before the question for which something was found, the latest first.
    fn answered(&self) -> impl Iterator<Item = &Vec<Message>> {
        self.exchanges.iter().rev().skip(1).filter(|exchange| was_answered(exchange))
    }

    /// A model that sees the fixed reply to an earlier question is apt to repeat it, so that exchange is left out.
    pub fn into_messages(mut self) -> Vec<Message> {
        let (mut shown, mut bytes) = (Vec::from_iter(self.exchanges.pop()), 0);
        for exchange in self.exchanges.into_iter().rev().filter(|exchange| was_answered(exchange)) {
            bytes += exchange.iter().map(|turn| turn.content.len()).sum::<usize>();
            if bytes > MAX_SHOWN_BYTES && shown.len() > 1 {
                break;
            }
            shown.push(exchange);
        }
        self.system.into_iter().chain(shown.into_iter().rev().flatten()).collect()
    }
}

fn was_answered(exchange: &[Message]) -> bool {
    exchange.last().is_some_and(|last| last.content != NOTHING_FOUND)
}

fn no_question() -> Error {
    Error::invalid("messages", "must start with the user's question")
}
