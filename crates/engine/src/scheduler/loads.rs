//! The way from admission to the first step: loads from the lower tiers, during which other sequences go on.

use std::time::{Duration, Instant};

use rekindle_cache::{LoadState, Retry};

use super::{Phase, Running, Scheduler};

/// How long a step waits for new look-ups in the lower tiers. Most miss at once, and need not lose a step over it.
const LOOK_UP_GRACE: Duration = Duration::from_millis(1);

impl Scheduler {
    /// Asks the lower tiers for what new sequences lack, and lets those whose load has ended be computed.
    pub(super) fn advance_loads(&mut self) {
        let mut deadline = Instant::now();
        for Running { sequence, pages, phase, .. } in &mut self.running {
            if *phase == Phase::Admitted {
                self.cache.start_load(pages, &sequence.lookup());
                (*phase, deadline) = (Phase::Loading, Instant::now() + LOOK_UP_GRACE);
            }
        }
        for index in (0..self.running.len()).rev() {
            let Running { sequence, pages, phase: Phase::Loading, .. } = &mut self.running[index] else { continue };
            match self.cache.finish_load(pages, &sequence.lookup(), deadline) {
                LoadState::Loading => {}
                LoadState::Ready => self.start_computing(index),
                LoadState::Retry(retry) => {
                    sequence.retry = retry;
                    self.requeue(index);
                }
            }
        }
        self.retire();
    }

    fn start_computing(&mut self, index: usize) {
        let Running { sequence, pages, phase, .. } = &mut self.running[index];
        (*phase, sequence.retry) = (Phase::Computing, Retry::default());
        if sequence.reply.admit(sequence.reused(pages.computed()), pages.hits()) {
            self.counters.prompt_tokens += sequence.tokens.len() as u64;
            self.counters.cached_tokens.add(pages.hits());
            self.counters.imported_tokens += sequence.imported().saturating_sub(pages.hits().total()) as u64;
        }
    }
}
