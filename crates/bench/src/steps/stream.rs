//! One greedy stream, driven through the executor alone. Every call goes on from the same prompt.

use anyhow::{Result, bail};
use rekindle_executor::{Executor, MultiStepDecode, Options, PageOp, Placement, ScheduledSequence, Step};
use rekindle_kernels::multi_step::DecodeSequence;
use rekindle_kernels::sampling::{NoiseKey, SampleBatch, SampleRow};
use rekindle_kernels::selection::{Chain, Draw};
use rekindle_kernels::state::{MAX_UNCONFIRMED, StateSpan};
use rekindle_kernels::{Batch, PAGE_TOKENS, PageCopy, PageId, Slots};
use rekindle_models::Checkpoint;

use crate::text::PASSAGES;

/// More than any call adds to the prompt.
const SPARE_TOKENS: usize = 3 * PAGE_TOKENS;

pub(super) struct Stream {
    executor: Box<dyn Executor>,
    /// For each of the model's groups.
    tables: Vec<Vec<PageId>>,
    drafter_table: Option<Vec<PageId>>,
    /// The pages of any recurrent state, and of its copy from before the anchor.
    state: Option<[Vec<PageId>; 2]>,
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
        let state = tables.pop_if(|_| executor.placement().layout.state_group().is_some());
        let state = state.map(|mut pages| [pages.split_off(pages.len() / 2), pages]);
        let drafter_table = tables.pop_if(|_| capacity.drafter.is_some());
        let mut stream = Self { executor, tables, drafter_table, state, anchor: (prompt[depth], depth) };
        for (index, chunk) in prompt[..depth].chunks(capacity.chunk).enumerate() {
            let mut step = stream.step(chunk, index * capacity.chunk, 0);
            step.batch.outputs.clear();
            stream.run(step)?;
        }
        stream.copy_state(0, 1)?;
        Ok(stream)
    }

    /// Makes it ready for the next call, which a recurrent state is not by itself.
    pub fn rewind(&mut self) -> Result<()> {
        self.copy_state(1, 0)
    }

    fn copy_state(&mut self, from: usize, to: usize) -> Result<()> {
        let Some((group, state)) = self.placement().layout.state_group().zip(self.state.as_ref()) else {
            return Ok(());
        };
        let copy = |(&from, &to)| PageOp::Copy { group, copy: PageCopy { from, to, tokens: PAGE_TOKENS } };
        Ok(self.executor.prepare_pages(&Vec::from_iter(state[from].iter().zip(&state[to]).map(copy)))?)
    }

    fn state_span(&self, confirmed: usize) -> Option<StateSpan> {
        self.state.as_ref().map(|[pages, _]| StateSpan { pages: pages.clone(), confirmed, snapshots: Vec::new() })
    }

    pub fn placement(&self) -> &Placement {
        self.executor.placement()
    }

    /// The tokens of `steps` steps in one call. Each has `rows` rows, of which all but one verify the drafter's tokens.
    /// A recurrent state cannot run far ahead of the host, so there it may take several calls, as it would the engine.
    pub fn decode(&mut self, steps: usize, rows: usize) -> Result<Vec<u32>> {
        let at_once = if self.state.is_some() { (1 + MAX_UNCONFIRMED) / rows } else { steps };
        let mut tokens = vec![self.anchor.0];
        for done in (0..steps).step_by(at_once) {
            let anchor = (tokens[tokens.len() - 1], self.anchor.1 + tokens.len() - 1);
            tokens.extend(self.decode_from(anchor, at_once.min(steps - done), rows)?);
        }
        Ok(tokens.split_off(1))
    }

    fn decode_from(&mut self, (anchor, anchor_slot): (u32, usize), steps: usize, rows: usize) -> Result<Vec<u32>> {
        let drafts = rows > 1;
        let scheduled = ScheduledSequence {
            sequence: DecodeSequence { anchor, rows },
            slots: self.tables.iter().map(|table| Slots::new(anchor_slot, table).into()).collect(),
            drafter_slots: self
                .drafter_table
                .as_ref()
                .filter(|_| drafts)
                .map(|table| Slots::new(anchor_slot, table).into()),
            state: self.state_span(anchor_slot + 1),
            chain: drafts.then_some(Chain {
                anchor,
                temperature: 0.0,
                noise: NoiseKey::default(),
                draw: Draw::SharedNoise,
            }),
        };
        let sampling = SampleBatch { rows: vec![SampleRow::default()], ..SampleBatch::default() };
        let accepted = self.executor.multi_step_decode(&MultiStepDecode {
            steps,
            sequences: vec![scheduled],
            sampling,
            ..MultiStepDecode::default()
        })?;
        accepted.into_iter().flatten().map(|accepted| Ok(accepted.sample?.token)).collect()
    }

    /// `count` plain steps, in a call each.
    pub fn decode_singly(&mut self, count: usize) -> Result<Vec<u32>> {
        let (anchor, first_slot) = self.anchor;
        let mut tokens = vec![anchor];
        for index in 0..count {
            tokens.extend(self.run(self.step(&tokens[index..], first_slot + index, 0))?);
        }
        Ok(tokens.split_off(1))
    }

    /// The sampled tokens after the anchor and after each token of `draft`.
    pub fn verify(&mut self, draft: &[u32]) -> Result<Vec<u32>> {
        self.run(self.step(&[&[self.anchor.0], draft].concat(), self.anchor.1, draft.len()))
    }

    /// So many of the last `tokens` are `drafted`.
    fn step(&self, tokens: &[u32], first_slot: usize, drafted: usize) -> Step {
        let batch = |tables: &[Vec<PageId>]| {
            let mut batch = Batch::default();
            batch.outputs = batch.push(tokens, tables.iter().map(|table| Slots::new(first_slot, table))).collect();
            batch
        };
        let states = Vec::from_iter(self.state_span(first_slot + tokens.len() - drafted));
        Step {
            batch: Batch { states, ..batch(&self.tables) },
            features: batch(self.drafter_table.as_slice()),
            ..Step::default()
        }
    }

    fn run(&mut self, mut step: Step) -> Result<Vec<u32>> {
        step.sampling.rows = vec![SampleRow::default(); step.batch.outputs.len()];
        let mut samples = Vec::new();
        self.executor.step(&step, &mut samples)?;
        samples.into_iter().map(|sample| Ok(sample?.token)).collect()
    }
}
