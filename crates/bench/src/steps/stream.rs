//! One greedy stream, driven through the executor alone. Every call goes on from the same prompt.

use anyhow::{Result, ensure};
use rekindle_executor::{Block, Executor, Options, Placement, Step};
use rekindle_kernels::sampling::{NoiseKey, SampleRow};
use rekindle_kernels::selection::{Chain, Draw};
use rekindle_kernels::{Batch, PAGE_TOKENS, PageId};
use rekindle_models::Checkpoint;

use crate::text::PASSAGES;

/// More than any call adds to the prompt.
const ROOM: usize = 2 * PAGE_TOKENS;

pub(super) struct Stream {
    executor: Box<dyn Executor>,
    /// The same ids serve in the drafter's group.
    pages: Vec<PageId>,
    /// The prompt's last token, which is not computed yet, and its slot.
    anchor: (u32, usize),
}

impl Stream {
    pub fn load(checkpoint: &Checkpoint, options: &Options, depth: usize) -> Result<Self> {
        let executor = rekindle_executor::load(checkpoint, options)?.executor;
        let capacity = executor.placement().capacity;
        let room = checkpoint.config().context_length.min(capacity.pages * PAGE_TOKENS);
        ensure!(depth + ROOM <= room, "a depth of {depth} takes {} tokens, but {room} fit; ask for less", depth + ROOM);
        let prompt: Vec<u32> =
            checkpoint.tokenizer()?.encode_text(PASSAGES)?.into_iter().cycle().take(depth + 1).collect();
        let pages = (0..(depth + ROOM).div_ceil(PAGE_TOKENS) as PageId).collect();
        let mut stream = Self { executor, pages, anchor: (prompt[depth], depth) };
        for (index, chunk) in prompt[..depth].chunks(capacity.chunk).enumerate() {
            let mut step = stream.step(chunk, index * capacity.chunk);
            step.batch.outputs.clear();
            stream.run(step)?;
        }
        Ok(stream)
    }

    pub fn placement(&self) -> &Placement {
        self.executor.placement()
    }

    pub fn drafted_tokens(&self) -> usize {
        self.placement().capacity.drafter.map_or(0, |drafter| drafter.depth)
    }

    /// `count` steps in one call.
    pub fn decode(&mut self, count: usize) -> Result<Vec<u32>> {
        let (anchor, slot) = self.anchor;
        let later = (1..count).map(|index| Batch { takes_picks: true, ..self.step(&[0], slot + index).batch });
        self.run(Step { later: later.collect(), ..self.step(&[anchor], slot) })
    }

    /// The same in a call each.
    pub fn decode_singly(&mut self, count: usize) -> Result<Vec<u32>> {
        let (anchor, first_slot) = self.anchor;
        let mut tokens = vec![anchor];
        for index in 0..count {
            tokens.extend(self.run(self.step(&tokens[index..], first_slot + index))?);
        }
        Ok(tokens.split_off(1))
    }

    /// The picks after the anchor and after each token of `draft`.
    pub fn verify(&mut self, draft: &[u32]) -> Result<Vec<u32>> {
        self.run(self.step(&[&[self.anchor.0], draft].concat(), self.anchor.1))
    }

    /// The tokens of `rounds` rounds, each of which verifies up to `most` of the drafter's.
    pub fn draft_and_verify(&mut self, rounds: usize, most: usize) -> Result<Vec<u32>> {
        let mut tokens = vec![self.anchor.0];
        for _ in 0..rounds {
            let (anchor, anchor_slot) = (tokens[tokens.len() - 1], self.anchor.1 + tokens.len() - 1);
            let chain = Chain { anchor, temperature: 0.0, noise: NoiseKey::default(), draw: Draw::SharedNoise };
            let drafts = self.executor.draft(&[Block { chain, anchor_slot, pages: self.pages.clone() }])?;
            let draft: Vec<_> = drafts[0].iter().take(most).map(|drafted| drafted.drawn.token).collect();
            let picks = self.run(self.step(&[&[anchor], &draft[..]].concat(), anchor_slot))?;
            let accepted = draft.iter().zip(&picks).take_while(|(drafted, picked)| drafted == picked).count();
            tokens.extend(&picks[..=accepted]);
        }
        Ok(tokens.split_off(1))
    }

    fn step(&self, tokens: &[u32], first_slot: usize) -> Step {
        let mut batch = Batch::default();
        batch.outputs = batch.push(tokens, first_slot, &self.pages, None).collect();
        Step { features: batch.clone(), batch, ..Step::default() }
    }

    fn run(&mut self, mut step: Step) -> Result<Vec<u32>> {
        step.sampling.rows = vec![SampleRow::default(); step.batch.outputs.len()];
        let mut picks = Vec::new();
        self.executor.run(&step, &mut picks)?;
        picks.into_iter().map(|pick| Ok(pick?.token)).collect()
    }
}
