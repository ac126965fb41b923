//! Sampling on the card. Requests and outcomes lie in pinned memory, so a step ends without a copy.

use super::buffers::{Rows, padded_rows};
use super::defines::{MAX_PARTS, MAX_SHORTLIST, SAMPLER_THREADS};
use super::memory::{Memory, Pinned};
use super::module::{Kernel, Module};
use super::multi_step::MultiStepState;
use super::sample_request::{Needs, Outcome, Request};
use super::stream::{ByValue, Grid, Stream};
use crate::Result;
use crate::multi_step::{AcceptedToken, DecodeSequence, MAX_STEPS};
use crate::sampling::{SampleBatch, SampleResult};

const SURVEY_BYTES: usize = 8 * (3 * MAX_PARTS + 2 + SAMPLER_THREADS + MAX_SHORTLIST);

/// See `Sampler` in sample_request.cu.
#[repr(C)]
struct SamplerArguments {
    logits: u64,
    copies: u64,
    surveys: u64,
    requests: u64,
    lists: u64,
    outcomes: u64,
    sequences: u64,
    sampled_tokens: u64,
    tests: u64,
    size: u32,
    stride: u32,
    parts: u32,
}

pub struct Sampler {
    rank_parts: Kernel,
    weigh_parts: Kernel,
    adjust: Kernel,
    bin_parts: Kernel,
    draw_parts: Kernel,
    sample: Kernel,
    surveys: Memory,
    /// The requests, the lists that they point into, and the outcomes step by step.
    shared: Pinned,
    outcomes_at: usize,
    rows: usize,
    needs: Needs,
    /// Where rows of logits are adjusted.
    copies: Memory,
}

impl Sampler {
    pub fn new(stream: &Stream, module: Module) -> Result<Self> {
        let empty = || Memory::uninitialized(stream.card, 0, "sampling");
        Ok(Self {
            rank_parts: module.kernel("rank_parts")?,
            weigh_parts: module.kernel("weigh_parts")?,
            adjust: module.kernel("adjust")?,
            bin_parts: module.kernel("bin_parts")?,
            draw_parts: module.kernel("draw_parts")?,
            sample: module.kernel("sample")?,
            surveys: empty()?,
            shared: Pinned::zeroed(stream.card, 4 << 20)?,
            outcomes_at: 0,
            rows: 0,
            needs: Needs::default(),
            copies: empty()?,
        })
    }

    pub fn sample(
        &mut self,
        stream: &Stream,
        logits: &Rows,
        batch: &SampleBatch,
        multi_step: &MultiStepState,
        samples: &mut Vec<SampleResult>,
    ) -> Result<()> {
        assert!(multi_step.planned.is_empty(), "a multi-step decode is under way");
        for row in &batch.rows {
            assert!(row.mask.is_none_or(|start| start + logits.width.div_ceil(32) <= batch.masks.len()));
            let tokens = [row.forced, row.draft.map(|index| batch.drafts[index].token)];
            assert!(tokens.into_iter().flatten().all(|token| (token as usize) < logits.width));
        }
        self.load(stream, &Vec::from_iter(batch.rows.iter().map(|row| Request::new(row, batch))), batch, 1)?;
        self.launch(stream, logits, multi_step)?;
        stream.wait()?;
        samples.clear();
        samples.extend(self.outcomes(0).iter().zip(self.requests()).map(|(outcome, request)| outcome.result(request)));
        Ok(())
    }

    pub fn start_multi_step(
        &mut self,
        stream: &Stream,
        sequences: &[DecodeSequence],
        batch: &SampleBatch,
    ) -> Result<()> {
        assert_eq!(sequences.len(), batch.rows.len());
        let mut requests = Vec::new();
        for ((&DecodeSequence { rows, .. }, row), sequence_id) in sequences.iter().zip(&batch.rows).zip(0..) {
            assert!(row.mask.is_none() && row.draft.is_none() && row.forced.is_none());
            requests.extend((0..rows as u32).map(|ahead| Request::new(row, batch).in_sequence(sequence_id, ahead)));
        }
        self.load(stream, &requests, batch, MAX_STEPS)
    }

    pub fn queue_sampling(&mut self, stream: &Stream, logits: &Rows, multi_step: &mut MultiStepState) -> Result<()> {
        assert_eq!(
            self.rows,
            (0..multi_step.planned.len()).map(|index| multi_step.sequence(index).rows).sum::<usize>()
        );
        self.launch(stream, logits, multi_step)?;
        multi_step.steps += 1;
        Ok(())
    }

