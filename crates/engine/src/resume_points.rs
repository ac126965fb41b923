//! Where later prompts are likely to part from this one. Layers with a sliding window can resume only where their
//! window was kept, and recurrent layers only where a snapshot was taken.

use std::collections::BTreeSet;
use std::iter::successors;

use rekindle_cache::SNAPSHOT_INTERVAL;
use rekindle_kernels::PAGE_TOKENS;
use rekindle_models::ReasoningFormat;

use crate::{Model, Request};

/// So many of a prompt's last tokens may differ in the next: a question after a pasted text, or a template's start of
/// a reply, which it spells otherwise once the reply is history.
const CHANGEABLE_END: usize = 4 * PAGE_TOKENS;

/// Positions in a sequence. [`Lookup`](rekindle_cache::Lookup) says what each kind means to the cache.
#[derive(Default)]
pub(crate) struct ResumePoints {
    pub likely: BTreeSet<usize>,
    pub forks: BTreeSet<usize>,
    pub common: usize,
    pub is_continued: bool,
}

impl ResumePoints {
    /// For a sequence whose prompt starts at `start`.
    pub fn new(model: &Model, request: &Request, start: usize) -> Self {
        if model.resumes_anywhere() {
            return Self::default();
        }
        let (end, shared) = (start + request.prompt.len(), start + request.shared_tokens);
        let stops = request.prompt.iter().enumerate().filter(|(_, token)| model.stop_tokens.contains(token));
        let message_ends = Vec::from_iter(stops.map(|(index, _)| start + index + 1));
        // Nothing goes on from the one token that answers a decision's question.
        let is_continued = shared == 0 || request.max_tokens != Some(1);

        // The first message is the system prompt, if there is one.
        let mut likely =
            BTreeSet::from_iter(message_ends.first().copied().filter(|_| is_continued || model.has_windows()));
        if model.has_windows() {
            likely.extend((0..=CHANGEABLE_END).step_by(PAGE_TOKENS).map(|before| end.saturating_sub(before)));
        }
        if model.has_state() && is_continued {
            // The last message is the likeliest to be edited.
            likely.extend(message_ends.iter().rev().take(2));
            likely.extend(spaced_points(&message_ends, end));
            likely.extend(before_reasoning(model, &request.prompt, start, &message_ends));
            likely.extend(before_question(&message_ends, shared, end));
            // The same prompt may come again, and its last token is always computed.
            likely.insert(end - 1);
        }
        // A snapshot before the shared text's last token also serves a request for that text alone, such as `pack` makes.
        let fork = if model.has_state() && shared > start { shared - 1 } else { shared };
        let common = shared.max(message_ends.first().copied().unwrap_or(0));
        Self { likely, forks: BTreeSet::from([start, fork]), common, is_continued }
    }
}

/// About one position for each doubling of the distance from `end`, each with the message end before it. A history thus
/// has few snapshots, and an edit to it costs at most about three times the tokens after the edit. As `end` grows,
/// positions only drop out of this set, so those that remain have been renewed in every turn.
fn spaced_points(message_ends: &[usize], end: usize) -> impl Iterator<Item = usize> {
    let spacings =
        successors(Some(CHANGEABLE_END), |spacing| Some(2 * spacing)).take_while(move |&spacing| spacing <= end);
    spacings.flat_map(move |spacing| [0, 1].map(|back| (end / spacing - back) * spacing)).map(|position| {
        let message_end = last_up_to(message_ends, position).unwrap_or(0);
        message_end.max(position - position % SNAPSHOT_INTERVAL)
    })
}

/// The end of the message before the first reasoning that the prompt still has. A template drops all that reasoning at
/// the user's next question.
fn before_reasoning(model: &Model, prompt: &[u32], start: usize, message_ends: &[usize]) -> Option<usize> {
    let ReasoningFormat::Tags(tags) = model.reasoning() else { return None };
    let (open, first_end) = (model.tokenizer.token_id(tags.open.spelling)?, *message_ends.first()?);
    // A system prompt may name the tag.
    let after_first = prompt[first_end - start..].iter().position(|&token| token == open)?;
    last_up_to(message_ends, first_end + after_first)
}

fn last_up_to(positions: &[usize], end: usize) -> Option<usize> {
    positions[..positions.partition_point(|&position| position <= end)].last().copied()
}

/// A position before the question, if the prompt ends with a long message that may be a pasted text and a question.
fn before_question(message_ends: &[usize], shared: usize, end: usize) -> Option<usize> {
    let position = end.checked_sub(CHANGEABLE_END)?;
    let message_start = last_up_to(message_ends, position).unwrap_or(0).max(shared);
    let is_last_message = message_ends.iter().filter(|&&message_end| message_end > position).count() <= 1;
    (is_last_message && position >= message_start + CHANGEABLE_END).then_some(position)
}
