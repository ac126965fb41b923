//! What a loaded batch has for each KV group: its kernels, its schedule and its probes.

use super::attention_kernels::AttentionKernels;
use super::buffers::padded_rows;
use super::card::Card;
use super::compile::Target;
use super::extent::GroupExtent;
use super::memory::Memory;
use super::packed::PackedPrefixes;
use super::page_layout::PageLayout;
use super::probe::DeviceProbe;
use super::schedule::{DeviceSpan, Reach, Schedule};
use crate::{GroupTables, KvFormat, KvGroup, Limits, PAGE_TOKENS, PageId, Probe, Result};

/// Enough to split a question of a hundred tokens over a context of 64k.
const MAX_PARTIALS: usize = 1 << 15;

pub struct LoadedGroup {
    pub layout: PageLayout,
    pub kernels: AttentionKernels,
    pub schedule: Schedule,
    pub spans: Vec<DeviceSpan>,
    /// Empty if the group has a window.
    pub probes: Vec<DeviceProbe>,
    /// Keeps the packed prefixes alive that the step reads.
    prefixes: Vec<Memory>,
}

impl LoadedGroup {
    pub fn new(card: &'static Card, target: Target, kv: KvFormat, group: KvGroup, limits: Limits) -> Result<Self> {
        let layout = PageLayout { shape: group.shape, format: target.format, kv };
        let kernels = AttentionKernels::new(card, target, layout)?;
        let partials = match kernels.merge {
            Some(_) => MAX_PARTIALS.min(limits.rows * limits.context.div_ceil(PAGE_TOKENS)),
            None => 0,
        };
        let reach = Reach::new(group.window);
        Ok(Self {
            layout,
            schedule: Schedule::new(group.shape, reach, kernels.block_sizes(), card.processors, partials),
            kernels,
            spans: Vec::new(),
            probes: Vec::new(),
            prefixes: Vec::new(),
        })
    }

    /// What the partial results may take. See `PARTIAL` in attention_tiles.cu.
    pub fn partial_bytes(&self) -> usize {
        self.schedule.partials * self.layout.shape.kv_heads * 4 * (self.layout.head_dim() + 16)
    }

    pub fn largest_extent(&self, limits: Limits) -> GroupExtent {
        let (lines, partials) = (limits.rows * self.heads_per_kv_head(), self.schedule.partials);
        GroupExtent {
            works: [(lines / self.kernels.block_sizes().narrow + limits.rows + partials).next_power_of_two(); 2],
            is_brief: false,
            shared_rows: padded_rows(limits.rows),
            merges: partials.next_power_of_two(),
        }
    }

    fn heads_per_kv_head(&self) -> usize {
        self.layout.shape.query_heads / self.layout.shape.kv_heads
    }

    /// Plans the step, and appends to `uploaded` the part of each page table that it can read. `max_lag` says how far
    /// the device may yet move the span of each number back.
    pub fn plan(
        &mut self,
        tables: &GroupTables,
        probes: &[Probe],
        prefixes: &PackedPrefixes,
        max_lag: impl Fn(usize) -> usize,
        uploaded: &mut Vec<PageId>,
    ) {
        self.spans.clear();
        self.prefixes.clear();
        for (index, span) in tables.spans.iter().enumerate() {
            let table = tables.table(span);
            assert_eq!(table.len(), span.slots().end.div_ceil(PAGE_TOKENS), "a table covers its slots");
            let (prefix, memory) = span.packed.map(|packed| prefixes.find(packed.id, self.layout)).unzip();
            self.prefixes.extend(memory);
            let max_lag = max_lag(index).min(span.first_slot) as u32;
            let first_tile = self.schedule.reach.first_tile(span.first_slot as u32 - max_lag);
            self.spans.push(DeviceSpan {
                first_row: span.rows.start as u32,
                rows: span.rows.len() as u32,
                first_slot: span.first_slot as u32,
                max_lag,
                table: (uploaded.len() as u32).wrapping_sub(first_tile),
                prefix: prefix.unwrap_or_default(),
            });
            uploaded.extend(&table[first_tile as usize..]);
        }
        self.schedule.plan(&self.spans, tables);

        let group = self.heads_per_kv_head();
        let on_device =
            |probe: &Probe| DeviceProbe::new(probe, &tables.spans[probe.span], self.spans[probe.span].table, group);
        self.probes =
            if self.schedule.reach.has_window() { Vec::new() } else { probes.iter().map(on_device).collect() };
    }
}
