//! The state of a [run](crate::run) on the card. The sampler advances it, and batches and chains follow it.

use bytemuck::{Pod, Zeroable};

use super::memory::Memory;
use super::stream::Stream;
use crate::Result;
use crate::run::{Lane, MAX_LANE_ROWS};
use crate::selection::Drawn;

/// See lane.cu.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct DeviceLane {
    tokens: u64,
    first_row: u32,
    rows: u32,
    last: u32,
    counts: [u32; 3],
}

pub struct Lanes {
    /// Empty outside a run.
    pub planned: Vec<Lane>,
    /// The steps whose picks have been queued.
    pub steps: usize,
    pub progress: Memory,
    tokens: Memory,
    /// For each row of a step: its pick, and the drafted token that it tests.
    pub picks: Memory,
    pub tests: Memory,
}

impl Lanes {
    /// For steps of `rows` rows.
    pub fn new(stream: &Stream, rows: usize) -> Result<Self> {
        let per_row = |bytes| stream.zeroed(rows * bytes, "a run");
        Ok(Self {
            planned: Vec::new(),
            steps: 0,
            progress: per_row(size_of::<DeviceLane>())?,
            tokens: per_row(4 * MAX_LANE_ROWS)?,
            picks: per_row(4)?,
            tests: per_row(size_of::<Drawn>())?,
        })
    }

    pub fn start(&mut self, stream: &Stream, lanes: &[Lane]) -> Result<()> {
        let rows: usize = lanes.iter().map(|lane| lane.rows).sum();
        if self.picks.bytes() < 4 * rows {
            *self = Self::new(stream, rows.next_power_of_two())?;
        }
        (self.planned, self.steps) = (lanes.to_vec(), 0);
        let (mut initial, mut first_row) = (Vec::new(), 0);
        for (index, lane) in lanes.iter().enumerate() {
            let (tokens, rows) =
                (self.tokens.at(4 * MAX_LANE_ROWS * index).address(4 * MAX_LANE_ROWS), lane.rows as u32);
            initial.push(DeviceLane { tokens, first_row, rows, last: lane.anchor, counts: [0; 3] });
            first_row += rows;
        }
        stream.upload(bytemuck::cast_slice(&initial), self.progress.start())
    }

    /// Checks that the lane of this number can take the step that is being queued.
    pub fn lane(&self, index: usize) -> Lane {
        self.planned[index].assert_fits(self.steps + 1);
        self.planned[index]
    }

    /// How far the lane of this number may be behind its plan: in each step, only its first row is sure to count.
    pub fn max_lag(&self, index: usize) -> usize {
        self.steps * (self.lane(index).rows - 1)
    }
}
