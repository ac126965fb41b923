//! What a context is made of, and where it stands in a conversation.

use std::fmt::Display;

use rekindle_dialect::{Message, Role};
use rekindle_models::Conversation;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{Error, Result};

// Stored KV starts with these words and is continued with those, so changing either changes what old files answer.
const BEFORE_DOCUMENT: &str = "Read this document, then answer the question after it.\n\n";
const BEFORE_QUESTION: &str = "\n\nQuestion: ";

#[derive(Debug, Clone, PartialEq)]
pub enum Source {
    /// Starts the user's first turn, which a question ends.
    Document(String),
    /// The first turns of a conversation.
    Conversation(Turns),
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Turns {
    /// Each has a `role` and a `content` that are strings.
    messages: Vec<Value>,
    tools: Vec<Value>,
    /// The length of the document in the first message, if the conversation went on from a stored document.
    #[serde(skip_serializing_if = "Option::is_none")]
    document_bytes: Option<usize>,
}

impl Source {
    pub fn document(text: &str) -> Result<Self> {
        Ok(Self::Document(tidy("text", text)?))
    }

    pub fn conversation(messages: Vec<Value>, tools: Vec<Value>) -> Result<Self> {
        Self::checked(Turns { messages, tools, document_bytes: None })
    }

    fn checked(turns: Turns) -> Result<Self> {
        let plain = |message: &Value| message["role"].is_string() && message["content"].is_string();
        if turns.messages.is_empty() || !turns.messages.iter().all(plain) {
            return Err(Error::invalid("messages", "must be one or more, each with a role and a content"));
        }
        Ok(Self::Conversation(turns))
    }

    /// Reads back what [`to_text`](Self::to_text) wrote for a conversation.
    pub(crate) fn conversation_from_text(text: &str) -> Result<Self> {
        Self::checked(serde_json::from_str(text).map_err(Error::damaged)?).map_err(Error::damaged)
    }

    pub(crate) fn to_text(&self) -> String {
        match self {
            Self::Document(text) => text.clone(),
            Self::Conversation(turns) => json!(turns).to_string(),
        }
    }

    pub(crate) fn bytes(&self) -> usize {
        match self {
            Self::Document(text) => text.len(),
            Self::Conversation(_) => self.to_text().len(),
        }
    }

    /// Its document, or the contents of its messages.
    pub fn texts(&self) -> Vec<&str> {
        match self {
            Self::Document(text) => vec![text],
            Self::Conversation(turns) => turns.messages.iter().filter_map(|turn| turn["content"].as_str()).collect(),
        }
    }

    pub fn tools(&self) -> &[Value] {
        match self {
            Self::Document(_) => &[],
            Self::Conversation(turns) => &turns.tools,
        }
    }

    /// A document has none.
    pub fn messages(&self) -> &[Value] {
        match self {
            Self::Document(_) => &[],
            Self::Conversation(turns) => &turns.messages,
        }
    }

    pub(crate) fn to_conversation(&self) -> Conversation {
        Conversation { tools: self.tools().to_vec(), ..Conversation::new(self.messages().to_vec()) }
    }

    /// Whether `later` has a system message or tools that are not this source's own.
    pub(crate) fn is_changed_by(&self, later: &Conversation) -> bool {
        let has_other_tools = !later.tools.is_empty() && later.tools != self.tools();
        has_other_tools || system_messages(&later.messages).iter().any(|message| self.lacks(message))
    }

    /// Whether a `system` message says anything that this source's do not.
    fn lacks(&self, system: &Value) -> bool {
        let is_repeated = system_messages(self.messages()).iter().any(|own| content(own) == content(system));
        !is_repeated && !content(system).trim().is_empty()
    }

    /// The conversation that a request with the messages and tools of `later` makes of this source.
    pub(crate) fn extended(&self, later: &Self) -> Result<Self> {
        let later = later.to_conversation();
        let document_bytes = match self {
            // The document no longer has the tokens before it that it had alone.
            _ if self.is_changed_by(&later) => None,
            Self::Document(text) => Some(text.len()),
            Self::Conversation(turns) => turns.document_bytes,
        };
        let Conversation { messages, tools, .. } = self.followed_by("", "", later)?;
        Self::checked(Turns { messages, tools, document_bytes })
    }

