//! The methods that send less text. Any model can receive it.

mod digest;
mod extract;
mod pieces;
mod prune;
mod write;

pub(crate) use digest::Digest;

use crate::{ContextFile, Error, Method, Packer, Recipe, Result, Source};

pub(crate) fn pack(packer: &mut Packer, document: &str, recipe: Recipe) -> Result<ContextFile> {
    let budget = pieces::Budget {
        tokenizer: packer.agent.model().tokenizer.clone(),
        tokens: recipe.budget.expect("these methods have a budget"),
    };
    let (question, mut parts) = (recipe.question.as_deref(), Vec::new());
    let text = match recipe.method {
        Method::Truncate => budget.start_of(document)?.to_owned(),
        Method::Extract => extract::extract(document, question, &budget)?,
        Method::Summary => write::summary(packer, question, &budget)?,
        Method::Notes => write::notes(packer, question, &budget)?,
        Method::Prune => prune::prune(packer, document, question, &budget)?,
        Method::Digest => {
            let (outline, passages) = digest::outline(document, &recipe, &budget)?;
            parts.push(ContextFile::passages_part(&passages)?);
            outline
        }
        Method::Kv | Method::Text => unreachable!("these methods do not shorten the text"),
    };
    let nothing_left = |_| Error::invalid("budget", format!("leaves no text by {}; raise it", recipe.method));
    let source = Source::document(&text).map_err(nothing_left)?;
    ContextFile::new(recipe, &source, None, parts)
}
