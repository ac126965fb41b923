//! The way from admission to the first step: loads from the lower tiers, during which other sequences go on.

use std::time::{Duration, Instant};

use rekindle_cache::PageTable;

use super::{Phase, Running, Scheduler};

/// How long a step waits for new look-ups in the lower tiers. Most miss at once, and need not lose a step over it.
const LOOK_UP_GRACE: Duration = Duration::from_millis(1);
/// So many cached tokens are computed again if the drafter lacks them. Else one chat template's head would keep it out.
const WORTH_RECOMPUTING: usize = 128;

impl Scheduler {
    /// Asks the lower tiers for what new sequences lack, and lets those whose load has ended be computed.
    pub(super) fn advance_loads(&mut self) {
        let mut deadline = Instant::now();
        for Running { sequence, table, draft_table, phase, .. } in &mut self.running {
            if *phase == Phase::Admitted {
                if let (Some(drafter), Some(table)) = (&mut self.drafter, draft_table) {
                    drafter.start_load(table, sequence);
                }
                self.pages.start_load(table, sequence.root, &sequence.tokens, sequence.reusable().len());
                (*phase, deadline) = (Phase::Loading, Instant::now() + LOOK_UP_GRACE);
            }
        }
        for index in (0..self.running.len()).rev() {
            let running @ Running { phase: Phase::Loading, .. } = &mut self.running[index] else { continue };
            self.pages.finish_load(&mut running.table, &running.sequence.tokens, deadline);
            if let (Some(drafter), Some(table)) = (&mut self.drafter, &mut running.draft_table) {
                drafter.finish_load(table, &running.sequence, deadline);
            }
            if !running.tables().any(PageTable::is_loading) {
                self.start_computing(index);
            }
        }
        self.retire();
    }

    /// Where the drafter has less cached than the target, the sequence starts again from there or goes without it.
    fn start_computing(&mut self, index: usize) {
        let Running { sequence, table, draft_table, phase, .. } = &mut self.running[index];
        let lacking = draft_table.as_ref().map_or(0, |own| table.computed().saturating_sub(own.computed()));
        if (1..=WORTH_RECOMPUTING).contains(&lacking) {
            sequence.reuse_limit = table.computed() - lacking;
            return self.requeue(index);
        }
        if let Some(drafter) = self.drafter.as_mut().filter(|_| lacking > 0) {
            drafter.close(draft_table, sequence);
        }
        (*phase, sequence.reuse_limit) = (Phase::Computing, usize::MAX);
        if sequence.reply.admit(sequence.reused(table.computed()), table.hits()) {
            self.counters.prompt_tokens += sequence.tokens.len() as u64;
            self.counters.cached_tokens.add(table.hits());
            self.counters.imported_tokens += sequence.imported().saturating_sub(table.computed()) as u64;
        }
    }
}
