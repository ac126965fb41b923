//! A batch as kernels read it, and the graphs recorded for it.

use std::collections::HashMap;
use std::iter;

use bytemuck::{Pod, Zeroable};

use super::buffers::padded_rows;
use super::compile::Target;
use super::defines::NONE;
use super::extent::{Extent, GroupExtent, Section};
use super::group::LoadedGroup;
use super::memory::{Memory, Place};
use super::multi_step::MultiStepState;
use super::packed::PackedPrefixes;
use super::schedule::Work;
use super::state_tables::StateTables;
use super::stream::{Argument, Graph, Grid, Stream};
use crate::{Batch, KvFormat, KvGroup, Limits, PAGE_TOKENS, PageId, Result};

/// Larger steps keep the card busy for longer than it takes to launch their kernels one by one.
const MAX_GRAPH_ROWS: usize = 256;
/// The same for an encoder, whose layers are much smaller.
const MAX_RECURRING_ROWS: usize = 2048;
const MAX_GRAPHS: usize = 128;

/// See follow_batch.cu. In a multi-step decode, one for each group and row lies after its tables.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Follower {
    sequence_id: u32,
    /// It counts the [skipped tokens](Batch::skipped_tokens) too.
    row_in_span: u32,
    slot: u32,
    table: u32,
}

/// How to run the step that has just been loaded.
pub enum Route<'a> {
    Launch,
    Record,
    Replay(&'a Graph),
}

pub struct LoadedBatch {
    pub(super) extent: Extent,
    pub(super) groups: Vec<LoadedGroup>,
    pub(super) states: StateTables,
    /// The partial results of attention, for one layer at a time.
    pub(super) partials: Memory,
    pub(super) probe_count: usize,
    /// Whether the loaded step is worth a graph.
    recurs: bool,
    tables: Vec<PageId>,
    staged: Vec<u32>,
    memory: Memory,
    /// `None` for an extent that has run once, which made its product plans.
    graphs: HashMap<Extent, Option<Graph>>,
}

impl LoadedBatch {
    pub(super) fn new(
        stream: &Stream,
        target: Target,
        kv: KvFormat,
        limits: Limits,
        groups: &[KvGroup],
    ) -> Result<Self> {
        assert!(!groups.is_empty(), "a batch takes its spans from its groups");
        let load = |&group| LoadedGroup::new(stream.card, target, kv, group, limits);
        let groups = groups.iter().map(load).collect::<Result<Vec<_>>>()?;
        let largest = Extent {
            rows: padded_rows(limits.rows),
            outputs: padded_rows(limits.outputs),
            groups: groups.iter().map(|group| group.largest_extent(limits)).collect(),
            ..Extent::default()
        };
        let tables = 4 * limits.outputs * limits.context.div_ceil(PAGE_TOKENS);
        let bytes = largest.start(Section::Tables) + groups.len() * (tables + limits.rows * size_of::<Follower>());
        let partial_bytes = groups.iter().map(LoadedGroup::partial_bytes).max().unwrap_or(0);
        Ok(Self {
            extent: Extent::default(),
            groups,
            states: StateTables::new(limits),
            partials: Memory::uninitialized(stream.card, partial_bytes, "attention")?,
            probe_count: 0,
            recurs: false,
            tables: Vec::new(),
            staged: Vec::new(),
            memory: stream.zeroed(bytes, "a batch")?,
            graphs: HashMap::new(),
        })
    }

