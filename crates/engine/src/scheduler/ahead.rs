//! The rows of a step that go beyond a sequence's known tokens: drafts to verify, or further steps.

use rekindle_executor::{Block, Drafted, Step, Verify};
use rekindle_kernels::sampling::Pick;
use rekindle_kernels::{Batch, PAGE_TOKENS};

use super::{Phase, Running, Scheduler};
use crate::reply::Progress;
use crate::{DraftCounts, Drafting};

/// Steps that run together hold up new requests and streamed tokens for at most about this many seconds.
const LONGEST_RUN: f32 = 0.015;
/// A run may pass a stop token or a good guess, so it gains a step only for every so many tokens without either.
const TOKENS_FOR_A_STEP: usize = 6;

impl Running {
    fn is_decoding(&self) -> bool {
        let Self { sequence, table, phase, .. } = self;
        *phase == Phase::Computing && sequence.reply.generated() > 0 && table.computed() + 1 == sequence.tokens.len()
    }

    /// Takes the picks of its rows ahead for as long as each row was given the right token. Returns how many those were.
    pub(super) fn take_ahead(&mut self, picks: impl Iterator<Item = Pick>, counts: &mut DraftCounts) -> usize {
        let draft = std::mem::take(&mut self.sequence.speculation.draft);
        let (mut taken, mut on_track) = (0, true);
        for (index, pick) in picks.take(std::mem::take(&mut self.ahead)).enumerate() {
            let guessed = draft.get(index).map(|guess| self.sequence.tokens.last() == Some(&guess.token));
            // A fault may be the draft's. If it is not, the next step meets it again.
            on_track &= !self.ended && guessed != Some(false) && pick.is_ok();
            if on_track {
                if guessed.is_some() {
                    counts.accepted[index] += 1;
                }
                self.ended = self.sequence.take(pick) == Progress::Ended;
                taken += 1;
            }
        }
        taken
    }
}

impl Scheduler {
    /// Makes each decoding sequence's suffix draft, and returns the blocks that the drafter is to draft from.
    pub fn draft(&mut self) -> Vec<Block> {
        let decoding = self.running.iter().filter(|running| running.is_decoding()).count();
        let (price, mut blocks) = (self.costs.drafter_share(decoding), Vec::new());
        for running in &mut self.running {
            running.awaits_drafter = false;
            if !running.is_decoding() || running.sequence.most_ahead() == 0 {
                continue;
            }
            let Running { sequence, draft_table, awaits_drafter, .. } = running;
            sequence.speculation.draft_suffix(&self.history);
            let (Some(capacity), Some(drafter), Some(table)) = (self.capacity.drafter, &mut self.drafter, draft_table)
            else {
                continue;
            };
            let anchor_slot = sequence.tokens.len() - 1;
            *awaits_drafter = blocks.len() < capacity.blocks
                && sequence.speculation.wants_model(capacity.depth, price)
                && drafter.pages.reserve(table, anchor_slot + capacity.slots);
            if *awaits_drafter {
                let chain = sequence.reply.chain(sequence.tokens[anchor_slot], self.verify);
                blocks.push(Block { chain, anchor_slot, pages: table.pages().to_vec() });
            }
        }
        blocks
    }

    /// Takes the drafter's answers to those `blocks`.
    pub fn take_drafts(&mut self, blocks: &[Block], drafts: &[Vec<Drafted>]) {
        let waiting = self.running.iter_mut().filter(|running| running.awaits_drafter);
        for ((running, block), draft) in waiting.zip(blocks).zip(drafts) {
            running
                .sequence
                .speculation
                .offer(draft, self.verify == Verify::Rejection && block.chain.temperature > 0.0);
        }
    }

    /// Gives up to `room` further rows to the drafted tokens that are most worth them.
    pub(super) fn share_out_drafts(&mut self, mut room: usize) {
        let mut decoding: Vec<_> = self.running.iter_mut().filter(|running| running.is_decoding()).collect();
        let mut survivals = Vec::new();
        for running in &mut decoding {
            let (most, sequence) = (running.sequence.most_ahead(), &mut running.sequence);
            let draft = &sequence.speculation.draft[..most.min(sequence.speculation.draft.len())];
            let draft = &draft[..sequence.reply.allowed(draft)];
            let adaptive = sequence.speculation.mode == Drafting::Adaptive;
            running.ahead = if adaptive { 0 } else { draft.len().min(room) };
            room -= running.ahead;
            survivals.push(draft.iter().filter(|_| adaptive).map(|guess| guess.survival).collect());
        }
        for (running, granted) in decoding.into_iter().zip(self.costs.share_out(&survivals, room)) {
            let Running { sequence, table, ahead, .. } = running;
            *ahead += granted;
            if !self.pages.reserve(table, sequence.tokens.len() + *ahead) {
                *ahead = table.pages().len() * PAGE_TOKENS - sequence.tokens.len();
            }
            sequence.speculation.grant(*ahead);
            if *ahead > 0 {
                self.counters.drafts.drafts += 1;
                self.counters.drafts.from_model += u64::from(sequence.speculation.from_model);
                self.counters.drafts.tokens += *ahead as u64;
            }
        }
    }

    /// Lets further steps follow `step` at once, if the host would have nothing to add to them.
    pub(super) fn plan_later_steps(&mut self, step: &mut Step) {
        let needs_host = |running: &Running| {
            !running.is_decoding()
                || running.ahead > 0
                || running.draft_table.is_some()
                || running.sequence.reply.has_grammar()
        };
        if self.running.is_empty() || self.running.iter().any(needs_host) {
            return;
        }
        let mut later =
            self.running.iter().map(|running| running.sequence.most_ahead()).fold(self.capacity.steps - 1, usize::min);
        if !self.capacity.fixed_steps {
            let in_time = (LONGEST_RUN / self.costs.step(self.running.len()) - 1.0) as usize;
            let earned = self.running.iter().map(|running| running.sequence.speculation.unguessed / TOKENS_FOR_A_STEP);
            later = earned.fold(later.min(in_time), usize::min);
        }
        let mut reserve =
            |running: &mut Running| self.pages.reserve(&mut running.table, running.sequence.tokens.len() + later);
        if later == 0 || !self.running.iter_mut().all(&mut reserve) {
            return;
        }
        step.later.resize(later, Batch { takes_picks: true, ..Batch::default() });
        for Running { sequence, table, ahead, .. } in &mut self.running {
            *ahead = later;
            sequence.speculation.draft.clear();
            for (batch, slot) in step.later.iter_mut().zip(sequence.tokens.len()..) {
                let rows = batch.push(&[0], slot, table.pages(), sequence.packed());
                batch.outputs.extend(rows);
            }
        }
    }
}
