//! Grammar masks, which other threads compute while a step's forward pass runs. See [`crate::masks`].

use std::time::Instant;

use rekindle_executor::Step;

use super::{Running, Scheduler};
use crate::jobs::Job;

impl Scheduler {
    /// The jobs that compute the masks of the step that was last planned. Call it once for each step.
    pub fn take_mask_jobs(&mut self) -> Vec<Job> {
        let mut jobs = Vec::new();
        for Running { sequence, .. } in &mut self.running {
            sequence.reply.grammar.iter_mut().for_each(|grammar| grammar.start(sequence.request_id, &mut jobs));
        }
        jobs
    }

    /// Takes in the masks that come by `deadline`, and returns whether the step under way then has all that it needs.
    pub fn collect_masks(&mut self, deadline: Instant) -> bool {
        // A sequence may have been preempted with its mask still to come.
        let sequences = self.running.iter_mut().map(|running| &mut running.sequence).chain(&mut self.waiting);
        let grammars = sequences.filter_map(|sequence| sequence.reply.grammar.as_mut());
        grammars.map(|grammar| grammar.collect(deadline)).filter(|has_all| !has_all).count() == 0
    }

    /// Writes the collected masks into `step`. The rows that lack theirs are sampled too, but will not count.
    pub fn apply_masks(&mut self, step: &mut Step) {
        for running in &mut self.running {
            if let Some(grammar) = &mut running.sequence.reply.grammar {
                running.unmasked = grammar.apply(&mut step.sampling.masks);
                self.counters.late_masks += running.unmasked as u64;
            }
        }
    }

    /// Whether all sequences belong to one request that is still wanted, so that a wait for it holds up nobody else.
    pub fn serves_one_request(&self) -> bool {
        let mut sequences = self.running.iter().map(|running| &running.sequence).chain(&self.waiting).peekable();
        let request_id = sequences.peek().map(|first| first.request_id);
        sequences.all(|sequence| Some(sequence.request_id) == request_id && !sequence.reply.is_cancelled())
    }
}
