//! Holds a sequence back while another computes a prefix that they share, so that the prefix is computed once.

use rekindle_cache::MIN_SNAPSHOT_GAP;

use super::{Running, Scheduler};
use crate::sequence::{AwaitedPrefix, Sequence};

/// Waiting for a prefix costs a step, which fewer tokens than this do not repay.
const WORTH_WAITING_FOR: usize = 16;

impl Scheduler {
    /// Whether the prefix that `sequence` was found to share is still being computed. It looks at no tokens, because
    /// hundreds of questions ask this at every step of a long document.
    pub(super) fn still_awaits_prefix(&self, sequence: &Sequence) -> bool {
        sequence.awaited.is_some_and(|AwaitedPrefix { computed_by, tokens }| {
            self.running.iter().any(|running| running.sequence.id == computed_by && !running.pages.has_passed(tokens))
        })
    }

    /// Whether a running sequence is about to compute a prefix that the waiting sequence `id` shares. If so, that is
    /// remembered, and the other keeps its windows and its state at the end of the prefix.
    pub(super) fn starts_awaiting_prefix(&mut self, id: u64) -> bool {
        let index = self.waiting_index(id);
        let sequence = &self.waiting[index];
        let prefix_to_come = |Running { sequence: other, pages, .. }: &Running| {
            let tokens = sequence.shared_with(other).min(other.public());
            (!pages.has_passed(tokens)).then_some(AwaitedPrefix { computed_by: other.id, tokens })
        };
        let least_gain = if self.cache.has_state() { MIN_SNAPSHOT_GAP } else { WORTH_WAITING_FOR };
        let prefilling = self.running.iter().filter(|running| !running.is_decoding());
        let awaited = prefilling
            .filter_map(prefix_to_come)
            .max_by_key(|prefix| prefix.tokens)
            .filter(|prefix| prefix.tokens >= self.cache.resumable(&sequence.lookup()) + least_gain);
        self.waiting[index].awaited = awaited;
        if let Some(AwaitedPrefix { computed_by, tokens }) = awaited
            && let Some(other) = self.running.iter_mut().find(|running| running.sequence.id == computed_by)
        {
            other.sequence.resume_points.forks.insert(tokens);
            other.pages.add_fork(tokens);
        }
        awaited.is_some()
    }
}
