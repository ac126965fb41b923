//! One greedy stream, driven through the executor alone. Every call goes on from the same prompt.

use anyhow::{Result, ensure};
use rekindle_executor::{Executor, Member, Options, Placement, Run, Step};
use rekindle_kernels::run::Lane;
use rekindle_kernels::sampling::{NoiseKey, SampleBatch, SampleRow};
use rekindle_kernels::selection::{Chain, Draw};
use rekindle_kernels::{Batch, PAGE_TOKENS, PageId, Slots};
use rekindle_models::Checkpoint;

use crate::text::PASSAGES;

/// More than any call adds to the prompt.
const ROOM: usize = 3 * PAGE_TOKENS;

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
        let room = checkpoint.spec().context_length.min(capacity.pages * PAGE_TOKENS);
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

    /// The tokens of `steps` steps in one call. Each has `rows` rows, of which all but one verify the drafter's tokens.
    pub fn decode(&mut self, steps: usize, rows: usize) -> Result<Vec<u32>> {
        let ((anchor, anchor_slot), drafts) = (self.anchor, rows > 1);
        let member = Member {
            lane: Lane { anchor, rows },
            anchor_slot,
            pages: self.pages.clone(),
            packed: None,
            drafter_pages: drafts.then(|| self.pages.clone()),
            chain: drafts.then_some(Chain {
                anchor,
                temperature: 0.0,
                noise: NoiseKey::default(),
                draw: Draw::SharedNoise,
            }),
        };
        let sampling = SampleBatch { rows: vec![SampleRow::default()], ..SampleBatch::default() };
        let gained = self.executor.run(&Run { steps, members: vec![member], sampling })?;
        gained.into_iter().flatten().map(|gained| Ok(gained.pick?.token)).collect()
    }

    /// `count` plain steps, in a call each.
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

    fn step(&self, tokens: &[u32], first_slot: usize) -> Step {
        let mut batch = Batch::default();
        batch.outputs = batch.push(tokens, [Slots::new(first_slot, &self.pages)]).collect();
        Step { features: batch.clone(), batch, ..Step::default() }
    }

    fn run(&mut self, mut step: Step) -> Result<Vec<u32>> {
        step.sampling.rows = vec![SampleRow::default(); step.batch.outputs.len()];
        let mut picks = Vec::new();
        self.executor.step(&step, &mut picks)?;
        picks.into_iter().map(|pick| Ok(pick?.token)).collect()
    }
}
