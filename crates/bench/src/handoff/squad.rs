//! Questions from a file in SQuAD's format, whose paragraphs are joined into documents.

use std::path::Path;

use anyhow::{Result, ensure};
use rekindle_models::Tokenizer;

use super::task::{Document, Family, Plan};
use crate::squad;

pub(super) fn family(path: &Path, tokenizer: &Tokenizer, plan: &Plan) -> Result<Family> {
    let mut random = fastrand::Rng::with_seed(plan.seed);
    let (mut documents, mut text, mut questions) = (Vec::new(), String::new(), Vec::new());
    for paragraph in squad::read(path)?.into_iter().flat_map(|article| article.paragraphs) {
        questions.extend(paragraph.questions());
        text = if text.is_empty() { paragraph.context } else { format!("{text}\n\n{}", paragraph.context) };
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
