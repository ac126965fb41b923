//! Tells the experts' kernels which rows of a step are padding, so that those rows make no expert be read.

use crate::cuda::buffers::padded_rows;
use crate::cuda::memory::{Memory, Place};
use crate::cuda::stream::Stream;
use crate::{Batch, Result};

const UNLIMITED: u32 = u32::MAX;

pub struct LiveRows {
    /// The step's rows, its output rows and [`UNLIMITED`]. A replayed graph reads them here.
    memory: Memory,
    uploaded: [u32; 3],
    /// The rows and the output rows of the step that is being run.
    step: Option<[usize; 2]>,
    /// Without experts, a step uploads nothing.
    is_wanted: bool,
}

impl LiveRows {
    pub fn new(stream: &Stream) -> Result<Self> {
        let (memory, uploaded) = (stream.zeroed(size_of::<[u32; 3]>(), "a batch")?, [UNLIMITED; 3]);
        stream.upload(bytemuck::cast_slice(&uploaded), memory.start())?;
        Ok(Self { memory, uploaded, step: None, is_wanted: false })
    }

    /// Counts the rows of every later step.
    pub fn want(&mut self) {
        self.is_wanted = true;
    }

    pub fn begin_step(&mut self, stream: &Stream, batch: &Batch) -> Result<()> {
        let (rows, outputs) = (batch.tokens.len(), batch.outputs.len());
        self.step = self.is_wanted.then_some([rows, outputs]);
        let counts = [rows as u32, outputs as u32, UNLIMITED];
        if self.is_wanted && counts != self.uploaded {
            stream.upload(bytemuck::cast_slice(&counts), self.memory.start())?;
            self.uploaded = counts;
        }
        Ok(())
    }

    pub fn end_step(&mut self) {
        self.step = None;
    }

    /// Where kernels find how many of a buffer's `padded` rows count. Outside a step, all of them do.
    pub fn of(&self, padded: usize) -> Place<'_> {
        // A step has no more output rows than rows, so where both are padded alike, the first is the safe answer.
        let index = self.step.and_then(|counts| counts.iter().position(|&count| padded_rows(count) == padded));
        self.memory.at(size_of::<u32>() * index.unwrap_or(2))
    }
}
