//! A probe as the kernel that weighs keys reads it.

use crate::{PAGE_TOKENS, Probe, Span};

/// See probe.cu.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct DeviceProbe {
    first_row: u32,
    first_slot: u32,
    lines: u32,
    table: u32,
    scored_begin: u32,
    scored_end: u32,
    tail: u32,
    units: f32,
}

impl DeviceProbe {
    /// The span's page table starts at `table`, and `group` query heads read each KV head.
    pub fn new(probe: &Probe, span: &Span, table: u32, group: usize) -> Self {
        let Probe { rows, scored, .. } = probe;
        assert!(span.packed.is_none() && span.rows.start <= rows.start && rows.end <= span.rows.end);
        assert!(!rows.is_empty() && !scored.is_empty(), "a probe asks for nothing");
        Self {
            first_row: rows.start as u32,
            first_slot: (span.first_slot + rows.start - span.rows.start) as u32,
            lines: (rows.len() * group) as u32,
            table,
            scored_begin: scored.start as u32,
            scored_end: scored.end as u32,
            tail: probe.tail as u32,
            units: Probe::UNITS,
        }
    }

    pub fn lines(self) -> usize {
        self.lines as usize
    }

    pub fn scored_slots(self) -> usize {
        (self.scored_end - self.scored_begin) as usize * PAGE_TOKENS
    }
}
