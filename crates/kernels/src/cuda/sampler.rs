//! Sampling on the card. Requests and outcomes lie in pinned memory, so a step ends without a copy.

use bytemuck::{Pod, Zeroable};

use super::buffers::{Rows, padded_rows};
use super::memory::{Memory, Pinned};
use super::module::{Kernel, Module};
use super::schedule::NONE;
use super::stream::{Argument, ByValue, Grid, Stream};
use crate::Result;
use crate::sampling::{Adjustment, Fault, Logprobs, MAX_TOP_LOGPROBS, Pick, Picked, SampleBatch, SampleRow};

/// What the kernel reports in place of a token.
pub const NOT_FINITE: u32 = u32::MAX;
pub const NOTHING_ALLOWED: u32 = u32::MAX - 1;
/// The most blocks that survey one row.
pub const MAX_PARTS: usize = 32;
const SURVEY_BYTES: usize = 16 * MAX_PARTS;
const THREADS: usize = 1024;
const ADJUSTMENT_WORDS: usize = size_of::<Adjustment>() / 4;

/// See sample.cu. `first_adjustment` and `mask` count words from the start of the lists.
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
}

impl Request {
    fn new(row: &SampleRow, batch: &SampleBatch, vocabulary: usize) -> Self {
        assert!(row.mask.is_none_or(|start| start + vocabulary.div_ceil(32) <= batch.masks.len()));
        assert!(row.forced.is_none_or(|token| (token as usize) < vocabulary));
        assert!(row.logprobs.is_none_or(|count| count <= MAX_TOP_LOGPROBS));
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
        match self.token {
            NOT_FINITE => Err(Fault::NotFinite),
            NOTHING_ALLOWED => Err(Fault::NothingAllowed),
            token => Ok(Picked { token, logprobs: (request.logprobs != NONE).then(logprobs) }),
        }
    }
}

pub struct Sampler {
    rank_parts: Kernel,
    weigh_parts: Kernel,
    sample: Kernel,
    surveys: Memory,
    /// The requests, their outcomes, the masks and the adjustments.
    shared: Pinned,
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
            shared: Pinned::zeroed(stream.card, 1 << 20)?,
            copies: empty()?,
        })
    }

    pub fn sample(&mut self, stream: &Stream, logits: &Rows, batch: &SampleBatch, picks: &mut Vec<Pick>) -> Result<()> {
        let rows = batch.rows.len();
        assert!(rows <= logits.capacity());
        let outcomes_at = rows * size_of::<Request>();
        let masks_at = outcomes_at + rows * size_of::<Outcome>();
        let adjustments_at = masks_at + size_of_val(&batch.masks[..]);
        let end = adjustments_at + size_of_val(&batch.adjustments[..]);
        if self.shared.len() < end {
            self.shared = Pinned::zeroed(stream.card, end.next_power_of_two())?;
        }
        if self.surveys.bytes() < rows * SURVEY_BYTES {
            self.surveys = Memory::uninitialized(stream.card, logits.capacity() * SURVEY_BYTES, "sampling")?;
        }
        if end > masks_at && self.copies.bytes() < rows * logits.row_bytes {
            self.copies = Memory::uninitialized(stream.card, padded_rows(rows) * logits.row_bytes, "sampling")?;
        }

        let requests: &mut [Request] = bytemuck::cast_slice_mut(&mut self.shared[..outcomes_at]);
        requests
            .iter_mut()
            .zip(&batch.rows)
            .for_each(|(request, row)| *request = Request::new(row, batch, logits.width));
        self.shared[masks_at..adjustments_at].copy_from_slice(bytemuck::cast_slice(&batch.masks));
        self.shared[adjustments_at..end].copy_from_slice(bytemuck::cast_slice(&batch.adjustments));

        let [requests, outcomes, lists] =
            [0, outcomes_at, masks_at].map(|offset| ByValue(self.shared.address() + offset as u64));
        let parts = (stream.card.processors / rows.max(1)).clamp(1, MAX_PARTS);
        let (by_part, by_row) = (Grid::new([rows, parts, 1], THREADS), Grid::new([rows, 1, 1], THREADS));
        let survey: [&dyn Argument; _] = [&logits.memory, &logits.width, &logits.stride, &self.surveys];
        let rest: [&dyn Argument; _] = [&parts, &requests, &lists, &self.copies, &outcomes];
        // SAFETY: the requests point within the lists, and the host leaves the pinned memory alone until it has waited.
        unsafe {
            stream.launch(&self.rank_parts, by_part, &survey)?;
            if batch.rows.iter().any(|row| row.logprobs.is_some()) {
                stream.launch(&self.weigh_parts, by_part, &survey)?;
            }
            stream.launch(&self.sample, by_row, &[&survey[..], &rest].concat())?;
        }
        stream.wait()?;

        let outcomes: &[Outcome] = bytemuck::cast_slice(&self.shared[outcomes_at..masks_at]);
        let requests: &[Request] = bytemuck::cast_slice(&self.shared[..outcomes_at]);
        picks.clear();
        picks.extend(outcomes.iter().zip(requests).map(|(outcome, request)| outcome.pick(request)));
        Ok(())
    }
}
