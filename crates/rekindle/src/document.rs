//! A text that is read once and asked about many times.

use std::fmt;
use std::ops::ControlFlow;

use rekindle_chat::{Chat, ChatRequest, Role};
use rekindle_engine::Request;
use rekindle_handoff::{Context, ContextFile as RawContextFile, Description, Recipe};

use crate::{ContextFile, Error, Generation, Message, Reply, Result};

/// A text prepared for questions. Make one with [`Model::document`](crate::Model::document), from files with
/// [`Model::open`](crate::Model::open), or from a context file with [`Model::unpack`](crate::Model::unpack).
///
/// It remembers no question or answer. For follow-ups, give [`chat`](Self::chat) the conversation.
pub struct Document {
    chat: Chat,
    pub(crate) context: Context,
    /// Of the context file that it came from.
    stored: Option<Description>,
}

impl fmt::Debug for Document {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.debug_struct("Document").field("tokens", &self.tokens()).finish_non_exhaustive()
    }
}

impl Document {
    pub(crate) fn new(chat: &Chat, context: Context, stored: Option<Description>) -> Self {
        Self { chat: chat.clone(), context, stored }
    }

    /// Whether each question is answered from the sections that a search finds, and not from the whole text.
    pub fn is_searched(&self) -> bool {
        self.context.is_searched()
    }

    /// The length of the prompt that every question shares. Files that are searched have none.
    pub fn tokens(&self) -> usize {
        self.context.positions()
    }

    /// Whether it came from a context file whose KV is for other weights or another chat template, has outdated
    /// tools, or is rounded to q8 for a model that did not ask for that, so that the file's text is read instead.
    pub fn falls_back_to_text(&self) -> bool {
        self.context.kv_unused()
    }

    /// Starts the document's prefill ahead of the first question, unless its KV came whole from a file. The reply has
    /// no text.
    pub fn read_ahead(&self) -> Result<Option<Reply>> {
        let request = self.context.opening().request(Request { max_tokens: Some(0), ..Request::default() });
        (!request.prompt.is_empty()).then(|| Reply::start(self.chat.agent().engine(), request)).transpose()
    }

    /// Starts the answer to `question`. If the document is searched, this first waits for that.
    pub fn ask(&self, question: &str, generation: &Generation) -> Result<Reply> {
        self.chat(&[Message::user(question)], generation)
    }

    /// Starts the reply to a conversation about the document. After any system messages, it starts with a question.
    pub fn chat(&self, messages: &[Message], generation: &Generation) -> Result<Reply> {
        let request = generation.request(self.turns(messages));
        Reply::to(&self.chat, ChatRequest { context: Some(self.context.clone()), ..request })
    }

    /// Makes a context file of the document and a conversation about it, which goes on from there once it is unpacked.
    pub fn save(&self, messages: &[Message]) -> Result<ContextFile> {
        self.check_savable()?;
        let later = ChatRequest { messages: self.turns(messages), ..ChatRequest::default() }.into_source()?;
        let (agent, mut go_on) = (self.chat.agent(), |_, _, _| ControlFlow::Continue(()));
        let file =
            self.context.pack_extended(self.stored.as_ref(), None, &later, agent, &Recipe::default(), &mut go_on);
        Ok(ContextFile(file?))
    }

    /// Refuses now what [`save`](Self::save) would refuse after any conversation.
    pub fn check_savable(&self) -> Result<()> {
        if self.stored.as_ref().is_some_and(|stored| stored.check_extensible().is_err()) {
            let reason = "the context file does not have all of its text, so a conversation about it cannot be saved";
            return Err(Error::invalid(reason));
        }
        Ok(self.context.files().map_or(Ok(()), |files| RawContextFile::check_holds(files))?)
    }

    /// A stored conversation may need a turn of the assistant's before the first question.
    fn turns(&self, messages: &[Message]) -> Vec<rekindle_chat::Message> {
        let mut turns = Message::to_turns(messages);
        if let Some(first) =
            turns.iter().position(|turn| turn.role != Role::System).filter(|&at| turns[at].role == Role::User)
        {
            let asked = self.context.source().question(&turns[first].content);
            turns.splice(first..=first, asked);
        }
        turns
    }
}
