//! Where later prompts are likely to part from this one. Layers with a sliding window can resume only where their
//! window was kept.

use std::collections::BTreeSet;

use rekindle_kernels::PAGE_TOKENS;

use crate::{Model, Request};

/// So many of a prompt's last tokens may differ in the next: a question after a pasted text, or a template's start of
/// a reply, which it spells otherwise once the reply is history.
const CHANGEABLE_END: usize = 4 * PAGE_TOKENS;

/// The positions in a sequence whose prompt starts at `start`.
pub(crate) fn resume_points(model: &Model, request: &Request, start: usize) -> BTreeSet<usize> {
    if !model.has_windows() {
        return BTreeSet::new();
    }
    let end = start + request.prompt.len();
    // That is the system prompt, if there is one.
    let first_message = request.prompt.iter().position(|token| model.stop_tokens.contains(token)).map(|last| last + 1);
    let shared = [request.shared_tokens].into_iter().chain(first_message).map(|tokens| start + tokens);
    (0..=CHANGEABLE_END).step_by(PAGE_TOKENS).map(|before| end.saturating_sub(before)).chain(shared).collect()
}
