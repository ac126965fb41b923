//! Sampling on the card. Requests and outcomes lie in pinned memory, so a step ends without a copy.

use bytemuck::{Pod, Zeroable};

use super::buffers::{Rows, padded_rows};
use super::defines::{MAX_PARTS, NONE, NOT_FINITE, NOTHING_ALLOWED};
use super::memory::{Memory, Pinned};
use super::module::{Kernel, Module};
use super::multi_step::MultiStepState;
use super::stream::{Argument, ByValue, Grid, Stream};
use crate::Result;
use crate::multi_step::{AcceptedToken, DecodeSequence, MAX_STEPS};
use crate::sampling::{
    Adjustment, Fault, Logprobs, MAX_TOP_LOGPROBS, Penalty, SampleBatch, SampleResult, SampleRow, SampledToken,
};
use crate::selection::Drawn;

const SURVEY_BYTES: usize = 16 * MAX_PARTS;
const THREADS: usize = 1024;
const ADJUSTMENT_WORDS: usize = size_of::<Adjustment>() / 4;

/// See sample.cu. `first_adjustment`, `mask` and `draft` count words from the start of the lists.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Request {
    temperature: f32,
    top_p: f32,
    min_p: f32,
    top_k: u32,
    seed: [u32; 2],
    choice: u32,
    position: u32,
    first_adjustment: u32,
    adjustments: u32,
    mask: u32,
    forced: u32,
    logprobs: u32,
    draft: u32,
    penalty: Penalty,
    /// In a multi-step decode: its sequence, and that sequence's rows before it.
    sequence_id: u32,
    ahead: u32,
}

impl Request {
    fn new(row: &SampleRow, batch: &SampleBatch) -> Self {
        assert!(row.logprobs.is_none_or(|count| count <= MAX_TOP_LOGPROBS));
        let first_draft = batch.masks.len() + ADJUSTMENT_WORDS * batch.adjustments.len();
        Self {
            temperature: row.temperature,
            top_p: row.top_p,
            min_p: row.min_p,
            top_k: row.top_k,
            seed: bytemuck::cast(row.noise.seed),
            choice: row.noise.choice,
            position: row.noise.position,
            first_adjustment: (batch.masks.len() + ADJUSTMENT_WORDS * row.adjustments.start) as u32,
            adjustments: batch.adjustments[row.adjustments.clone()].len() as u32,
            mask: row.mask.map_or(NONE, |start| start as u32),
            forced: row.forced.unwrap_or(NONE),
            logprobs: row.logprobs.map_or(NONE, |count| count as u32),
            draft: row.draft.map_or(NONE, |index| (first_draft + index * size_of::<Drawn>() / 4) as u32),
            penalty: row.penalty,
            sequence_id: NONE,
            ahead: 0,
        }
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Outcome {
    token: u32,
    /// In the first row of a sequence: how many of its rows are accepted.
    counted: u32,
    logprob: f32,
    /// How many of the best tokens follow.
    listed: u32,
    top_tokens: [u32; MAX_TOP_LOGPROBS],
    top_logprobs: [f32; MAX_TOP_LOGPROBS],
}

impl Outcome {
    fn result(&self, request: &Request) -> SampleResult {
        let logprobs = || {
            let top = self.top_tokens.into_iter().zip(self.top_logprobs).take(self.listed as usize);
            Logprobs { chosen: self.logprob, top: top.collect(), rank: None }
        };
        Ok(SampledToken { token: token_or_fault(self.token)?, logprobs: (request.logprobs != NONE).then(logprobs) })
    }
}

pub fn token_or_fault(token: u32) -> Result<u32, Fault> {
    match token {
        NOT_FINITE => Err(Fault::NotFinite),
        NOTHING_ALLOWED => Err(Fault::NothingAllowed),
        token => Ok(token),
    }
}

pub struct Sampler {
    rank_parts: Kernel,
    weigh_parts: Kernel,
    sample: Kernel,
    surveys: Memory,
    /// The requests, the lists that they point into, and the outcomes step by step.
    shared: Pinned,
    outcomes_at: usize,
    rows: usize,
    /// Whether any of the requests changes its logits, and whether any asks for log-probabilities.
    adjusts: bool,
    weighs: bool,
    /// Where rows of logits are adjusted.
    copies: Memory,
}

impl Sampler {
    pub fn new(stream: &Stream, module: Module) -> Result<Self> {
        let empty = || Memory::uninitialized(stream.card, 0, "sampling");
        Ok(Self {
            rank_parts: module.kernel("rank_parts")?,
            weigh_parts: module.kernel("weigh_parts")?,
            sample: module.kernel("sample")?,
            surveys: empty()?,
            shared: Pinned::zeroed(stream.card, 4 << 20)?,
            outcomes_at: 0,
            rows: 0,
            adjusts: false,
            weighs: false,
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
            requests.extend((0..rows as u32).map(|ahead| Request { sequence_id, ahead, ..Request::new(row, batch) }));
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
        let adjusts =
            |row: &SampleRow| row.mask.is_some() || !row.adjustments.is_empty() || row.penalty != Penalty::NONE;
        self.adjusts = batch.rows.iter().any(adjusts);
        self.weighs = batch.rows.iter().any(|row| row.logprobs.is_some());
        Ok(())
    }

    fn launch(&mut self, stream: &Stream, logits: &Rows, multi_step: &MultiStepState) -> Result<()> {
        let rows = self.rows;
        assert!(rows <= logits.capacity());
        if self.surveys.bytes() < rows * SURVEY_BYTES {
            self.surveys = Memory::uninitialized(stream.card, logits.capacity() * SURVEY_BYTES, "sampling")?;
        }
        if self.adjusts && self.copies.bytes() < rows * logits.row_bytes {
            self.copies = Memory::uninitialized(stream.card, padded_rows(rows) * logits.row_bytes, "sampling")?;
        }
        let offsets =
            [0, rows * size_of::<Request>(), self.outcomes_at + multi_step.steps * rows * size_of::<Outcome>()];
        let [requests, lists, outcomes] = offsets.map(|offset| ByValue(self.shared.address() + offset as u64));
        let parts = (stream.card.processors / rows.max(1)).clamp(1, MAX_PARTS);
        let (by_part, by_row) = (Grid::new([rows, parts, 1], THREADS), Grid::new([rows, 1, 1], THREADS));
        let survey: [&dyn Argument; _] = [&logits.memory, &logits.width, &logits.stride, &self.surveys];
        let rest: [&dyn Argument; _] = [
            &parts,
            &requests,
            &lists,
            &self.copies,
            &outcomes,
            &multi_step.progress,
            &multi_step.sampled_tokens,
            &multi_step.tests,
        ];
        // SAFETY: the requests point within the lists and the sequences, and the host leaves the pinned memory alone
        // until it has waited.
        unsafe {
            stream.launch(&self.rank_parts, by_part, &survey)?;
            if self.weighs {
                stream.launch(&self.weigh_parts, by_part, &survey)?;
            }
            stream.launch(&self.sample, by_row, &[&survey[..], &rest].concat())
        }
    }
}
