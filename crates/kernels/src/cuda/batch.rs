//! A batch as kernels read it, and the graphs recorded for it.

use std::collections::HashMap;
use std::iter;

use bytemuck::{Pod, Zeroable};

use super::attention::Attention;
use super::buffers::padded_rows;
use super::lanes::Lanes;
use super::memory::{Memory, Place};
use super::pages::Prefixes;
use super::probe::Question;
use super::schedule::{Blocks, Merge, NARROW_LINES, NONE, Schedule, Work};
use super::stream::{Argument, Graph, Grid, Stream};
use crate::{Batch, Limits, PAGE_TOKENS, Result};

/// Larger steps keep the card busy for longer than it takes to launch their kernels one by one.
const MAX_GRAPH_ROWS: usize = 256;
/// The same for an encoder, whose layers are much smaller.
const MAX_RECURRING_ROWS: usize = 2048;
const MAX_GRAPHS: usize = 128;

/// The padded sizes of a batch. Steps of the same extent make the same launches, so one graph serves them all.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Extent {
    pub rows: usize,
    pub outputs: usize,
    pub works: usize,
    pub merges: usize,
    pub blocks: Blocks,
}

/// The lists of a batch, in the order in which they lie in its one upload.
#[derive(Clone, Copy)]
pub enum Section {
    Works,
    Merges,
    Tokens,
    Positions,
    /// For each row, its page times [`PAGE_TOKENS`] plus its slot in that page.
    Places,
    Outputs,
    Tables,
}

impl Extent {
    /// In bytes.
    fn start(self, section: Section) -> usize {
        let (works, merges) = (self.works * size_of::<Work>(), self.merges * size_of::<Merge>());
        [works, merges, 4 * self.rows, 4 * self.rows, 4 * self.rows, 4 * self.outputs][..section as usize].iter().sum()
    }
}

/// See follow_batch.cu. If a batch follows lanes, one for each row lies after its tables.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Follower {
    lane: u32,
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
    pub(super) attention: Attention,
    pub(super) questions: Vec<Question>,
    /// Whether the loaded step is worth a graph.
    recurs: bool,
    schedule: Schedule,
    staged: Vec<u32>,
    memory: Memory,
    /// The packed prefixes that the step reads.
    prefixes: Vec<Memory>,
    /// `None` for an extent that has run once, which made its product plans.
    graphs: HashMap<Extent, Option<Graph>>,
}

impl LoadedBatch {
    pub(super) fn new(stream: &Stream, limits: Limits, attention: Attention) -> Result<Self> {
        let shape = attention.layout.shape;
        let lines = limits.rows * shape.query_heads / shape.kv_heads;
        let largest = Extent {
            rows: padded_rows(limits.rows),
            outputs: padded_rows(limits.outputs),
            works: (lines / NARROW_LINES + limits.rows + attention.partial_count).next_power_of_two(),
            merges: attention.partial_count.next_power_of_two(),
            blocks: Blocks::Wide,
        };
        let tables = 4 * limits.outputs * limits.context.div_ceil(PAGE_TOKENS);
        let bytes = largest.start(Section::Tables) + tables + limits.rows * size_of::<Follower>();
        Ok(Self {
            extent: Extent::default(),
            schedule: Schedule::new(shape, stream.card.processors, attention.partial_count, attention.may_widen()),
            attention,
            questions: Vec::new(),
            recurs: false,
            staged: Vec::new(),
            memory: stream.zeroed(bytes, "a batch")?,
            prefixes: Vec::new(),
            graphs: HashMap::new(),
        })
    }

