//! Questions from a file in SQuAD's format, whose paragraphs are joined into documents.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use rekindle_models::Tokenizer;
use serde::Deserialize;

use super::task::{Document, Family, Plan, Question};

#[derive(Deserialize)]
struct File {
    data: Vec<Article>,
}

#[derive(Deserialize)]
struct Article {
    paragraphs: Vec<Paragraph>,
}

#[derive(Deserialize)]
struct Paragraph {
    context: String,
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

pub(super) fn family(path: &Path, tokenizer: &Tokenizer, plan: &Plan) -> Result<Family> {
    let bytes = fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    let (text, _, malformed) = encoding_rs::UTF_8.decode(&bytes);
    ensure!(!malformed, "{} is not Unicode; save it as UTF-8", path.display());
    let file: File =
        serde_json::from_str(&text).with_context(|| format!("{} is not in SQuAD's format", path.display()))?;

    let mut random = fastrand::Rng::with_seed(plan.seed);
    let (mut documents, mut text, mut questions) = (Vec::new(), String::new(), Vec::new());
    for Paragraph { context, qas } in file.data.into_iter().flat_map(|article| article.paragraphs) {
        text = if text.is_empty() { context } else { format!("{text}\n\n{context}") };
        let answerable = qas.into_iter().filter(|entry| !entry.answers.is_empty() && !entry.question.trim().is_empty());
        questions.extend(answerable.map(|Entry { question, answers }| Question {
            text: question,
            answers: answers.into_iter().map(|answer| answer.text).collect(),
        }));
        let tokens = tokenizer.encode_text(&text)?.len();
        if tokens >= plan.tokens && questions.len() >= plan.questions {
            random.shuffle(&mut questions);
            questions.truncate(plan.questions);
            documents.push(Document {
                text: std::mem::take(&mut text),
                tokens,
                questions: std::mem::take(&mut questions),
            });
            if documents.len() == plan.documents {
                break;
            }
        }
    }
    let (name, found) = (path.display(), documents.len());
    ensure!(
        found == plan.documents,
        "{name} makes only {found} such documents; lower --documents, --document-tokens or --questions"
    );
    Ok(Family { name: path.file_stem().unwrap_or_default().to_string_lossy().into_owned(), documents })
}
