//! Launches the kernel that weighs keys, and brings its weights to the host.

use std::f32::consts::LOG2_E;

use super::attention::Layer;
use super::batch::Section;
use super::stream::{Argument, ByValue, Grid};
use crate::{Batch, Probe, Result};

const WARPS: usize = 8;
const WARP_LINES: usize = 16;

/// A [`Probe`] as probe.cu reads it.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Question {
    first_row: u32,
    first_slot: u32,
    lines: u32,
    table: u32,
    scored_begin: u32,
    scored_end: u32,
    tail: u32,
    units: f32,
}

impl Question {
    /// `group` query heads read each KV head.
    pub fn new(batch: &Batch, probe: &Probe, group: usize) -> Self {
        let (span, Probe { rows, scored, .. }) = (&batch.spans()[probe.span], probe);
        assert!(span.packed.is_none() && span.rows.start <= rows.start && rows.end <= span.rows.end);
        assert!(!rows.is_empty() && !scored.is_empty(), "a probe asks for nothing");
        Self {
            first_row: rows.start as u32,
            first_slot: (span.first_slot + rows.start - span.rows.start) as u32,
            lines: (rows.len() * group) as u32,
            table: span.pages.start as u32,
            scored_begin: scored.start as u32,
            scored_end: scored.end as u32,
            tail: probe.tail as u32,
            units: Probe::UNITS,
        }
    }
}

impl Layer<'_> {
    /// Appends the weights of each KV head to `out`.
    pub fn weigh_keys(&self, question: Question, out: &mut Vec<u64>) -> Result<()> {
        let Self { stream, batch, qkv, pool, .. } = self;
        let shape = pool.layout.shape;
        let slots = (question.scored_end - question.scored_begin) as usize * crate::PAGE_TOKENS;
        let mut words = vec![0u64; shape.kv_heads * slots];
        let memory = stream.zeroed(size_of_val(&words[..]), "the weights of keys")?;
        let grid = Grid::new([(question.lines as usize).div_ceil(WARPS * WARP_LINES), shape.kv_heads, 1], 32 * WARPS);
        let scale = LOG2_E / (shape.head_dim as f32).sqrt();
        let arguments: [&dyn Argument; _] =
            [&ByValue(question), &batch.section(Section::Tables), &qkv.memory, &qkv.stride, &scale, &memory];
        // SAFETY: the question's rows lie in a span whose table covers them, and `memory` has a word for each result.
        unsafe { self.launch(&batch.attention.weigh_keys, grid, &[&arguments]) }?;
        stream.download(memory.start(), bytemuck::cast_slice_mut(&mut words))?;
        out.extend(words);
        Ok(())
    }
}