    /// Undoes [`extended`](Self::extended) for a conversation that went on from a document.
    pub(crate) fn split_document(&self) -> Option<(Self, Self)> {
        let Self::Conversation(Turns { messages, document_bytes: Some(length), .. }) = self else { return None };
        let first_turn = messages[0]["content"].as_str()?.strip_prefix(BEFORE_DOCUMENT)?;
        let (document, rest) = first_turn.split_at_checked(*length)?;
        let mut later = messages.clone();
        later[0]["content"] = rest.strip_prefix(BEFORE_QUESTION)?.into();
        Some((Self::Document(document.to_owned()), Self::conversation(later, Vec::new()).ok()?))
    }

    /// The same for a known `document`, which may also stand after system messages and tools.
    pub(crate) fn split_after(&self, document: &Self) -> Option<(Self, Self)> {
        let mut later = self.messages().to_vec();
        let first_turn = later.get_mut(system_messages(self.messages()).len())?;
        let rest = content(first_turn).strip_prefix(BEFORE_DOCUMENT)?.strip_prefix(document.texts()[0])?;
        first_turn["content"] = rest.strip_prefix(BEFORE_QUESTION)?.into();
        Some((document.clone(), Self::conversation(later, self.tools().to_vec()).ok()?))
    }

    /// A source that starts as this one does, up to the user's first words: with its system message and its tools.
    /// `None` if it has nothing else.
    pub(crate) fn preamble(&self) -> Option<Self> {
        let Self::Conversation(Turns { messages, tools, .. }) = self else { return Some(Self::Document("?".into())) };
        let system = Some(system_messages(messages)).filter(|system| system.len() < messages.len())?;
        Self::conversation([system, &[json!({"role": "user", "content": "?"})]].concat(), tools.clone()).ok()
    }

    /// The turns that ask `question` after it.
    pub fn question(&self, question: &str) -> Vec<Message> {
        // Many templates insist that the user and the assistant take turns.
        let unanswered = matches!(self, Self::Conversation(turns) if turns.messages.last().is_some_and(|last| last["role"] == "user"));
        let acknowledgement = unanswered.then(|| Message::new(Role::Assistant, "OK."));
        acknowledgement.into_iter().chain([Message::new(Role::User, question)]).collect()
    }

    pub(crate) fn asking(&self, question: &str) -> Conversation {
        Conversation::new(self.question(question).iter().map(|message| json!(message)).collect())
    }

    /// The conversation that is this source, `seam`, and then the `later` turns. `addition` goes on with a document.
    ///
    /// The system messages at the start of `later` go to the top, after the source's own, which may be all that it has
    /// to say. The tools of `later` replace the source's, since its caller can run no others.
    pub(crate) fn followed_by(
        &self,
        seam: impl Display,
        addition: &str,
        mut later: Conversation,
    ) -> Result<Conversation> {
        let own = self.messages();
        let count = system_messages(&later.messages).len();
        let added = Vec::from_iter(later.messages.drain(..count).filter(|message| self.lacks(message)));
        match self {
            Self::Document(text) => {
                let first = later.messages.first_mut().filter(|first| first["role"] == "user");
                let first = first.ok_or_else(|| Error::invalid("messages", "must start with the user's question"))?;
                let question = tidy("question", content(first))?;
                first["content"] = format!("{BEFORE_DOCUMENT}{text}{seam}{addition}{BEFORE_QUESTION}{question}").into();
            }
            Self::Conversation(_) => {
                later.messages.splice(..0, own.iter().cloned());
                // Templates trim a content, test whether it is empty, and may leave it out beside tool calls.
                let is_shown = |turn: &Value| !content(turn).trim().is_empty() && turn["tool_calls"][0].is_null();
                let last = &mut later.messages[own.iter().rposition(is_shown).unwrap_or(own.len() - 1)];
                let text = content(last);
                let (words, blank) = text.split_at(text.trim_end().len());
                last["content"] = format!("{words}{seam}{blank}").into();
            }
        }
        let top = system_messages(own).len();
        later.messages.splice(top..top, added);
        if later.tools.is_empty() {
            later.tools = self.tools().to_vec();
        }
        Ok(later)
    }
}

/// Those at the start.
fn system_messages(messages: &[Value]) -> &[Value] {
    let is_system = |message: &&Value| matches!(message["role"].as_str(), Some("system" | "developer"));
    &messages[..messages.iter().take_while(is_system).count()]
}

fn content(message: &Value) -> &str {
    message["content"].as_str().unwrap_or_default()
}

/// Removes what depends on the editor that saved a text: its byte-order mark, line endings and surrounding blank space.
fn tidy(field: &'static str, text: &str) -> Result<String> {
    let text = text.trim_start_matches('\u{FEFF}').trim();
    if text.is_empty() {
        return Err(Error::invalid(field, "is empty"));
    }
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}
