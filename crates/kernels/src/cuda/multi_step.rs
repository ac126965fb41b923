//! The state of a [multi-step decode](crate::multi_step) on the card.
//!
//! The sampler advances it, and batches and chains follow it.

use bytemuck::{Pod, Zeroable};

use super::memory::Memory;
use super::stream::Stream;
use crate::Result;
use crate::multi_step::{DecodeSequence, MAX_SEQUENCE_ROWS};
use crate::selection::Drawn;

/// See multi_step.cu.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct SequenceProgress {
    tokens: u64,
    first_row: u32,
    rows: u32,
    last: u32,
    counts: [u32; 3],
}

pub struct MultiStepState {
    /// Empty outside a multi-step decode.
    pub planned: Vec<DecodeSequence>,
    /// The steps whose sampling has been queued.
    pub steps: usize,
    pub progress: Memory,
    tokens: Memory,
    /// For each row of a step: its sampled token, and the drafted token that it tests.
    pub sampled_tokens: Memory,
    pub tests: Memory,
}

impl MultiStepState {
    /// For steps of `rows` rows.
    pub fn new(stream: &Stream, rows: usize) -> Result<Self> {
        let per_row = |bytes| stream.zeroed(rows * bytes, "a multi-step decode");
        Ok(Self {
            planned: Vec::new(),
            steps: 0,
            progress: per_row(size_of::<SequenceProgress>())?,
            tokens: per_row(4 * MAX_SEQUENCE_ROWS)?,
            sampled_tokens: per_row(4)?,
            tests: per_row(size_of::<Drawn>())?,
        })
    }

    pub fn start(&mut self, stream: &Stream, sequences: &[DecodeSequence]) -> Result<()> {
        let rows: usize = sequences.iter().map(|sequence| sequence.rows).sum();
        if self.sampled_tokens.bytes() < 4 * rows {
            *self = Self::new(stream, rows.next_power_of_two())?;
        }
        (self.planned, self.steps) = (sequences.to_vec(), 0);
        let (mut initial, mut first_row) = (Vec::new(), 0);
        for (index, sequence) in sequences.iter().enumerate() {
            let (tokens, rows) =
                (self.tokens.at(4 * MAX_SEQUENCE_ROWS * index).address(4 * MAX_SEQUENCE_ROWS), sequence.rows as u32);
            initial.push(SequenceProgress { tokens, first_row, rows, last: sequence.anchor, counts: [0; 3] });
            first_row += rows;
        }
        stream.upload(bytemuck::cast_slice(&initial), self.progress.start())
    }

    /// Checks that the sequence at `index` can take the step that is being queued.
    pub fn sequence(&self, index: usize) -> DecodeSequence {
        self.planned[index].assert_fits(self.steps + 1);
        self.planned[index]
    }

    /// How far the sequence at `index` may be behind its plan: in each step, only its first row is sure to be accepted.
    pub fn max_lag(&self, index: usize) -> usize {
        self.steps * (self.sequence(index).rows - 1)
    }
}
