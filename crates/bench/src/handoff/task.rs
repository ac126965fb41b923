//! What is to be measured: documents with questions, and what counts as a right answer.

use std::path::PathBuf;

use serde::Serialize;

use super::conditions::Condition;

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

#[derive(Clone, Serialize)]
pub(super) struct Question {
    pub text: String,
    /// Any of them will do.
    pub answers: Vec<String>,
}

impl Question {
    /// Whether `reply` holds an answer as whole words, once both are normalized as SQuAD's evaluation does.
    pub fn is_answered_by(&self, reply: &str) -> bool {
        let (reply, mut answers) = (words(reply), self.answers.iter().map(|answer| words(answer)));
        answers.any(|answer| !answer.is_empty() && reply.windows(answer.len()).any(|run| run == answer))
    }
}

fn words(text: &str) -> Vec<String> {
    let text: String = text.to_lowercase().chars().filter(|c| !c.is_ascii_punctuation()).collect();
    text.split_whitespace().filter(|word| !["a", "an", "the"].contains(word)).map(str::to_owned).collect()
}

#[cfg(test)]
mod tests {
    use super::Question;

    #[test]
    fn an_answer_counts_only_as_whole_words() {
        let question = Question { text: String::new(), answers: vec!["the Denver Broncos".into(), "1,024".into()] };
        for right in ["It was DENVER BRONCOS.", "1024 of them", "\"Denver  Broncos\"!"] {
            assert!(question.is_answered_by(right), "{right}");
        }
        for wrong in ["Denver", "Broncos of Denver", "10245", ""] {
            assert!(!question.is_answered_by(wrong), "{wrong}");
        }
    }
}
