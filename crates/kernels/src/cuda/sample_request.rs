//! What the sampler's kernels are asked, and what they answer.

use bytemuck::{Pod, Zeroable};

use super::defines::{NONE, NOT_FINITE, NOTHING_ALLOWED};
use crate::sampling::{
    Adjustment, Fault, Logprobs, MAX_TOP_LOGPROBS, Penalty, SampleBatch, SampleResult, SampleRow, SampledToken,
};
use crate::selection::Drawn;

const ADJUSTMENT_WORDS: usize = size_of::<Adjustment>() / 4;

/// See sample_request.cu. `first_adjustment`, `mask` and `draft` count words from the start of the lists.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Request {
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
    pub sequence_id: u32,
    pub ahead: u32,
}

impl Request {
    pub fn new(row: &SampleRow, batch: &SampleBatch) -> Self {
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

    pub fn in_sequence(self, sequence_id: u32, ahead: u32) -> Self {
        Self { sequence_id, ahead, ..self }
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Outcome {
    token: u32,
    /// In the first row of a sequence: how many of its rows are accepted.
    pub counted: u32,
    logprob: f32,
    /// How many of the best tokens follow.
    listed: u32,
    top_tokens: [u32; MAX_TOP_LOGPROBS],
    top_logprobs: [f32; MAX_TOP_LOGPROBS],
}

impl Outcome {
    pub fn result(&self, request: &Request) -> SampleResult {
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

/// What any of a step's rows asks for. Each takes a launch of its own.
#[derive(Clone, Copy, Default)]
pub struct Needs {
    /// Log-probabilities.
    pub weighs: bool,
    pub adjusts: bool,
    /// Top-k or top-p.
    pub cuts: bool,
    pub draws: bool,
}

impl Needs {
    pub fn of(rows: &[SampleRow]) -> Self {
        let any = |asks: fn(&SampleRow) -> bool| rows.iter().any(asks);
        Self {
            weighs: any(|row| row.logprobs.is_some()),
            adjusts: any(|row| row.mask.is_some() || !row.adjustments.is_empty() || row.penalty != Penalty::NONE),
            cuts: any(|row| row.temperature != 0.0 && (row.top_k > 0 || row.top_p < 1.0)),
            draws: any(|row| row.temperature != 0.0),
        }
    }
}
