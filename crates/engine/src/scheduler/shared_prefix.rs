//! Holds a sequence back while another computes a prefix that they share, so that the prefix is computed once.

use super::{Running, Scheduler};
use crate::sequence::{AwaitedPrefix, Sequence};

/// Waiting for a prefix costs a step, which fewer tokens than this do not repay.
const WORTH_WAITING_FOR: usize = 16;

impl Scheduler {
    /// Whether the prefix that `sequence` was found to share is still being computed. It looks at no tokens, because
    /// hundreds of questions ask this at every step of a long document.
    pub(super) fn still_awaits_prefix(&self, sequence: &Sequence) -> bool {
        sequence.awaited.is_some_and(|AwaitedPrefix { computed_by, tokens }| {
            self.running.iter().any(|running| running.sequence.id == computed_by && running.table.computed() < tokens)
        })
    }

    /// Whether a running sequence is about to compute a prefix that the waiting sequence `id` shares. If so, that is
    /// remembered.
    pub(super) fn starts_awaiting_prefix(&mut self, id: u64) -> bool {
        let index = self.waiting_index(id);
        let sequence = &self.waiting[index];
        let prefix_to_come = |Running { sequence: other, table, .. }: &Running| {
            let tokens = sequence.shared_with(other).min(other.public());
            (table.computed() < tokens).then_some(AwaitedPrefix { computed_by: other.id, tokens })
        };
        let prefilling = self.running.iter().filter(|running| !running.is_decoding());
        let awaited = prefilling.filter_map(prefix_to_come).max_by_key(|prefix| prefix.tokens).filter(|prefix| {
            prefix.tokens >= self.pages.cached(sequence.root, sequence.reusable()) + WORTH_WAITING_FOR
        });
        self.waiting[index].awaited = awaited;
        awaited.is_some()
    }
}
