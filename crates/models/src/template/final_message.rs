//! Ends a prompt inside its last message, as `continue_final_message` does in transformers.

use serde_json::Value;

use crate::tokenizer::unguessable;
use crate::{Conversation, Error, Result};

/// Stands after the last message's text while the template runs.
pub(super) struct OpenEnd(String);

impl Default for OpenEnd {
    fn default() -> Self {
        Self(unguessable())
    }
}

impl OpenEnd {
    /// The space after the mark shows whether the template trims the message.
    pub fn mark(&self, conversation: &Conversation) -> Conversation {
        let mut marked = Conversation { add_generation_prompt: false, ..conversation.clone() };
        let text = match marked.messages.last_mut().and_then(|last| last.get_mut("content")) {
            Some(Value::Array(parts)) => parts.last_mut().and_then(|last| last.get_mut("text")),
            content => content,
        };
        if let Some(Value::String(text)) = text {
            text.extend([&self.0, " "]);
        }
        marked
    }

    pub fn cut(&self, rendered: String) -> Result<String> {
        let (prompt, rest) = rendered
            .rsplit_once(&self.0)
            .ok_or_else(|| Error::TemplateFailed("it leaves out the message that is to be continued".into()))?;
        Ok(if rest.starts_with(' ') { prompt } else { prompt.trim_end() }.to_owned())
    }
}
