//! The recurrent states of a batch as kernels read them: see recurrent_state.cu.
//!
//! Where a span starts, and where its state's base stands, only the device knows. So each span is given as many chunks
//! as it could need.

use std::cmp::Reverse;
use std::iter;

use bytemuck::{Pod, Zeroable};

use super::buffers::padded_rows;
use super::defines::{MAX_REPLAYED, STATE_CHUNK};
use super::extent::StateExtent;
use super::memory::{Memory, Place};
use super::stream::Stream;
use crate::{Batch, Limits, PageId, Result};

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct KernelSpan {
    first_row: u32,
    rows: u32,
    first_chunk: u32,
    first_target: u32,
    snapshots: u32,
}

/// The most chunks that so many spans need together. The last of a span may hold only a snapshot at its end.
pub fn max_chunks(rows: usize, spans: usize) -> usize {
    (rows + spans * MAX_REPLAYED) / STATE_CHUNK + spans
}

pub struct StateTables {
    limits: Limits,
    spans: Vec<KernelSpan>,
    chunks: Vec<KernelSpan>,
    targets: Vec<u32>,
    /// It is allocated for the first batch with states, which tells the number of layers.
    memory: Option<Memory>,
    layers: usize,
}

impl StateTables {
    pub fn new(limits: Limits) -> Self {
        Self { limits, spans: Vec::new(), chunks: Vec::new(), targets: Vec::new(), memory: None, layers: 0 }
    }

    /// Uploads the states of `batch`, if it has any. If it `recurs`, its lists are padded to one of a few lengths.
    pub fn load(&mut self, stream: &Stream, batch: &Batch, recurs: bool) -> Result<StateExtent> {
        let Some(first_state) = batch.states.first() else { return Ok(StateExtent::default()) };
        assert_eq!(batch.states.len(), batch.spans().len(), "each span has a state");
        if self.memory.is_none() {
            self.layers = first_state.pages.len();
            self.memory = Some(stream.zeroed(self.max_bytes(), "a batch")?);
        }
        self.list(batch);
        let extent = match recurs {
            true => padded_extent(batch.tokens.len(), self.spans.len()),
            false => StateExtent { spans: self.spans.len(), chunks: self.chunks.len() },
        };
        self.spans.resize(extent.spans, KernelSpan::zeroed());
        self.chunks.resize(extent.chunks, KernelSpan::zeroed());
        let lists = [bytemuck::cast_slice(&self.spans), bytemuck::cast_slice(&self.chunks), &self.targets[..]];
        stream.upload(bytemuck::cast_slice(&lists.concat()), self.at(0))?;
        Ok(extent)
    }

    pub fn layers(&self) -> usize {
        self.layers
    }

    /// Where the spans, the chunks and the targets lie.
    pub fn places(&self, extent: StateExtent) -> [Place<'_>; 3] {
        [0, extent.spans, extent.spans + extent.chunks].map(|spans| self.at(spans * size_of::<KernelSpan>()))
    }

    fn at(&self, offset: usize) -> Place<'_> {
        self.memory.as_ref().expect("the batch has states").at(offset)
    }

    fn max_bytes(&self) -> usize {
        let StateExtent { spans, chunks } = padded_extent(self.limits.rows, self.limits.outputs);
        // There may be as many snapshots as spans.
        (spans + chunks) * size_of::<KernelSpan>() + 2 * self.limits.outputs * size_of::<u32>() * (1 + self.layers)
    }

    fn list(&mut self, batch: &Batch) {
        self.spans.clear();
        self.chunks.clear();
        self.targets.clear();
        for (span, state) in batch.spans().iter().zip(&batch.states) {
            let listed = KernelSpan {
                first_row: span.rows.start as u32,
                rows: span.rows.len() as u32,
                first_chunk: self.chunks.len() as u32,
                first_target: (self.targets.len() / (1 + self.layers)) as u32,
                snapshots: state.snapshots.len() as u32,
            };
            self.spans.push(listed);
            self.chunks.extend(iter::repeat_n(listed, max_chunks(span.rows.len(), 1)));
            for snapshot in &state.snapshots {
                self.push_target(snapshot.position, &snapshot.pages);
            }
            self.push_target(state.confirmed, &state.pages);
        }
        // A long span's scan should start first, since it ends last.
        self.spans.sort_by_key(|span| Reverse(span.rows));
    }

    fn push_target(&mut self, position: usize, pages: &[PageId]) {
        assert_eq!(pages.len(), self.layers, "all states have a page for each layer");
        self.targets.push(position as u32);
        self.targets.extend_from_slice(pages);
    }
}

fn padded_extent(rows: usize, spans: usize) -> StateExtent {
    let rows = padded_rows(rows);
    let spans = spans.next_power_of_two().min(rows);
    StateExtent { spans, chunks: max_chunks(rows, spans) }
}
