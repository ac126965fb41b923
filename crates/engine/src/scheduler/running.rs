//! A sequence that has pages.

use rekindle_cache::{CacheManager, SequencePages};
use rekindle_kernels::sampling::SampleResult;
use rekindle_kernels::state::StateSpan;

use super::copies::CopyResult;
use crate::Stats;
use crate::reply::Progress;
use crate::sequence::Sequence;

pub(super) struct Running {
    pub sequence: Sequence,
    pub pages: SequencePages,
    pub phase: Phase,
    pub awaits_drafter: bool,
    /// Its tokens in the step under way, and its rows beyond those.
    pub scheduled: usize,
    pub ahead: usize,
    /// How many of its last rows in that step were sampled without their grammar masks, and so do not count.
    pub unmasked: usize,
    /// Where the result arrives while it is [`Phase::Copying`].
    pub copy: Option<CopyResult>,
    pub ended: bool,
    /// It started ahead of an earlier request.
    pub overtook: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Phase {
    /// It has its pages, and what the device had of its prefix.
    Admitted,
    /// Lower tiers are writing to its pages, so it can be neither computed nor dropped.
    Loading,
    Computing,
    /// Another thread imports or exports its KV, so it can be neither computed nor dropped.
    Copying,
}

impl Running {
    pub fn new(sequence: Sequence, pages: SequencePages) -> Self {
        Self {
            sequence,
            pages,
            phase: Phase::Admitted,
            awaits_drafter: false,
            scheduled: 0,
            ahead: 0,
            unmasked: 0,
            copy: None,
            ended: false,
            overtook: false,
        }
    }

    /// Its known tokens that are neither computed nor in the step under way.
    pub fn remaining(&self) -> usize {
        self.sequence.tokens.len() - self.pages.computed() - self.scheduled
    }

    /// Whether the next step may have rows for it.
    pub fn is_ready(&self) -> bool {
        self.phase == Phase::Computing && !self.sequence.reply.awaits_mask()
    }

    pub fn is_decoding(&self) -> bool {
        let Self { sequence, pages, .. } = self;
        self.is_ready() && sequence.reply.generated() > 0 && pages.computed() + 1 == sequence.tokens.len()
    }

    /// Takes its part of a step's `samples` and `weights`, and returns how many of its tokens are computed now.
    pub fn take_step(
        &mut self,
        samples: &mut impl Iterator<Item = SampleResult>,
        weights: &mut impl Iterator<Item = Vec<u64>>,
        counters: &mut Stats,
    ) -> usize {
        let Self { sequence, pages, scheduled, ahead, unmasked, ended, .. } = self;
        let (unmasked_ahead, unmasked) = ((*ahead).min(*unmasked), std::mem::take(unmasked));
        *ahead -= unmasked_ahead;
        let slots = pages.computed()..pages.computed() + std::mem::take(scheduled) - (unmasked - unmasked_ahead);
        let (imported, generated) = (sequence.imported(), sequence.reply.generated());
        sequence.take_weights(&slots, weights);
        if !slots.is_empty() && (imported + 1..sequence.tokens.len()).contains(&slots.end) {
            sequence.reply.report_prefill(slots.end - imported);
        }
        for sample in samples.by_ref().take(sequence.outputs(slots.clone()).len()) {
            *ended = *ended || sequence.take(sample) == Progress::Ended;
        }
        let end = slots.end + self.take_ahead(&mut *samples, &mut counters.drafts);
        samples.take(unmasked).for_each(drop);
        counters.computed_tokens += (end - slots.start) as u64;
        counters.generated_tokens += (self.sequence.reply.generated() - generated) as u64;
        end
    }

    /// Records that its first `end` tokens are computed.
    pub fn commit(&mut self, end: usize, cache: &mut CacheManager) {
        let Self { sequence, pages, .. } = self;
        if pages.state().is_some() {
            let first_new = (pages.computed() + 1).max(sequence.tokens.len() - sequence.reply.generated());
            sequence.tags_from(first_new).for_each(|position| pages.add_resume_point(position));
        }
        cache.commit(pages, &sequence.tokens[..sequence.public()], end);
    }

    /// Its recurrent state for a step that has `known` of its tokens, and perhaps guesses after them.
    pub fn plan_state(
        &mut self,
        known: usize,
        cache: &mut CacheManager,
        spare_snapshots: &mut usize,
    ) -> Option<StateSpan> {
        let public = &self.sequence.tokens[..self.sequence.public()];
        let confirmed = self.sequence.settled_end().min(self.pages.computed() + known);
        cache.plan_state(&mut self.pages, public, confirmed, spare_snapshots)
    }
}
