//! What an answer about files rests on.

use std::sync::Arc;

use rekindle_documents::{Citation, Collection, SectionId};

#[derive(Clone)]
pub(crate) struct Sources {
    files: Arc<Collection>,
    question: String,
    /// The sections in the prompt, the leading one first. `None` if the prompt has the whole text.
    shown: Option<Vec<SectionId>>,
    pub answer: String,
}

impl Sources {
    pub fn new(files: Arc<Collection>, question: &str, shown: Option<Vec<SectionId>>) -> Self {
        Self { files, question: question.to_owned(), shown, answer: String::new() }
    }

    /// The leading section, and those others whose words the answer has.
    pub fn citations(&self) -> Vec<Citation> {
        let Self { files, question, shown, answer } = self;
        let used = |shown: &Vec<SectionId>| {
            let is_used = |&at: &usize| at == 0 || files.adds_to(shown[at], &shown[..at], question, answer);
            (0..shown.len()).filter(is_used).map(|at| shown[at]).collect()
        };
        let sections = shown.as_ref().map_or_else(|| files.attribute(question, answer), used);
        sections.into_iter().map(|section| files.cite(section)).collect()
    }
}
