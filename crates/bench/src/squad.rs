//! Files in SQuAD's format, and what counts as a right answer to their questions.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

#[derive(Deserialize)]
struct File {
    data: Vec<Article>,
}

#[derive(Deserialize)]
pub(crate) struct Article {
    pub paragraphs: Vec<Paragraph>,
}

#[derive(Deserialize)]
pub(crate) struct Paragraph {
    pub context: String,
    qas: Vec<Entry>,
}

#[derive(Deserialize)]
struct Entry {
    question: String,
    /// None, in SQuAD 2, for a question that has no answer.
    answers: Vec<Answer>,
}

#[derive(Deserialize)]
struct Answer {
    text: String,
}

pub(crate) fn read(path: &Path) -> Result<Vec<Article>> {
    let bytes = fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    let (text, _, malformed) = encoding_rs::UTF_8.decode(&bytes);
    ensure!(!malformed, "{} is not Unicode; save it as UTF-8", path.display());
    let file: File =
        serde_json::from_str(&text).with_context(|| format!("{} is not in SQuAD's format", path.display()))?;
    Ok(file.data)
}

impl Paragraph {
    /// Those that have an answer.
    pub fn questions(&self) -> impl Iterator<Item = Question> {
        let answerable = self.qas.iter().filter(|entry| !entry.answers.is_empty() && !entry.question.trim().is_empty());
        answerable.map(|Entry { question, answers }| Question {
            text: question.clone(),
            answers: answers.iter().map(|answer| answer.text.clone()).collect(),
        })
    }
}

#[derive(Clone, Serialize)]
pub(crate) struct Question {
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
