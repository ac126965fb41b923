//! Shares out a step's tokens among the running sequences.

use std::collections::HashMap;

use super::{Running, Scheduler};

impl Scheduler {
    /// Every decoding sequence gets its token. Of the chunk that is left for prompts, half goes to the oldest, so that
    /// it always advances, and the rest to the shortest first, so that a question does not wait for a book. Requests
    /// take turns at that. Returns the outputs that are left over.
    pub(super) fn share_out_tokens(&mut self) -> usize {
        let mut chunk = self.capacity.chunk;
        let mut spare_outputs = self.capacity.sequences - self.running.len();
        let mut prompts = Vec::new();
        for running in self.running.iter_mut().filter(|running| running.is_ready()) {
            if running.remaining() > 1 {
                prompts.push(running);
            } else {
                running.scheduled = 1;
                chunk = self.capacity.mixed_chunk;
            }
        }
        let mut grant = |running: &mut Running, most: usize| {
            // One output is set aside for each sequence. Scoring a prompt takes more.
            let start = running.pages.computed();
            let outputs = |count| running.sequence.outputs(start..start + count).len().saturating_sub(1);
            let unscored = running.sequence.first_output - start;
            let allowed = unscored + 1 + outputs(running.scheduled) + spare_outputs;
            let count = (running.scheduled + running.remaining().min(most)).min(allowed);
            // A window group gets the pages of a chunk only for this step, and the chunk shrinks if they are short.
            let count = self.cache.reserve_towards(&mut running.pages, start + count) - start;
            spare_outputs -= outputs(count) - outputs(running.scheduled);
            count - std::mem::replace(&mut running.scheduled, count)
        };

        if let Some(oldest) = prompts.first_mut() {
            chunk -= grant(oldest, chunk.div_ceil(2));
        }
        prompts.sort_by_key(|running| running.remaining());
        let mut turns: HashMap<u64, usize> = HashMap::new();
        let in_turn = prompts.into_iter().map(|running| {
            let turn = turns.entry(running.sequence.request_id).and_modify(|turn| *turn += 1).or_default();
            (*turn, running)
        });
        let mut in_turn: Vec<_> = in_turn.collect();
        in_turn.sort_by_key(|&(turn, _)| turn);
        for (_, running) in in_turn {
            chunk -= grant(running, chunk);
        }
        spare_outputs
    }
}
