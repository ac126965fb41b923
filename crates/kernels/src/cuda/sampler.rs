//! Sampling on the card. Requests and outcomes lie in pinned memory, so a step ends without a copy.

use bytemuck::{Pod, Zeroable};

use super::buffers::{Rows, padded_rows};
use super::memory::{Memory, Pinned, Place};
use super::module::{Kernel, Module};
use super::schedule::NONE;
use super::stream::{Argument, ByValue, Grid, Stream};
use crate::Result;
use crate::sampling::{
    Adjustment, Fault, Logprobs, MAX_STEPS, MAX_TOP_LOGPROBS, Penalty, Pick, Picked, SampleBatch, SampleRow,
};
use crate::selection::Drawn;

/// What the kernel reports in place of a token.
pub const NOT_FINITE: u32 = u32::MAX;
pub const NOTHING_ALLOWED: u32 = u32::MAX - 1;
/// The most blocks that survey one row.
pub const MAX_PARTS: usize = 32;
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
}

impl Request {
    fn new(row: &SampleRow, batch: &SampleBatch, vocabulary: usize) -> Self {
        assert!(row.mask.is_none_or(|start| start + vocabulary.div_ceil(32) <= batch.masks.len()));
        assert!(row.forced.is_none_or(|token| (token as usize) < vocabulary));
        assert!(row.logprobs.is_none_or(|count| count <= MAX_TOP_LOGPROBS));
        assert!(row.draft.is_none_or(|index| (batch.drafts[index].token as usize) < vocabulary));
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
            logprobs: row.logprobs.map_or(NONE, |count| count.min(vocabulary) as u32),
            draft: row.draft.map_or(NONE, |index| (first_draft + index * size_of::<Drawn>() / 4) as u32),
            penalty: row.penalty,
        }
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Outcome {
    token: u32,
    logprob: f32,
    top_tokens: [u32; MAX_TOP_LOGPROBS],
    top_logprobs: [f32; MAX_TOP_LOGPROBS],
}

impl Outcome {
    fn pick(&self, request: &Request) -> Pick {
        let logprobs = || {
            let top = self.top_tokens.into_iter().zip(self.top_logprobs).take(request.logprobs as usize);
            Logprobs { chosen: self.logprob, top: top.collect() }
        };
        Ok(Picked { token: token_or_fault(self.token)?, logprobs: (request.logprobs != NONE).then(logprobs) })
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
    /// The queued steps' tokens, which the next steps read.
    tokens: Memory,
    rows: usize,
    steps: usize,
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
            tokens: empty()?,
            rows: 0,
            steps: 0,
            copies: empty()?,
        })
    }

    pub fn queue(&mut self, stream: &Stream, logits: &Rows, batch: &SampleBatch) -> Result<()> {
        if self.steps == 0 {
            self.load(stream, logits, batch)?;
        }
        let (rows, step) = (self.rows, self.steps);
        assert!(rows == batch.rows.len() && rows <= logits.capacity() && step < MAX_STEPS);
        assert!(step == 0 || batch.masks.is_empty() && batch.drafts.is_empty());
        self.steps += 1;

        let offsets = [0, rows * size_of::<Request>(), self.outcomes_at + step * rows * size_of::<Outcome>()];
        let [requests, lists, outcomes] = offsets.map(|offset| ByValue(self.shared.address() + offset as u64));
        let parts = (stream.card.processors / rows.max(1)).clamp(1, MAX_PARTS);
        let (by_part, by_row) = (Grid::new([rows, parts, 1], THREADS), Grid::new([rows, 1, 1], THREADS));
        let survey: [&dyn Argument; _] = [&logits.memory, &logits.width, &logits.stride, &self.surveys];
        let rest: [&dyn Argument; _] = [&parts, &requests, &lists, &self.copies, &outcomes, &self.tokens, &step];
        // SAFETY: the requests point within the lists, and the host leaves the pinned memory alone until it has waited.
        unsafe {
            stream.launch(&self.rank_parts, by_part, &survey)?;
            if batch.rows.iter().any(|row| row.logprobs.is_some()) {
                stream.launch(&self.weigh_parts, by_part, &survey)?;
            }
            stream.launch(&self.sample, by_row, &[&survey[..], &rest].concat())
        }
    }

    /// Copies the last queued step's tokens.
    pub fn feed(&self, stream: &Stream, rows: usize, to: Place) -> Result<()> {
        assert!(rows == self.rows && self.steps > 0);
        stream.copy(self.tokens.at(4 * rows * (self.steps - 1)), to, 4 * rows)
    }

    pub fn collect(&mut self, stream: &Stream, picks: &mut Vec<Pick>) -> Result<()> {
        stream.wait()?;
        let bytes = std::mem::take(&mut self.steps) * self.rows * size_of::<Outcome>();
        let outcomes: &[Outcome] = bytemuck::cast_slice(&self.shared[self.outcomes_at..][..bytes]);
        let requests: &[Request] = bytemuck::cast_slice(&self.shared[..self.rows * size_of::<Request>()]);
        picks.clear();
        picks.extend(outcomes.iter().zip(requests.iter().cycle()).map(|(outcome, request)| outcome.pick(request)));
        Ok(())
    }

    /// Writes the requests where the card reads them, and makes room for all the steps that may follow.
    fn load(&mut self, stream: &Stream, logits: &Rows, batch: &SampleBatch) -> Result<()> {
        let rows = batch.rows.len();
        let requests: Vec<_> = batch.rows.iter().map(|row| Request::new(row, batch, logits.width)).collect();
        let sections: [&[u8]; _] = [
            bytemuck::cast_slice(&requests),
            bytemuck::cast_slice(&batch.masks),
            bytemuck::cast_slice(&batch.adjustments),
            bytemuck::cast_slice(&batch.drafts),
        ];
        let end = sections.iter().map(|bytes| bytes.len()).sum::<usize>() + MAX_STEPS * rows * size_of::<Outcome>();
        if self.shared.len() < end {
            self.shared = Pinned::zeroed(stream.card, end.next_power_of_two())?;
        }
        if self.surveys.bytes() < rows * SURVEY_BYTES {
            self.surveys = Memory::uninitialized(stream.card, logits.capacity() * SURVEY_BYTES, "sampling")?;
            self.tokens = Memory::uninitialized(stream.card, logits.capacity() * MAX_STEPS * 4, "sampling")?;
        }
        let adjusts =
            |row: &SampleRow| row.mask.is_some() || !row.adjustments.is_empty() || row.penalty != Penalty::NONE;
        if batch.rows.iter().any(adjusts) && self.copies.bytes() < rows * logits.row_bytes {
            self.copies = Memory::uninitialized(stream.card, padded_rows(rows) * logits.row_bytes, "sampling")?;
        }

        (self.rows, self.outcomes_at) = (rows, 0);
        for bytes in sections {
            self.shared[self.outcomes_at..][..bytes.len()].copy_from_slice(bytes);
            self.outcomes_at += bytes.len();
        }
        Ok(())
    }
}
