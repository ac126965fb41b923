//! A loaded model, and conversations with it.

use std::fmt;
use std::ops::ControlFlow;

use rekindle_chat::{Chat, ChatRequest, Role};
use rekindle_engine::Engine;
use rekindle_handoff::{Agent, Context, Packer, Source};

use crate::{ContextFile, Document, Error, Files, Generation, Packing, Reply, Result};

/// A loaded model with its KV cache.
///
/// Clones share it, and any number of threads may use it at once: their requests are batched, which never changes a
/// reply. Dropping the last clone, document and reply waits for the KV that is still being written to disk or to a
/// remote store.
#[derive(Clone)]
pub struct Model {
    pub(crate) engine: Engine,
    chat: Chat,
}

impl fmt::Debug for Model {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.debug_struct("Model").field("name", &self.name()).field("runs_on", &self.runs_on()).finish()
    }
}

/// One turn of a conversation. Its text stays text, even where it spells one of the model's special tokens.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Message {
    role: Role,
    content: String,
}

impl Message {
    /// Instructions for the whole conversation.
    pub fn system(content: impl Into<String>) -> Self {
        Self { role: Role::System, content: content.into() }
    }

    /// What the user says.
    pub fn user(content: impl Into<String>) -> Self {
        Self { role: Role::User, content: content.into() }
    }

    /// What the model said earlier.
    pub fn assistant(content: impl Into<String>) -> Self {
        Self { role: Role::Assistant, content: content.into() }
    }

    pub(crate) fn to_turns(messages: &[Self]) -> Vec<rekindle_chat::Message> {
        messages.iter().map(|Self { role, content }| rekindle_chat::Message::new(*role, content)).collect()
    }
}

impl Model {
    pub(crate) fn new(engine: Engine) -> Self {
        Self { chat: Chat::new(engine.clone()), engine }
    }

    /// The name that it was loaded by.
    pub fn name(&self) -> &str {
        &self.engine.model().name
    }

    /// The hardware, any rounding of the KV, and the weight format, for people to read.
    pub fn runs_on(&self) -> String {
        let placement = &self.engine.model().placement;
        format!("{}, {}", placement.description, self.engine.model().storage.name)
    }

    /// The most tokens that a prompt and its reply may have together.
    pub fn context_length(&self) -> usize {
        self.engine.model().context_length()
    }

    /// Prepares `text`, which must fit the model's context, for questions. It is read with the first of them.
    pub fn document(&self, text: &str) -> Result<Document> {
        Ok(Document::new(&self.chat, Context::of(&self.agent(), Source::document(text)?)?, None))
    }

    /// Prepares files of any length for questions, whose answers name their sources.
    pub fn open(&self, files: &Files) -> Result<Document> {
        Ok(Document::new(&self.chat, Context::of_files(&self.agent(), files.collection.clone(), files.reading)?, None))
    }

    /// Reads `text`, and makes a file from which another model can answer questions about it.
    pub fn pack(&self, text: &str, packing: &Packing) -> Result<ContextFile> {
        let (agent, source, mut go_on) = (self.agent(), Source::document(text)?, |_, _, _| ControlFlow::Continue(()));
        Ok(ContextFile(Packer::new(&agent, &source, &mut go_on).pack(&packing.0)?))
    }

    /// The same for files. Those that would be searched are stored as their text, unless `packing` has options that
    /// need them whole.
    pub fn pack_files(&self, files: &Files, packing: &Packing) -> Result<ContextFile> {
        files.pack(Some(&self.agent()), &packing.0, &mut |_, _, _| ControlFlow::Continue(())).map_err(Error::from)
    }

    /// Prepares a context file for questions. If its KV is for other weights, or was packed under
    /// [`Kv::Q8`](crate::Kv::Q8) and this model is not loaded so, its text is read instead.
    pub fn unpack(&self, file: &ContextFile) -> Result<Document> {
        Ok(Document::new(&self.chat, Context::open(&self.agent(), &file.0)?, Some(file.0.describe())))
    }

    /// Starts the reply to `messages`. Earlier turns that are still cached are not read again.
    pub fn chat(&self, messages: &[Message], generation: &Generation) -> Result<Reply> {
        if messages.is_empty() {
            return Err(Error::invalid("a conversation needs at least one message"));
        }
        messages.iter().try_for_each(|message| self.engine.model().check_text_fits("a message", &message.content))?;
        Reply::to(&self.chat, generation.request(Message::to_turns(messages)))
    }

    /// Makes a context file of a conversation, which goes on from there once it is unpacked.
    pub fn save(&self, messages: &[Message]) -> Result<ContextFile> {
        let source = ChatRequest { messages: Message::to_turns(messages), ..ChatRequest::default() }.into_source()?;
        let (agent, mut go_on) = (self.agent(), |_, _, _| ControlFlow::Continue(()));
        Ok(ContextFile(Packer::new(&agent, &source, &mut go_on).pack(&Packing::default().0)?))
    }

    pub(crate) fn agent(&self) -> Agent {
        self.chat.agent().clone()
    }
}