    pub(super) fn section(&self, section: Section) -> Place<'_> {
        self.memory.at(self.extent.start(section))
    }

    pub(super) fn load(&mut self, stream: &Stream, batch: &Batch, prefixes: &Prefixes) -> Result<()> {
        let mut next_row = 0;
        for span in batch.spans() {
            assert_eq!(span.rows.start, next_row, "spans follow one another");
            assert_eq!(
                batch.groups[0].table(span).len(),
                span.slots().end.div_ceil(PAGE_TOKENS),
                "a table covers its slots"
            );
            next_row = span.rows.end;
        }
        assert_eq!(next_row, batch.tokens.len(), "spans cover the tokens");

        let shape = self.attention.layout.shape;
        self.questions.clear();
        self.questions
            .extend(batch.probes.iter().map(|probe| Question::new(batch, probe, shape.query_heads / shape.kv_heads)));
        self.prefixes.clear();
        self.schedule.plan(batch, |span| {
            let found = span.packed.map(|packed| prefixes.find(packed.id, self.attention.layout));
            found
                .map(|(prefix, memory)| {
                    self.prefixes.push(memory);
                    prefix
                })
                .unwrap_or_default()
        });
        let Schedule { works, merges, blocks, .. } = &self.schedule;
        let (rows, outputs) = (padded_rows(batch.tokens.len()), padded_rows(batch.outputs.len()));
        self.extent = Extent { rows, outputs, works: works.len(), merges: merges.len(), blocks: *blocks };
        // Decoding comes back to the same extents again and again, which prefill does not.
        self.recurs = (rows <= MAX_GRAPH_ROWS && outputs == rows) || (rows <= MAX_RECURRING_ROWS && batch.recurs);
        if self.recurs {
            for count in [&mut self.extent.works, &mut self.extent.merges].into_iter().filter(|count| **count > 0) {
                *count = count.next_power_of_two();
            }
        }
        self.stage(batch);
        stream.upload(bytemuck::cast_slice(&self.staged), self.memory.start())
    }

    fn stage(&mut self, batch: &Batch) {
        let Self { staged, extent, schedule, .. } = self;
        staged.clear();
        let mut append = |words: &mut dyn Iterator<Item = u32>, padding: u32, next: Section| {
            let room = extent.start(next) / 4 - staged.len();
            staged.extend(words.chain(iter::repeat(padding)).take(room));
        };
        let mut places = batch.spans().iter().flat_map(|span| {
            let page_of = |slot| batch.groups[0].table(span)[slot / PAGE_TOKENS] as usize;
            span.slots().map(move |slot| (page_of(slot) * PAGE_TOKENS + slot % PAGE_TOKENS) as u32)
        });
        append(&mut bytemuck::cast_slice(&schedule.works).iter().copied(), 0, Section::Merges);
        append(&mut bytemuck::cast_slice(&schedule.merges).iter().copied(), 0, Section::Tokens);
        append(&mut batch.tokens.iter().copied(), 0, Section::Positions);
        append(&mut batch.spans().iter().flat_map(|span| span.positions()).map(|p| p as u32), 0, Section::Places);
        append(&mut places, NONE, Section::Outputs);
        append(&mut batch.outputs.iter().map(|&row| row as u32), 0, Section::Tables);
        staged.extend(&batch.groups[0].pages);
        for (span, &lane) in batch.spans().iter().zip(&batch.lanes) {
            for (slot, row_in_span) in span.slots().zip(0..) {
                let follower =
                    Follower { lane: lane as u32, row_in_span, slot: slot as u32, table: span.pages.start as u32 };
                staged.extend(bytemuck::cast::<_, [u32; 4]>(follower));
            }
        }
    }

    /// Moves the spans of the `batch` that has just been loaded to where their lanes are.
    pub(super) fn follow(&self, stream: &Stream, batch: &Batch, lanes: &Lanes) -> Result<()> {
        if batch.lanes.is_empty() {
            return Ok(());
        }
        assert!(batch.lanes.len() == batch.spans().len() && batch.lanes.iter().all(|&lane| lanes.lane(lane).rows > 0));
        let (rows, work_count) = (batch.tokens.len(), self.schedule.works.len());
        let followers = self.memory.at(self.extent.start(Section::Tables) + 4 * batch.groups[0].pages.len());
        let [works, tokens, positions, places, tables] =
            [Section::Works, Section::Tokens, Section::Positions, Section::Places, Section::Tables]
                .map(|section| self.section(section));
        let arguments: [&dyn Argument; _] =
            [&lanes.progress, &followers, &rows, &works, &work_count, &tokens, &positions, &places, &tables];
        let grid = Grid::new([rows.max(work_count).div_ceil(256), 1, 1], 256);
        // SAFETY: the lanes exist, and a span only moves back, so its table still covers it.
        unsafe { stream.launch(&self.attention.follow_batch, grid, &arguments) }?;
        stream.fence();
        Ok(())
    }

    pub(super) fn route(&self) -> Route<'_> {
        match self.graphs.get(&self.extent).filter(|_| self.questions.is_empty()) {
            None => Route::Launch,
            Some(None) => Route::Record,
            Some(Some(graph)) => Route::Replay(graph),
        }
    }

    /// Notes that the loaded step has run, and keeps its graph if it was recorded.
    pub(super) fn remember(&mut self, graph: Option<Graph>) {
        if self.recurs && self.questions.is_empty() {
            if self.graphs.len() == MAX_GRAPHS {
                self.graphs.clear();
            }
            self.graphs.insert(self.extent, graph);
        }
    }
}
