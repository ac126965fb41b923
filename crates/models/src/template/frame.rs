//! A conversation cut in two, so that a context's tokens do not depend on the question that follows it.

use std::fmt;
use std::sync::Arc;

use serde_json::{Map, Value, json};

use crate::tokenizer::{Marks, unguessable};
use crate::{ChatTemplate, Conversation, Error, Result, Tokenizer};

/// Stands in a message where its conversation is to be cut. No user's text can contain it.
pub struct Seam(String);

impl Default for Seam {
    fn default() -> Self {
        Self(unguessable())
    }
}

impl fmt::Display for Seam {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// A rendered conversation, before and after a [`Seam`].
#[derive(Clone)]
pub struct Frame {
    head: String,
    tail: String,
    marks: Arc<Marks>,
}

impl ChatTemplate {
    /// The frame of a conversation that has one user turn and these template `variables`.
    pub fn frame(&self, tokenizer: &Tokenizer, variables: Map<String, Value>) -> Result<Frame> {
        let seam = Seam::default();
        let messages = vec![json!({"role": "user", "content": seam.0})];
        self.cut(tokenizer, &Conversation { variables, ..Conversation::new(messages) }, &seam)
    }

    /// The frame of a conversation that holds `seam` once.
    pub fn cut(&self, tokenizer: &Tokenizer, conversation: &Conversation, seam: &Seam) -> Result<Frame> {
        let rendered = self.render_marked(conversation, &seam.0)?;
        let [head, tail] = rendered.split(&seam.0).collect::<Vec<_>>()[..] else {
            return Err(Error::Template("it does not hold the user's message exactly once".into()));
        };
        let frame = Frame { head: head.to_owned(), tail: tail.to_owned(), marks: self.marks.clone() };
        if frame.question(tokenizer, "")?.is_empty() {
            return Err(Error::Template("it puts nothing after the user's message".into()));
        }
        Ok(frame)
    }
}

impl Frame {
    /// Whether both have the same text before their seams.
    pub fn has_same_head(&self, other: &Self) -> bool {
        self.head == other.head
    }

    /// The template's head and the user's text up to the question, tokenized alone.
    pub fn context(&self, tokenizer: &Tokenizer, before_question: &str) -> Result<Vec<u32>> {
        self.marks.encode(tokenizer, &[&self.head, before_question].concat())
    }

    /// The rest of the user's text, and the template's tail with the generation prompt. These tokens follow those of
    /// [`context`](Self::context).
    pub fn question(&self, tokenizer: &Tokenizer, rest: &str) -> Result<Vec<u32>> {
        self.marks.encode_continuation(tokenizer, &[rest, &self.tail].concat())
    }
}

impl fmt::Debug for Frame {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (head, tail) = (self.marks.remove(&self.head), self.marks.remove(&self.tail));
        f.debug_struct("Frame").field("head", &head).field("tail", &tail).finish()
    }
}
