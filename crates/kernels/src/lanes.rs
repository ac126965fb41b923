//! The state of a [run](crate::run), for the back ends that have their picks on the host at once.

use std::borrow::Cow;

use crate::run::{Gained, Lane, LaneChain, OPEN};
use crate::sampling::{Pick, SampleBatch};
use crate::selection::{Chain, Draw, Drawn, Selection};
use crate::{Batch, PAGE_TOKENS};

/// A [`Backend`](crate::Backend)'s operations on a run, made of its `select`, its `sample` and its field `lanes`.
macro_rules! run_on_the_host {
    () => {
        fn start_run(&mut self, lanes: &[$crate::run::Lane], requests: &SampleBatch) -> Result<()> {
            self.lanes = Lanes::new(lanes, requests);
            Ok(())
        }

        fn queue_drafts(
            &mut self,
            selector: &mut Self::Selector,
            logits: &Self::Floats,
            blocks: &Blocks,
            chains: &[$crate::run::LaneChain],
        ) -> Result<()> {
            let selections = self.select(selector, logits, blocks, &self.lanes.chains(chains))?;
            self.lanes.take_drafts(chains, &selections);
            Ok(())
        }

        fn queue_picks(&mut self, logits: &Self::Floats) -> Result<()> {
            let mut picks = Vec::new();
            self.sample(logits, &self.lanes.requests(), &mut picks)?;
            self.lanes.take_picks(picks);
            Ok(())
        }

        fn finish_run(&mut self) -> Result<Vec<Vec<$crate::run::Gained>>> {
            Ok(self.lanes.finish())
        }
    };
}
pub(crate) use run_on_the_host;

#[derive(Default)]
pub(crate) struct Lanes {
    lanes: Vec<Progress>,
    /// Each lane's first row in the next step.
    requests: SampleBatch,
    steps: usize,
}

struct Progress {
    lane: Lane,
    gained: Vec<Gained>,
    /// Each token with its distribution, if it is to make the ratio test.
    draft: Vec<(u32, Option<Drawn>)>,
}

impl Progress {
    fn last(&self) -> u32 {
        self.gained.last().map_or(self.lane.anchor, |last| token_of(&last.pick))
    }

    fn draft(&self) -> &[(u32, Option<Drawn>)] {
        &self.draft[..self.lane.rows - 1]
    }
}

impl Lanes {
    pub fn new(lanes: &[Lane], requests: &SampleBatch) -> Self {
        assert_eq!(lanes.len(), requests.rows.len());
        let lanes = lanes.iter().map(|&lane| Progress { lane, gained: Vec::new(), draft: Vec::new() }).collect();
        Self { lanes, requests: requests.clone(), steps: 0 }
    }

    /// `batch` with its spans where their lanes are.
    pub fn follow<'a>(&self, batch: &'a Batch) -> Cow<'a, Batch> {
        let mut followed = Cow::Borrowed(batch);
        for (index, own) in batch.lanes.iter().map(|&lane| &self.lanes[lane]).enumerate() {
            let Batch { tokens, groups, .. } = followed.to_mut();
            for span in groups.iter_mut().map(|group| &mut group.spans[index]) {
                span.first_slot -= self.steps * own.lane.rows - own.gained.len();
                span.pages.end = span.pages.start + span.slots().end.div_ceil(PAGE_TOKENS);
            }
            for (row, token) in
                tokens[batch.spans()[index].rows.clone()].iter_mut().enumerate().filter(|(_, token)| **token == OPEN)
            {
                *token = row.checked_sub(1).map_or(own.last(), |drafted| own.draft()[drafted].0);
            }
        }
        followed
    }

    pub fn chains(&self, chains: &[LaneChain]) -> Vec<Chain> {
        let moved = |&LaneChain { lane, chain }: &LaneChain| {
            chain.moved_on(self.lanes[lane].gained.len() as u32, self.lanes[lane].last())
        };
        chains.iter().map(moved).collect()
    }

    pub fn take_drafts(&mut self, chains: &[LaneChain], selections: &[Selection]) {
        for (LaneChain { lane, chain }, draft) in chains.iter().zip(selections.chunks(selections.len() / chains.len()))
        {
            let tested = |drawn| (chain.draw != Draw::SharedNoise).then_some(drawn);
            let guess = |selection: &Selection| selection.map_or((0, None), |drawn| (drawn.token, tested(drawn)));
            self.lanes[*lane].draft = draft.iter().map(guess).collect();
        }
    }

    /// Those of all rows in the next step.
    pub fn requests(&self) -> SampleBatch {
        let mut all = SampleBatch { adjustments: self.requests.adjustments.clone(), ..SampleBatch::default() };
        for (own, first) in self.lanes.iter().zip(&self.requests.rows) {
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

    pub fn take_picks(&mut self, picks: Vec<Pick>) {
        let mut picks = picks.into_iter();
        self.steps += 1;
        for (index, own) in self.lanes.iter_mut().enumerate() {
            own.lane.assert_fits(self.steps);
            let mut counts = true;
            for (row, pick) in picks.by_ref().take(own.lane.rows).enumerate() {
                counts = counts && (row == 0 || own.draft[row - 1].0 == own.last());
                if counts {
                    let before = self.requests.rows[index].clone();
                    self.requests.rows[index] = self.requests.row_after(&before, token_of(&pick));
                    own.gained.push(Gained { row, pick });
                }
            }
        }
    }

    pub fn finish(&mut self) -> Vec<Vec<Gained>> {
        std::mem::take(self).lanes.into_iter().map(|own| own.gained).collect()
    }
}

fn token_of(pick: &Pick) -> u32 {
    pick.as_ref().map_or(0, |picked| picked.token)
}
