//! Lets the device run several steps by itself, while the host would have nothing to add to them.

use rekindle_executor::{MultiStepDecode, ScheduledSequence};
use rekindle_kernels::multi_step::{AcceptedToken, DecodeSequence, MAX_SEQUENCE_ROWS};

use super::{Running, Scheduler};
use crate::DraftCounts;
use crate::reply::Progress;

/// A multi-step decode holds up new requests and streamed tokens for at most about this many seconds.
const MAX_SECONDS: f32 = 0.015;
/// It may pass a stop token or a good guess, so it grows by a step only for every so many tokens without either.
const TOKENS_FOR_A_STEP: usize = 6;

impl Scheduler {
    /// Plans a multi-step decode in place of the next step, after [`draft`](Self::draft), if there can be one.
    pub fn plan_multi_step(&mut self) -> Option<MultiStepDecode> {
        let needs_host = |running: &Running| !running.is_decoding() || running.sequence.reply.is_masked();
        if self.capacity.steps < 2 || self.running.is_empty() || self.running.iter().any(needs_host) {
            return None;
        }
        let rows = self.rows_per_step()?;
        let steps = self.steps_to_queue(&rows);
        if steps < 2 || !self.reserve_for_steps(&rows, steps) {
            return None;
        }
        let mut decode =
            MultiStepDecode { steps, draft_vocabulary: self.draft_plan.vocabulary, ..MultiStepDecode::default() };
        let mut spare_snapshots = self.capacity.sequences;
        for (running, rows) in self.running.iter_mut().zip(rows) {
            // The reply may end after any token, so only the first is confirmed.
            let state = running.plan_state(1, &mut self.cache, &mut spare_snapshots);
            let Running { sequence, pages, ahead, .. } = running;
            let (anchor, anchor_slot) = (sequence.tokens[pages.computed()], pages.computed());
            *ahead = rows - 1;
            sequence.speculation.draft.clear();
            sequence.reply.push_sampling_rows(&[], 0, &mut decode.sampling);
            decode.sequences.push(ScheduledSequence {
                sequence: DecodeSequence { anchor, rows },
                slots: pages.tables().iter().map(|table| sequence.slots(table, anchor_slot).into()).collect(),
                drafter_slots: pages.optional().map(|table| sequence.slots(table, anchor_slot).into()),
                state,
                chain: (rows > 1).then(|| sequence.reply.chain(anchor, self.verify)),
            });
        }
        Some(decode)
    }

    /// Takes each sequence's accepted tokens from the multi-step decode that was last planned, of `steps` steps.
    pub fn complete_multi_step(&mut self, steps: usize, accepted: Vec<Vec<AcceptedToken>>) {
        self.count_steps(steps as u64);
        self.counters.later_steps += steps as u64 - 1;
        for (running, accepted) in self.running.iter_mut().zip(accepted) {
            let (start, generated) = (running.pages.computed(), running.sequence.reply.generated());
            let taken = running.take_accepted(&accepted, &mut self.counters.drafts);
            running.commit(start + taken, &mut self.cache);
            self.counters.computed_tokens += taken as u64;
            self.counters.generated_tokens += (running.sequence.reply.generated() - generated) as u64;
        }
        self.retire();
    }

    /// Each sequence's rows in every step. `None` if a draft is worth verifying that only the host can make or judge.
    fn rows_per_step(&self) -> Option<Vec<usize>> {
        let depth = self.draft_plan.depth;
        let prospect = |Running { sequence, awaits_drafter, .. }: &Running| {
            let (speculation, most) = (&sequence.speculation, sequence.most_ahead());
            // Where a number of steps is asked for, drafts give way to a second step.
            let fitting = if self.capacity.fixed_steps { most.saturating_sub(1) / 2 } else { most };
            match awaits_drafter {
                true => speculation.forecast(depth.min(fitting)),
                false => Some(speculation.prospect(most)),
            }
        };
        let prospects: Vec<_> = self.running.iter().map(prospect).collect::<Option<_>>()?;
        let verified = self.costs.grant(prospects, self.capacity.sequences - self.running.len());
        let rows = |(running, count): (&Running, usize)| ((count > 0) == running.awaits_drafter).then_some(1 + count);
        self.running.iter().zip(verified).map(rows).collect()
    }

    fn steps_to_queue(&self, rows: &[usize]) -> usize {
        let fitting = |(running, rows): (&Running, _)| MAX_SEQUENCE_ROWS.min(1 + running.sequence.most_ahead()) / rows;
        let most = self.running.iter().zip(rows).map(fitting).fold(self.capacity.steps, usize::min);
        if self.capacity.fixed_steps {
            return most;
        }
        let all_rows = rows.iter().sum();
        let drafting = if all_rows > rows.len() { self.drafter_time() } else { 0.0 };
        let in_time = (MAX_SECONDS / (self.costs.step(all_rows) + drafting)) as usize;
        let earned = self.running.iter().map(|running| 1 + running.sequence.speculation.unguessed / TOKENS_FOR_A_STEP);
        earned.fold(most.min(in_time), usize::min)
    }

    fn reserve_for_steps(&mut self, rows: &[usize], steps: usize) -> bool {
        let block = self.capacity.drafter.map_or(0, |drafter| drafter.slots);
        self.running.iter_mut().zip(rows).all(|(Running { pages, .. }, &rows)| {
            let end = pages.computed() + steps * rows;
            self.cache.reserve(pages, if rows > 1 { end.max(end - rows + block) } else { end })
        })
    }
}

impl Running {
    /// Takes accepted tokens until the reply ends, and returns how many.
    fn take_accepted(&mut self, accepted: &[AcceptedToken], counts: &mut DraftCounts) -> usize {
        let (verified, mut taken) = (std::mem::take(&mut self.ahead), 0);
        for step in accepted.chunk_by(|_, next| next.row > 0) {
            if verified > 0 {
                counts.count(verified, true);
                self.sequence.speculation.learn_from_multi_step(step.len() - 1, verified);
            }
            for AcceptedToken { row, sample } in step {
                if *row > 0 {
                    counts.accepted[row - 1] += 1;
                }
                taken += 1;
                if self.sequence.take(sample.clone()) == Progress::Ended {
                    self.ended = true;
                    return taken;
                }
            }
        }
        taken
    }
}
