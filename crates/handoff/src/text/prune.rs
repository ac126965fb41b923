//! The `prune` method: the words that the sender's model is most surprised by, since a reader could guess the others.

use rekindle_engine::Request;

use super::pieces::{Budget, ranking, split_at};
use crate::{Packer, Result};

/// A question moves log-probabilities by far less than they differ from word to word.
const QUESTION_WEIGHT: f32 = 4.0;

/// With a `question`, a word also gains by how much likelier the question makes it, as in LongLLMLingua.
pub(super) fn prune(packer: &mut Packer, document: &str, question: Option<&str>, budget: &Budget) -> Result<String> {
    let model = packer.agent.model();
    model.check_text_fits("the document", document)?;
    let tokens = model.tokenizer.encode_text(document)?;
    let plain = logprobs(packer, "Document:\n", &tokens)?;
    let mut scores: Vec<f32> = plain.iter().map(|logprob| -logprob).collect();
    if let Some(question) = question {
        let asked = logprobs(packer, &format!("Question: {question}\nThe document that answers it:\n"), &tokens)?;
        scores
            .iter_mut()
            .zip(asked.iter().zip(plain))
            .for_each(|(score, (asked, plain))| *score += QUESTION_WEIGHT * (asked - plain));
    }

    // Words are cut from the tokens' own spelling, which a tokenizer's normalization may have changed.
    let (mut spelled, mut starts, mut words) = (Vec::new(), Vec::new(), Vec::<(f32, f32)>::new());
    for (&token, score) in tokens.iter().zip(scores) {
        let bytes = model.tokenizer.token_bytes(token);
        if let Some(offset) = word_start(&spelled, bytes) {
            starts.push(spelled.len() + offset);
            words.push((0.0, 0.0));
        }
        if let Some((sum, count)) = words.last_mut() {
            (*sum, *count) = (*sum + score, *count + 1.0);
        }
        spelled.extend_from_slice(bytes);
    }
    let spelled = String::from_utf8_lossy(&spelled);
    let pieces = split_at(&spelled, starts.into_iter().map(|start| spelled.floor_char_boundary(start)));
    let scores: Vec<f32> = words.iter().map(|(sum, count)| sum / count).collect();
    budget.best_of(&pieces, ranking(&scores))
}

/// Where in `token` a word starts: after blank space, or at a character of a script that has none between its words.
fn word_start(before: &[u8], token: &[u8]) -> Option<usize> {
    const IDEOGRAPH_LEADS: std::ops::RangeInclusive<u8> = 0xE3..=0xE9;
    let offset = token.iter().position(|byte| !byte.is_ascii_whitespace())?;
    (offset > 0 || before.last().is_none_or(u8::is_ascii_whitespace) || IDEOGRAPH_LEADS.contains(&token[0]))
        .then_some(offset)
}

/// The log-probability of each of `tokens` after `introduction`.
fn logprobs(packer: &mut Packer, introduction: &str, tokens: &[u32]) -> Result<Vec<f32>> {
    let (agent, tokenizer) = (packer.agent, &packer.agent.model().tokenizer);
    let prompt = [tokenizer.leading_tokens()?, tokenizer.encode_text(introduction)?, tokens.to_vec()].concat();
    agent.model().check_fits("the document", prompt.len())?;
    let request = Request { max_tokens: Some(0), prompt_logprobs: Some(0), ..agent.request(prompt) };
    let mut logprobs = packer.complete(request)?.1;
    Ok(logprobs.split_off(logprobs.len() - tokens.len()))
}
