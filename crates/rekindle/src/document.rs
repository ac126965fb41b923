//! A text that is read once and asked about many times.

use std::fmt;

use rekindle_chat::{Chat, ChatRequest};
use rekindle_engine::Request;
use rekindle_handoff::Context;

use crate::{Generation, Reply, Result};

/// A text prepared for questions. Make one with [`Model::document`](crate::Model::document), or from a context file
/// with [`Model::unpack`](crate::Model::unpack).
///
/// Each question stands alone: it sees the document, but no earlier question or answer.
pub struct Document {
    pub(crate) chat: Chat,
    pub(crate) context: Context,
}

impl fmt::Debug for Document {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.debug_struct("Document").field("tokens", &self.tokens()).finish_non_exhaustive()
    }
}

impl Document {
    /// The length of the prompt that every question shares.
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

    /// Starts the answer to `question`.
    pub fn ask(&self, question: &str, generation: &Generation) -> Result<Reply> {
        let request = generation.request(self.context.source().question(question));
        Reply::to(&self.chat, ChatRequest { context: Some(self.context.clone()), ..request })
    }
}
