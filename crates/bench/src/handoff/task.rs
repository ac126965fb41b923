//! What is to be measured: documents with questions.

use std::path::PathBuf;

use serde::Serialize;

use super::conditions::Condition;
use crate::squad::Question;

pub struct Plan {
    pub planted: bool,
    pub squad_files: Vec<PathBuf>,
    pub documents: usize,
    /// The least that a document has.
    pub tokens: usize,
    /// For each document.
    pub questions: usize,
    pub answer_tokens: usize,
    pub seed: u64,
    pub conditions: Vec<Condition>,
    /// Where each finished trial is noted.
    pub journal: Option<PathBuf>,
    /// Whether the trials that the journal already has count.
    pub resume: bool,
}

pub(super) struct Family {
    pub name: String,
    pub documents: Vec<Document>,
}

#[derive(Serialize)]
pub(super) struct Document {
    pub text: String,
    /// Under the sender's tokenizer.
    pub tokens: usize,
    pub questions: Vec<Question>,
}
