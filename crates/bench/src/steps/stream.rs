//! One greedy stream, driven through the executor alone. Every call goes on from the same prompt.

use anyhow::{Result, bail};
use rekindle_executor::{Executor, MultiStepDecode, Options, Placement, ScheduledSequence, Step};
use rekindle_kernels::multi_step::DecodeSequence;
use rekindle_kernels::sampling::{NoiseKey, SampleBatch, SampleRow};
use rekindle_kernels::selection::{Chain, Draw};
use rekindle_kernels::{Batch, PAGE_TOKENS, PageId, Slots};
use rekindle_models::Checkpoint;

use crate::text::PASSAGES;

/// More than any call adds to the prompt.
const SPARE_TOKENS: usize = 3 * PAGE_TOKENS;

pub(super) struct Stream {
    executor: Box<dyn Executor>,
    /// For each of the model's groups.
    tables: Vec<Vec<PageId>>,
    drafter_table: Option<Vec<PageId>>,
    /// The prompt's last token, which is not computed yet, and its slot.
    anchor: (u32, usize),
}

impl Stream {
    pub fn load(checkpoint: &Checkpoint, options: &Options, depth: usize) -> Result<Self> {
        let executor = rekindle_executor::load(checkpoint, options)?.executor;
        let capacity = executor.placement().capacity;
        let tables = executor.placement().layout.separate_tables((depth + SPARE_TOKENS).div_ceil(PAGE_TOKENS));
        let Some(mut tables) = tables.filter(|_| depth + SPARE_TOKENS <= checkpoint.spec().context_length) else {
            bail!("a depth of {depth} takes {} tokens, but fewer fit; ask for less", depth + SPARE_TOKENS)
        };
        let prompt: Vec<u32> =
            checkpoint.tokenizer()?.encode_text(PASSAGES)?.into_iter().cycle().take(depth + 1).collect();
        let drafter_table = tables.pop_if(|_| capacity.drafter.is_some());
        let mut stream = Self { executor, tables, drafter_table, anchor: (prompt[depth], depth) };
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
        let scheduled = ScheduledSequence {
            sequence: DecodeSequence { anchor, rows },
            slots: self.tables.iter().map(|table| Slots::new(anchor_slot, table).into()).collect(),
            drafter_slots: self
                .drafter_table
                .as_ref()
                .filter(|_| drafts)
                .map(|table| Slots::new(anchor_slot, table).into()),
            chain: drafts.then_some(Chain {
                anchor,
                temperature: 0.0,
                noise: NoiseKey::default(),
                draw: Draw::SharedNoise,
            }),
        };
        let sampling = SampleBatch { rows: vec![SampleRow::default()], ..SampleBatch::default() };
        let accepted =
            self.executor.multi_step_decode(&MultiStepDecode { steps, sequences: vec![scheduled], sampling })?;
        accepted.into_iter().flatten().map(|accepted| Ok(accepted.sample?.token)).collect()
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

    /// The sampled tokens after the anchor and after each token of `draft`.
    pub fn verify(&mut self, draft: &[u32]) -> Result<Vec<u32>> {
        self.run(self.step(&[&[self.anchor.0], draft].concat(), self.anchor.1))
    }

    fn step(&self, tokens: &[u32], first_slot: usize) -> Step {
        let batch = |tables: &[Vec<PageId>]| {
            let mut batch = Batch::default();
            batch.outputs = batch.push(tokens, tables.iter().map(|table| Slots::new(first_slot, table))).collect();
            batch
        };
        Step { batch: batch(&self.tables), features: batch(self.drafter_table.as_slice()), ..Step::default() }
    }

    fn run(&mut self, mut step: Step) -> Result<Vec<u32>> {
        step.sampling.rows = vec![SampleRow::default(); step.batch.outputs.len()];
        let mut samples = Vec::new();
        self.executor.step(&step, &mut samples)?;
        samples.into_iter().map(|sample| Ok(sample?.token)).collect()
    }
}
