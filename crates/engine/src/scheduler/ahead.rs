//! The rows of a step that go beyond a sequence's known tokens: drafts to verify.

use rekindle_kernels::sampling::SampleResult;

use super::{Running, Scheduler};
use crate::DraftCounts;
use crate::reply::Progress;

impl Running {
    /// Takes the sampled tokens of its rows ahead for as long as each row was given the right token. Returns how many.
    pub(super) fn take_ahead(
        &mut self,
        samples: impl Iterator<Item = SampleResult>,
        counts: &mut DraftCounts,
    ) -> usize {
        let draft = std::mem::take(&mut self.sequence.speculation.draft);
        let (mut taken, mut on_track) = (0, true);
        for (index, sample) in samples.take(std::mem::take(&mut self.ahead)).enumerate() {
            // A fault may be the draft's. If it is not, the next step meets it again.
            on_track &= !self.ended && self.sequence.tokens.last() == Some(&draft[index].token) && sample.is_ok();
            if on_track {
                counts.accepted[index] += 1;
                self.ended = self.sequence.take(sample) == Progress::Ended;
                taken += 1;
            }
        }
        taken
    }
}

impl Scheduler {
    /// Gives up to `spare` further rows to the drafted tokens that are most worth them.
    pub(super) fn share_out_drafts(&mut self, spare: usize) {
        let decoding: Vec<_> = self.running.iter_mut().filter(|running| running.is_decoding()).collect();
        let prospects = decoding.iter().map(|Running { sequence, .. }| {
            let draft = &sequence.speculation.draft;
            sequence.speculation.prospect(sequence.reply.allowed(&draft[..sequence.most_ahead().min(draft.len())]))
        });
        let granted = self.costs.grant(prospects.collect(), spare);
        for (Running { sequence, pages, ahead, .. }, granted) in decoding.into_iter().zip(granted) {
            *ahead = self.cache.reserve_towards(pages, sequence.tokens.len() + granted) - sequence.tokens.len();
            sequence.speculation.grant(*ahead);
            if *ahead > 0 {
                self.counters.drafts.count(*ahead, sequence.speculation.from_model);
            }
        }
    }
}
