//! Where later prompts are likely to part from this one. Layers with a sliding window can resume only where their
//! window was kept, and recurrent layers only where a snapshot was taken.

use std::collections::BTreeSet;

use rekindle_kernels::PAGE_TOKENS;

use crate::{Model, Request};

/// So many of a prompt's last tokens may differ in the next: a question after a pasted text, or a template's start of
/// a reply, which it spells otherwise once the reply is history.
const CHANGEABLE_END: usize = 4 * PAGE_TOKENS;

/// Positions in a sequence. [`Lookup`](rekindle_cache::Lookup) says what each kind means to the cache.
#[derive(Default)]
pub(crate) struct ResumePoints {
    pub likely: BTreeSet<usize>,
    pub forks: BTreeSet<usize>,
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
            likely.extend(thinned(&message_ends, end));
            likely.extend(before_question(&message_ends, shared, end));
            // The same prompt may come again, and its last token is always computed.
            likely.insert(end - 1);
        }
        // A snapshot before the shared text's last token also serves a request for that text alone, such as `pack` makes.
        let fork = if model.has_state() && shared > start { shared - 1 } else { shared };
        Self { likely, forks: BTreeSet::from([start, fork]), is_continued }
    }
}

/// The last of the `message_ends`, and earlier ones that are each at least twice as far from `end` as the next. A history
/// that arrives whole thus takes few snapshots, and an edit to it costs about as much again as the tokens after the edit.
fn thinned(message_ends: &[usize], end: usize) -> impl Iterator<Item = usize> {
    let mut least_distance = 0;
    message_ends.iter().rev().copied().filter(move |position| {
        let is_kept = end - position >= least_distance;
        least_distance = if is_kept { 2 * (end - position) } else { least_distance };
        is_kept
    })
}

/// A position before the question, if the prompt ends with a long message that may be a pasted text and a question.
fn before_question(message_ends: &[usize], shared: usize, end: usize) -> Option<usize> {
    let position = end.checked_sub(CHANGEABLE_END)?;
    let message_start =
        message_ends.iter().copied().filter(|&message_end| message_end <= position).fold(shared, usize::max);
    let is_last_message = message_ends.iter().filter(|&&message_end| message_end > position).count() <= 1;
    (is_last_message && position >= message_start + CHANGEABLE_END).then_some(position)
}
