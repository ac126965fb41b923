//! The state of a [multi-step decode](super), for back ends that have their sampled tokens on the host at once.

use std::borrow::Cow;

use super::{AcceptedToken, DecodeSequence, OPEN, SequenceChain};
use crate::sampling::{SampleBatch, SampleResult};
use crate::selection::{Chain, Draw, Drawn, Selection};
use crate::{Batch, PAGE_TOKENS};

/// A [`Backend`](crate::Backend)'s multi-step operations, made of its `select`, `sample` and field `multi_step`.
macro_rules! multi_step_on_the_host {
    () => {
        fn start_multi_step(
            &mut self,
            sequences: &[$crate::multi_step::DecodeSequence],
            requests: &SampleBatch,
        ) -> Result<()> {
            self.multi_step = MultiStepState::new(sequences, requests);
            Ok(())
        }

        fn queue_drafts(
            &mut self,
            selector: &mut Self::Selector,
            logits: &Self::Floats,
            blocks: &Blocks,
            chains: &[$crate::multi_step::SequenceChain],
            drafted: usize,
        ) -> Result<()> {
            let selections = self.select(selector, logits, blocks, &self.multi_step.chains(chains, drafted))?;
            self.multi_step.take_drafts(chains, drafted, &selections);
            Ok(())
        }

        fn queue_sampling(&mut self, logits: &Self::Floats) -> Result<()> {
            let mut samples = Vec::new();
            self.sample(logits, &self.multi_step.requests(), &mut samples)?;
            self.multi_step.take_samples(samples);
            Ok(())
        }

        fn finish_multi_step(&mut self) -> Result<Vec<Vec<$crate::multi_step::AcceptedToken>>> {
            Ok(self.multi_step.finish())
        }
    };
}
pub(crate) use multi_step_on_the_host;

#[derive(Default)]
pub(crate) struct MultiStepState {
    sequences: Vec<Progress>,
    /// Each sequence's first row in the next step.
    requests: SampleBatch,
    steps: usize,
}

struct Progress {
    sequence: DecodeSequence,
    accepted: Vec<AcceptedToken>,
    /// Each token with its distribution, if it is to make the ratio test.
    draft: Vec<(u32, Option<Drawn>)>,
}

impl Progress {
    fn last(&self) -> u32 {
        self.accepted.last().map_or(self.sequence.anchor, |last| token_of(&last.sample))
    }

    fn draft(&self) -> &[(u32, Option<Drawn>)] {
        &self.draft[..self.sequence.rows - 1]
    }

    /// The token of one of its rows in this step.
    fn token(&self, row: usize) -> u32 {
        assert!(row < self.sequence.rows);
        row.checked_sub(1).map_or(self.last(), |drafted| self.draft[drafted].0)
    }
}

impl MultiStepState {
    pub fn new(sequences: &[DecodeSequence], requests: &SampleBatch) -> Self {
        assert_eq!(sequences.len(), requests.rows.len());
        let sequences =
            sequences.iter().map(|&sequence| Progress { sequence, accepted: Vec::new(), draft: Vec::new() }).collect();
        Self { sequences, requests: requests.clone(), steps: 0 }
    }

    /// `batch` with its spans where their sequences are.
    pub fn follow<'a>(&self, batch: &'a Batch) -> Cow<'a, Batch> {
        let mut followed = Cow::Borrowed(batch);
        for (index, own) in batch.sequence_ids.iter().map(|&id| &self.sequences[id]).enumerate() {
            let Batch { tokens, groups, .. } = followed.to_mut();
            for span in groups.iter_mut().map(|group| &mut group.spans[index]) {
                span.first_slot -= self.steps * own.sequence.rows - own.accepted.len();
                span.pages.end = span.pages.start + span.slots().end.div_ceil(PAGE_TOKENS);
            }
            for (row, token) in
                tokens[batch.spans()[index].rows.clone()].iter_mut().enumerate().filter(|(_, token)| **token == OPEN)
            {
                *token = own.token(batch.skipped_tokens + row);
            }
        }
        followed
    }

    pub fn chains(&self, chains: &[SequenceChain], drafted: usize) -> Vec<Chain> {
        let moved = |&SequenceChain { sequence_id, chain }: &SequenceChain| {
            let own = &self.sequences[sequence_id];
            chain.moved_on(own.accepted.len() as u32, own.last()).rest_after(drafted, own.token(drafted))
        };
        chains.iter().map(moved).collect()
    }

    pub fn take_drafts(&mut self, chains: &[SequenceChain], drafted: usize, selections: &[Selection]) {
        for (SequenceChain { sequence_id, chain }, draft) in
            chains.iter().zip(selections.chunks(selections.len() / chains.len()))
        {
            let tested = |drawn| (chain.draw != Draw::SharedNoise).then_some(drawn);
            let guess = |selection: &Selection| selection.map_or((0, None), |drawn| (drawn.token, tested(drawn)));
            self.sequences[*sequence_id].draft.splice(drafted.., draft.iter().map(guess));
        }
    }

    /// Those of all rows in the next step.
    pub fn requests(&self) -> SampleBatch {
        let mut all = SampleBatch { adjustments: self.requests.adjustments.clone(), ..SampleBatch::default() };
        for (own, first) in self.sequences.iter().zip(&self.requests.rows) {
            let mut row = first.clone();
            for &(token, drawn) in own.draft() {
                row.draft = drawn.map(|_| all.drafts.len());
                all.drafts.extend(drawn);
                let next = all.row_after(&row, token);
                all.rows.push(std::mem::replace(&mut row, next));
            }
            all.rows.push(row);
        }
        all
    }

    pub fn take_samples(&mut self, samples: Vec<SampleResult>) {
        let mut samples = samples.into_iter();
        self.steps += 1;
        for (index, own) in self.sequences.iter_mut().enumerate() {
            own.sequence.assert_fits(self.steps);
            let mut counts = true;
            for (row, sample) in samples.by_ref().take(own.sequence.rows).enumerate() {
                counts = counts && (row == 0 || own.draft[row - 1].0 == own.last());
                if counts {
                    let before = self.requests.rows[index].clone();
                    self.requests.rows[index] = self.requests.row_after(&before, token_of(&sample));
                    own.accepted.push(AcceptedToken { row, sample });
                }
            }
        }
    }

    pub fn finish(&mut self) -> Vec<Vec<AcceptedToken>> {
        std::mem::take(self).sequences.into_iter().map(|own| own.accepted).collect()
    }
}

fn token_of(sample: &SampleResult) -> u32 {
    sample.as_ref().map_or(0, |sampled| sampled.token)
}
