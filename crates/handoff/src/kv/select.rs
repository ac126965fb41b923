//! Chooses the keys that stay.

use rekindle_kernels::AttentionShape;

use super::groups::unpacked_end;
use super::scores;
use crate::file::kv::Kept;
use crate::file::kv::body::SINKS;
use crate::{Packer, Recipe, Result, Select, Source};

/// The tokens that always stay count towards the share to keep, but the others get at least this much of their own share.
/// A chat template's head can be a quarter of a short document's tokens, and would leave nothing for its text.
const MIN_TEXT_SHARE: f64 = 0.9;

/// Which of the first `length` of `tokens` each full-attention head keeps. The share to keep is one of all the tokens.
pub(super) fn select(
    packer: &mut Packer,
    recipe: &Recipe,
    shape: AttentionShape,
    tokens: &[u32],
    length: usize,
) -> Result<Kept> {
    let heads = shape.layers * shape.kv_heads;
    let keep = recipe.keep.unwrap_or(1.0);
    let share = keep * tokens.len() as f64;
    if share >= length as f64 {
        return Ok(Kept::all(heads, length));
    }
    // The choice is among those from `pinned` to `positions`.
    let (pinned, positions) = (pinned(packer, tokens)?, length - unpacked_end(packer.agent.model(), length));
    if pinned >= positions {
        return Ok(Kept::all(heads, length));
    }
    let free = positions - pinned;
    let spare = (share - (length - free) as f64).max(MIN_TEXT_SHARE * keep * free as f64);
    let in_every_head = |positions: Vec<usize>| -> Vec<_> {
        (0..heads).flat_map(|head| positions.iter().map(move |&at| (head, at))).collect()
    };

    let count = spare as usize;
    let chosen = match recipe.select.unwrap_or(Select::Replay) {
        Select::Recent => in_every_head((positions - count..positions).collect()),
        Select::Stride => in_every_head((0..count).map(|index| positions - 1 - index * free / count).collect()),
        by_attention => {
            let question = recipe.question.as_deref();
            let scores = match by_attention {
                Select::Replay => scores::replay(packer, tokens, pinned, question)?,
                _ => scores::attention(packer, tokens, question)?,
            };
            // Heads differ widely in how many keys they use, so all of them compete for one budget.
            let mut entries: Vec<usize> =
                (0..scores.len()).filter(|entry| (pinned..positions).contains(&(entry % tokens.len()))).collect();
            let count = (spare * heads as f64) as usize;
            if count < entries.len() {
                entries.select_nth_unstable_by(count, |&a, &b| scores[b].total_cmp(&scores[a]).then(a.cmp(&b)));
            }
            entries.iter().take(count).map(|entry| (entry / tokens.len(), entry % tokens.len())).collect()
        }
    };
    Ok(Kept::only(
        heads,
        length,
        in_every_head((0..pinned).chain(positions..length).collect()).into_iter().chain(chosen),
    ))
}

/// How many of the first tokens always stay: the chat template's head, and what introduces the document.
fn pinned(packer: &Packer, tokens: &[u32]) -> Result<usize> {
    if matches!(packer.source, Source::Conversation(_)) {
        return Ok(SINKS);
    }
    let head = packer.agent.opening(&Source::Document(String::new()))?;
    Ok(head.iter().zip(tokens).take_while(|(a, b)| a == b).count().max(SINKS))
}