    pub(super) fn section(&self, section: Section) -> Place<'_> {
        self.memory.at(self.extent.start(section))
    }

    /// Uploads `batch`, and has the device move its spans to where their sequences are in `multi_step`.
    pub(super) fn load(
        &mut self,
        stream: &Stream,
        batch: &Batch,
        prefixes: &PackedPrefixes,
        multi_step: &MultiStepState,
    ) -> Result<()> {
        self.check(batch);
        self.probe_count = batch.probes.len();
        self.tables.clear();
        let max_lag = |span: usize| batch.sequence_ids.get(span).map_or(0, |&id| multi_step.max_lag(id));
        for (group, tables) in self.groups.iter_mut().zip(&batch.groups) {
            group.plan(tables, &batch.probes, prefixes, max_lag, &mut self.tables);
        }
        self.measure(batch);
        self.extent.states = self.states.load(stream, batch, self.recurs)?;
        self.stage(batch);
        stream.upload(bytemuck::cast_slice(&self.staged), self.memory.start())?;
        if batch.sequence_ids.is_empty() { Ok(()) } else { self.follow(stream, batch.tokens.len(), multi_step) }
    }

    fn check(&self, batch: &Batch) {
        assert!(batch.groups.len() >= self.groups.len(), "a batch has tables for every group");
        assert!(
            batch.sequence_ids.is_empty() || batch.sequence_ids.len() == batch.spans().len(),
            "all spans have a sequence id, or none"
        );
        for tables in &batch.groups[..self.groups.len()] {
            let mut next_row = 0;
            for span in &tables.spans {
                assert_eq!(span.rows.start, next_row, "spans follow one another");
                next_row = span.rows.end;
            }
            assert_eq!(next_row, batch.tokens.len(), "spans cover the tokens");
            assert_eq!(tables.spans.len(), batch.spans().len(), "each group has a span for every sequence");
        }
    }

    fn measure(&mut self, batch: &Batch) {
        let (rows, outputs) = (padded_rows(batch.tokens.len()), padded_rows(batch.outputs.len()));
        // Decoding comes back to the same extents again and again, which prefill does not.
        self.recurs = (rows <= MAX_GRAPH_ROWS && outputs == rows) || (rows <= MAX_RECURRING_ROWS && batch.recurs);
        let padded = |count: usize| if self.recurs && count > 0 { count.next_power_of_two() } else { count };
        let groups = self.groups.iter().map(|LoadedGroup { schedule, .. }| GroupExtent {
            works: schedule.works.each_ref().map(|works| padded(works.len())),
            is_brief: schedule.is_brief,
            shared_rows: if schedule.shared_rows.is_empty() { 0 } else { rows },
            merges: padded(schedule.merges.len()),
        });
        self.extent = Extent { rows, outputs, groups: groups.collect(), ..Extent::default() };
    }

    fn stage(&mut self, batch: &Batch) {
        let Self { staged, extent, groups, tables, .. } = self;
        staged.clear();
        let mut append = |words: &mut dyn Iterator<Item = u32>, padding: u32, next: Section| {
            staged.extend(words);
            staged.resize(extent.start(next) / 4, padding);
        };
        for ((group, sizes), next) in groups.iter().zip(&extent.groups).zip(1..) {
            let [wide, others] =
                group.schedule.works.each_ref().map(|works| bytemuck::cast_slice(works).iter().copied());
            let padded_wide = wide.chain(iter::repeat(0)).take(sizes.works[0] * size_of::<Work>() / 4);
            append(&mut padded_wide.chain(others), 0, Section::Works(next));
        }
        for (group, next) in groups.iter().zip(1..) {
            append(
                &mut bytemuck::cast_slice(&group.schedule.shared_rows).iter().copied(),
                0,
                Section::SharedRows(next),
            );
        }
        for (group, next) in groups.iter().zip(1..) {
            append(&mut bytemuck::cast_slice(&group.schedule.merges).iter().copied(), 0, Section::Merges(next));
        }
        for (group, next) in batch.groups[..groups.len()].iter().zip(1..) {
            let mut places = group.spans.iter().flat_map(|span| {
                let page_of = |slot| group.table(span)[slot / PAGE_TOKENS] as usize;
                let place = move |slot| u32::try_from(page_of(slot) * PAGE_TOKENS + slot % PAGE_TOKENS);
                span.slots().map(move |slot| place(slot).expect("a row's own page exists"))
            });
            append(&mut places, NONE, Section::Places(next));
        }
        append(&mut batch.tokens.iter().copied(), 0, Section::Positions);
        append(&mut batch.spans().iter().flat_map(|span| span.positions()).map(|p| p as u32), 0, Section::Outputs);
        append(&mut batch.outputs.iter().map(|&row| row as u32), 0, Section::Tables);
        staged.extend(&*tables);
        for (span, &id) in groups.iter().flat_map(|group| group.spans.iter().zip(&batch.sequence_ids)) {
            for (slot, row_in_span) in (span.first_slot..span.first_slot + span.rows).zip(batch.skipped_tokens as u32..)
            {
                let follower = Follower { sequence_id: id as u32, row_in_span, slot, table: span.table };
                staged.extend(bytemuck::cast::<_, [u32; 4]>(follower));
            }
        }
    }

    fn follow(&self, stream: &Stream, rows: usize, multi_step: &MultiStepState) -> Result<()> {
        let work_count: usize = self.extent.groups.iter().flat_map(|group| group.works).sum();
        let shared_row_count: usize = self.extent.groups.iter().map(|group| group.shared_rows).sum();
        let followers = self.memory.at(self.extent.start(Section::Tables) + 4 * self.tables.len());
        let [works, tokens, positions, places, tables] =
            [Section::Works(0), Section::Tokens, Section::Positions, Section::Places(0), Section::Tables]
                .map(|section| self.section(section));
        let padded_rows = self.extent.rows;
        let arguments: [&dyn Argument; _] = [
            &multi_step.progress,
            &followers,
            &rows,
            &padded_rows,
            &works,
            &work_count,
            &self.section(Section::SharedRows(0)),
            &shared_row_count,
            &tokens,
            &positions,
            &places,
            &tables,
        ];
        let grid = Grid::new([rows.max(work_count).max(shared_row_count).div_ceil(256), self.groups.len(), 1], 256);
        // SAFETY: the sequences exist, and a span moves back by no more than its uploaded table allows for.
        unsafe { stream.launch(&self.groups[0].kernels.follow_batch, grid, &arguments) }?;
        stream.fence();
        Ok(())
    }

    pub(super) fn route(&self) -> Route<'_> {
        match self.graphs.get(&self.extent).filter(|_| self.probe_count == 0) {
            None => Route::Launch,
            Some(None) => Route::Record,
            Some(Some(graph)) => Route::Replay(graph),
        }
    }

    /// Records that the loaded step has run, and keeps its graph if it has one.
    pub(super) fn remember(&mut self, graph: Option<Graph>) {
        if self.recurs && self.probe_count == 0 {
            if self.graphs.len() == MAX_GRAPHS {
                self.graphs.clear();
            }
            self.graphs.insert(self.extent.clone(), graph);
        }
    }
}