    pub fn finish_multi_step(
        &self,
        stream: &Stream,
        multi_step: &mut MultiStepState,
    ) -> Result<Vec<Vec<AcceptedToken>>> {
        stream.wait()?;
        let mut accepted = vec![Vec::new(); std::mem::take(&mut multi_step.planned).len()];
        for outcomes in (0..std::mem::take(&mut multi_step.steps)).map(|step| self.outcomes(step)) {
            for (first, request) in self.requests().iter().enumerate().filter(|(_, request)| request.ahead == 0) {
                let counted = outcomes[first..][..outcomes[first].counted as usize].iter().enumerate();
                accepted[request.sequence_id as usize]
                    .extend(counted.map(|(row, outcome)| AcceptedToken { row, sample: outcome.result(request) }));
            }
        }
        Ok(accepted)
    }

    fn requests(&self) -> &[Request] {
        bytemuck::cast_slice(&self.shared[..self.rows * size_of::<Request>()])
    }

    fn outcomes(&self, step: usize) -> &[Outcome] {
        let bytes = self.rows * size_of::<Outcome>();
        bytemuck::cast_slice(&self.shared[self.outcomes_at + step * bytes..][..bytes])
    }

    /// Writes the requests where the card reads them, and allocates for the outcomes of `steps` steps.
    fn load(&mut self, stream: &Stream, requests: &[Request], batch: &SampleBatch, steps: usize) -> Result<()> {
        let sections: [&[u8]; _] = [
            bytemuck::cast_slice(requests),
            bytemuck::cast_slice(&batch.masks),
            bytemuck::cast_slice(&batch.adjustments),
            bytemuck::cast_slice(&batch.drafts),
        ];
        (self.rows, self.outcomes_at) = (requests.len(), 0);
        let end = sections.iter().map(|bytes| bytes.len()).sum::<usize>() + steps * self.rows * size_of::<Outcome>();
        if self.shared.len() < end {
            self.shared = Pinned::zeroed(stream.card, end.next_power_of_two())?;
        }
        for bytes in sections {
            self.shared[self.outcomes_at..][..bytes.len()].copy_from_slice(bytes);
            self.outcomes_at += bytes.len();
        }
        self.needs = Needs::of(&batch.rows);
        Ok(())
    }

    fn launch(&mut self, stream: &Stream, logits: &Rows, multi_step: &MultiStepState) -> Result<()> {
        let rows = self.rows;
        assert!(rows <= logits.capacity());
        if self.surveys.bytes() < rows * SURVEY_BYTES {
            self.surveys = Memory::uninitialized(stream.card, logits.capacity() * SURVEY_BYTES, "sampling")?;
        }
        if self.needs.adjusts && self.copies.bytes() < rows * logits.row_bytes {
            self.copies = Memory::uninitialized(stream.card, padded_rows(rows) * logits.row_bytes, "sampling")?;
        }
        let offsets =
            [0, rows * size_of::<Request>(), self.outcomes_at + multi_step.steps * rows * size_of::<Outcome>()];
        let [requests, lists, outcomes] = offsets.map(|offset| self.shared.address() + offset as u64);
        let parts = (stream.card.processors / rows.max(1)).clamp(1, MAX_PARTS);
        let address = |memory: &Memory| stream.address(memory.start(), 0);
        let arguments = ByValue(SamplerArguments {
            logits: address(&logits.memory),
            copies: if self.needs.adjusts { address(&self.copies) } else { 0 },
            surveys: address(&self.surveys),
            requests,
            lists,
            outcomes,
            sequences: address(&multi_step.progress),
            sampled_tokens: address(&multi_step.sampled_tokens),
            tests: address(&multi_step.tests),
            size: logits.width as u32,
            stride: logits.stride as u32,
            parts: parts as u32,
        });
        let launches = [
            (&self.rank_parts, parts, true),
            (&self.weigh_parts, parts, self.needs.weighs),
            (&self.adjust, 1, self.needs.adjusts),
            (&self.bin_parts, parts, self.needs.cuts),
            (&self.draw_parts, parts, self.needs.draws),
            (&self.sample, 1, true),
        ];
        // SAFETY: the requests point within the lists and the sequences, and the host leaves the pinned memory alone
        // until it has waited.
        launches.into_iter().filter(|&(.., is_needed)| is_needed).try_for_each(|(kernel, parts, _)| unsafe {
            stream.launch(kernel, Grid::new([rows, parts, 1], SAMPLER_THREADS), &[&arguments])
        })
    }
}
