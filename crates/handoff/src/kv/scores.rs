//! How much each key matters, by head and then by position, judged by the attention that it gets.

use std::ops::Range;

use rekindle_engine::{KeyQuery, PAGE_TOKENS};

use crate::{Error, Packer, Result, Source, Stage};

/// The most tokens that are repeated at a time. It bounds the keys that a repeated token is compared with.
const REPLAY_CHUNK: usize = 2048;
/// The tokens by which the model is told where to go on repeating.
const REPLAY_CUE: usize = 8;
/// Set aside for the request to repeat.
const REPLAY_REQUEST_TOKENS: usize = 2 * PAGE_TOKENS;
/// One token of a question counts as much as so many that are repeated.
const QUESTION_WEIGHT: f32 = 16.0;
/// Without a question, the attention of so many last tokens counts.
const WINDOW: usize = 64;
/// A key's score is spread over so many on either side, so that words stay whole.
const SMOOTHING: usize = 2;

/// The attention that a key gets while the model is made to repeat the text after its `first` tokens, and while it reads
/// the `question`.
///
/// KVzip, where this comes from, takes the largest probability. That starves the heads whose attention is spread out,
/// and a model then recalls a value but not whose it is. The sum keeps them.
pub(super) fn replay(packer: &mut Packer, tokens: &[u32], first: usize, question: Option<&str>) -> Result<Vec<f32>> {
    let mut scores = packer.replay_scores(|packer| repeat(packer, tokens, first))?;
    if let Some(question) = question {
        let asked = weigh_question(packer, tokens, question)?;
        scores.iter_mut().zip(asked).for_each(|(score, asked)| *score += QUESTION_WEIGHT * asked);
    }
    Ok(scores)
}

/// As in SnapKV: the attention that a key gets from the `question`, or else from the last tokens.
pub(super) fn attention(packer: &mut Packer, tokens: &[u32], question: Option<&str>) -> Result<Vec<f32>> {
    let length = tokens.len();
    let window = if question.is_some() { length } else { length.saturating_sub(WINDOW) };
    let weights = match question {
        Some(question) => weigh_question(packer, tokens, question)?,
        None => weigh_all(packer, tokens.to_vec(), window, 0..length)?,
    };
    let smooth = |head: &[f32], position: usize| {
        let around = &head[position.saturating_sub(SMOOTHING)..length.min(position + SMOOTHING + 1)];
        // The window's own keys are seen by only some of its queries, so their weights cannot be compared.
        if position < window { around.iter().sum() } else { f32::INFINITY }
    };
    Ok(weights.chunks_exact(length).flat_map(|head| (0..length).map(move |at| smooth(head, at))).collect())
}

fn repeat(packer: &mut Packer, tokens: &[u32], first: usize) -> Result<Vec<f32>> {
    let (agent, length) = (packer.agent, tokens.len());
    let (model, shape) = (agent.model(), agent.model().kv_groups[0].shape);
    let spare = model.context_length().saturating_sub(length + REPLAY_REQUEST_TOKENS);
    let chunk = REPLAY_CHUNK.min(spare / PAGE_TOKENS * PAGE_TOKENS);
    if chunk == 0 {
        let reason =
            format!("by replay needs free context after the {length} tokens; use attention, or a longer context");
        return Err(Error::invalid("select", reason));
    }
    let mut scores = vec![0.0; shape.layers * shape.kv_heads * length];
    for start in (first / PAGE_TOKENS * PAGE_TOKENS..length).step_by(chunk) {
        let keys = start..length.min(start + chunk);
        let mut request = "Repeat the previous context exactly".to_owned();
        if start > first {
            let cue = model.tokenizer.decode(&tokens[start - REPLAY_CUE..start], false);
            request += &format!(", from the part that follows \"{cue}\"");
        }
        let request = match packer.source {
            Source::Document(_) => agent.instruction(&format!("{request}."))?,
            conversation => agent.continuation(conversation, "", packer.source.asking(&format!("{request}.")))?,
        };
        let prompt = [tokens, &request, &tokens[start.max(first)..keys.end]].concat();
        let query = KeyQuery { first_query: length, keys: keys.clone(), tail: length };
        let pending = agent.engine.weigh_keys(prompt, agent.cache_salt.clone(), query)?;
        let weights = packer.wait(pending, Stage::Scoring, length, |read| start + read.saturating_sub(length))?;
        for (scores, weights) in scores.chunks_exact_mut(length).zip(weights.chunks_exact(keys.len())) {
            scores[keys.clone()].copy_from_slice(weights);
        }
    }
    Ok(scores)
}

fn weigh_question(packer: &mut Packer, tokens: &[u32], question: &str) -> Result<Vec<f32>> {
    let question = packer.agent.continuation(packer.source, "", packer.source.asking(question))?;
    weigh_all(packer, [tokens, &question].concat(), tokens.len(), 0..tokens.len())
}

/// The weights of `keys` under the attention that `prompt` pays to all of itself, from `first_query` on.
fn weigh_all(packer: &mut Packer, prompt: Vec<u32>, first_query: usize, keys: Range<usize>) -> Result<Vec<f32>> {
    let (agent, total) = (packer.agent, prompt.len());
    let query = KeyQuery { first_query, keys, tail: 0 };
    let pending = agent.engine.weigh_keys(prompt, agent.cache_salt.clone(), query)?;
    packer.wait(pending, Stage::Scoring, total, |read| read)
}
