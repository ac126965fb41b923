//! Decides which sequences ask the drafter model for a draft, and for how long a one.

use std::time::Duration;

use rekindle_executor::{Block, DraftCapacity, DraftMethod, DraftVocabulary, Drafted, Verify};

use super::{Running, Scheduler};
use crate::drafting::{Choice, best_passes};

/// What the drafter is to do for the sequences that await it.
#[derive(Clone, Copy, Default)]
pub(super) struct DraftPlan {
    pub depth: usize,
    pub passes: usize,
    pub vocabulary: DraftVocabulary,
}

impl Running {
    fn may_draft(&self) -> bool {
        self.is_decoding() && self.sequence.most_ahead() > 0
    }

    fn may_ask_drafter(&self) -> bool {
        self.may_draft() && self.pages.optional().is_some()
    }
}

impl Scheduler {
    /// Makes each decoding sequence's suffix draft, and returns the blocks that the drafter is to draft from.
    pub fn draft(&mut self) -> Vec<Block> {
        for running in &mut self.running {
            running.awaits_drafter = false;
            if running.may_draft() {
                running.sequence.speculation.draft_suffix(&self.history);
            }
        }
        let Some(capacity) = self.capacity.drafter else { return Vec::new() };
        self.draft_plan = match capacity.method {
            DraftMethod::OnePass => self.plan_one_pass(capacity),
            DraftMethod::PassPerToken { rare_tokens } => self.plan_passes(capacity, rare_tokens),
        };

        let (DraftPlan { depth, vocabulary, .. }, mut blocks) = (self.draft_plan, Vec::new());
        for Running { sequence, pages, awaits_drafter, .. } in &mut self.running {
            let anchor_slot = sequence.tokens.len() - 1;
            *awaits_drafter = *awaits_drafter
                && blocks.len() < capacity.blocks
                && self.cache.reserve(pages, anchor_slot + capacity.slots);
            if let Some(table) = pages.optional().filter(|_| *awaits_drafter) {
                let chain = sequence.reply.chain(sequence.tokens[anchor_slot], self.verify);
                let state_pages = pages.state().map_or(Vec::new(), |state| state.pages().to_vec());
                blocks.push(Block {
                    chain,
                    anchor_slot,
                    pages: table.pages().to_vec(),
                    state_pages,
                    depth,
                    vocabulary,
                });
            }
        }
        blocks
    }

    /// Takes the drafter's answers to those `blocks`.
    pub fn take_drafts(&mut self, blocks: &[Block], drafts: &[Vec<Drafted>]) {
        let waiting = self.running.iter_mut().filter(|running| running.awaits_drafter);
        for ((running, block), draft) in waiting.zip(blocks).zip(drafts) {
            let ratio_test = self.verify == Verify::Rejection && block.chain.temperature > 0.0;
            running.sequence.speculation.offer(draft, ratio_test);
        }
    }

    /// Learns what those answers took.
    pub fn record_drafter_time(&mut self, time: Duration) {
        self.costs.record_drafter_pass(self.draft_plan.vocabulary, time / self.draft_plan.passes as u32);
    }

    /// The expected seconds for the drafts that were last planned.
    pub(super) fn drafter_time(&self) -> f32 {
        self.draft_plan.passes as f32 * self.costs.drafter_pass(self.draft_plan.vocabulary)
    }

    /// Each sequence decides by itself whether a whole block is worth the pass.
    fn plan_one_pass(&mut self, capacity: DraftCapacity) -> DraftPlan {
        let plan = DraftPlan { depth: capacity.depth, passes: 1, vocabulary: DraftVocabulary::Whole };
        let decoding = self.running.iter().filter(|running| running.is_decoding()).count();
        let price = self.costs.drafter_pass(plan.vocabulary) / self.costs.step(decoding);
        for running in self.running.iter_mut().filter(|running| running.may_ask_drafter()) {
            running.awaits_drafter = running.sequence.speculation.wants_model(capacity.depth, price);
        }
        plan
    }

    /// Every further token costs the whole batch a pass, so their number is chosen for all sequences together.
    fn plan_passes(&mut self, capacity: DraftCapacity, rare_tokens: [u32; 2]) -> DraftPlan {
        let mut decoding = Vec::from_iter(self.running.iter_mut().filter(|running| running.is_decoding()));
        let (mut choices, mut eligible, mut vocabulary) = (Vec::new(), 0, DraftVocabulary::Common);
        for running in &mut decoding {
            running.sequence.speculation.priors = self.priors;
            let (speculation, most) = (&running.sequence.speculation, running.sequence.most_ahead());
            let is_eligible = eligible < capacity.blocks && running.may_ask_drafter();
            eligible += usize::from(is_eligible);
            if is_eligible && !speculation.avoids(rare_tokens) {
                vocabulary = DraftVocabulary::Whole;
            }
            let model = is_eligible.then(|| speculation.model_prospect(capacity.depth.min(most)));
            choices.push(Choice { suffix: speculation.prospect(most), model });
        }
        let spare = self.capacity.sequences - decoding.len();
        let best = best_passes(&self.costs, self.costs.drafter_pass(vocabulary), &choices, spare);

        // A retry serves all sequences that can use one, so that theirs do not each cost a pass in another step.
        let may_retry = |running: &Running, choice: &Choice| {
            choice.model.is_some() && !running.sequence.speculation.has_good_suffix()
        };
        let retries = decoding
            .iter()
            .zip(&choices)
            .any(|(running, choice)| may_retry(running, choice) && running.sequence.speculation.is_rested());
        for ((running, choice), is_asking) in decoding.iter_mut().zip(&choices).zip(best.asking) {
            running.awaits_drafter = is_asking || (retries && may_retry(running, choice));
        }
        let passes = best.count.max(usize::from(retries));
        DraftPlan { depth: passes, passes, vocabulary }
    }
}
