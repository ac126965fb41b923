//! The one input of a step: a ragged batch, in which prefill and decode are spans of different lengths.

use std::ops::Range;

use crate::state::StateSpan;
use crate::{PAGE_TOKENS, PackedPrefix, PageId, Probe};

/// The largest batch that a step may hold. Buffers are sized by it once.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Limits {
    /// Tokens in a batch.
    pub rows: usize,
    /// Sequences in a batch, and also rows whose logits are computed.
    pub outputs: usize,
    /// Paged tokens in one sequence.
    pub context: usize,
}

/// One sequence's consecutive rows in a batch.
///
/// A *slot* numbers the sequence's paged tokens from 0: slot `s` lies in page `s / PAGE_TOKENS` of its table.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Span {
    /// Its rows in [`Batch::tokens`]. Never empty.
    pub rows: Range<usize>,
    /// The slot of its first row. All earlier slots hold keys and values already.
    pub first_slot: usize,
    /// Its page table in [`GroupTables::pages`], which covers exactly its slots.
    pub pages: Range<usize>,
    pub packed: Option<PackedPrefix>,
}

impl Span {
    /// The slots of its rows. The end is the sequence's paged length after this step.
    pub fn slots(&self) -> Range<usize> {
        self.first_slot..self.first_slot + self.rows.len()
    }

    /// The positions that rotate its rows.
    pub fn positions(&self) -> Range<usize> {
        let first = self.first_slot + self.packed.map_or(0, |prefix| prefix.positions);
        first..first + self.rows.len()
    }
}

/// Where a sequence's next tokens go in one group.
///
/// The first group's span gives the rows their positions, whatever the others' slots and packed prefixes are.
#[derive(Debug, Clone, Copy)]
pub struct Slots<'a> {
    pub first_slot: usize,
    /// It may hold more pages than the tokens need.
    pub table: &'a [PageId],
    pub packed: Option<PackedPrefix>,
}

impl<'a> Slots<'a> {
    /// Of a sequence without a packed prefix.
    pub fn new(first_slot: usize, table: &'a [PageId]) -> Self {
        Self { first_slot, table, packed: None }
    }
}

/// A batch's sequences in one [`KvGroup`](crate::KvGroup).
#[derive(Debug, Clone, Default)]
pub struct GroupTables {
    pub spans: Vec<Span>,
    /// The spans' page tables, one after another.
    pub pages: Vec<PageId>,
}

impl GroupTables {
    pub fn table(&self, span: &Span) -> &[PageId] {
        &self.pages[span.pages.clone()]
    }

    fn push(&mut self, rows: Range<usize>, Slots { first_slot, table, packed }: Slots) {
        let table = &table[..(first_slot + rows.len()).div_ceil(PAGE_TOKENS)];
        let pages = self.pages.len()..self.pages.len() + table.len();
        self.pages.extend_from_slice(table);
        self.spans.push(Span { rows, first_slot, pages, packed });
    }
}

/// The tokens of one step. Spans may read the same pages, but a page that one of them writes is its alone.
#[derive(Debug, Clone, Default)]
pub struct Batch {
    pub tokens: Vec<u32>,
    /// Each has a span for every sequence, with the same rows as in the others.
    pub groups: Vec<GroupTables>,
    /// One for every sequence, if the model has recurrent layers.
    pub states: Vec<StateSpan>,
    /// The rows whose logits are wanted, rising. May be empty.
    pub outputs: Vec<usize>,
    pub probes: Vec<Probe>,
    /// Batches of about this size will follow, as an encoder's do, so a back end may record the step.
    pub recurs: bool,
    /// In a [multi-step decode](crate::multi_step), the index of each span's sequence. Otherwise it is empty.
    pub sequence_ids: Vec<usize>,
    /// There, how many of the tokens of a sequence's step come before its span. Only a drafter's later passes skip any.
    pub skipped_tokens: usize,
}

impl Batch {
    /// Empties the batch and keeps its allocations.
    pub fn clear(&mut self) {
        self.tokens.clear();
        for group in &mut self.groups {
            group.spans.clear();
            group.pages.clear();
        }
        self.states.clear();
        self.outputs.clear();
        self.probes.clear();
        self.recurs = false;
        self.sequence_ids.clear();
        self.skipped_tokens = 0;
    }

    /// Appends a sequence's next `tokens`, with their slots in each group, and returns their rows.
    pub fn push<'a>(
        &mut self,
        tokens: impl IntoIterator<Item = &'a u32>,
        groups: impl IntoIterator<Item = Slots<'a>>,
    ) -> Range<usize> {
        let first_row = self.tokens.len();
        self.tokens.extend(tokens);
        let rows = first_row..self.tokens.len();
        for (index, slots) in groups.into_iter().enumerate() {
            if index == self.groups.len() {
                self.groups.push(GroupTables::default());
            }
            self.groups[index].push(rows.clone(), slots);
        }
        rows
    }

    /// The first group's spans, which give the rows and positions of all groups.
    pub fn spans(&self) -> &[Span] {
        self.groups.first().map_or(&[], |group| &group.spans)
    }
}

/// Which slots of its own sequence a row attends to, as distances from its slot. A packed prefix is always seen whole.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Mask {
    pub behind: u32,
    pub ahead: u32,
}

impl Mask {
    pub const CAUSAL: Self = Self { behind: u32::MAX, ahead: 0 };
    /// The whole sequence: an encoder's rows, or a draft block over its prefix.
    pub const BIDIRECTIONAL: Self = Self { behind: u32::MAX, ahead: u32::MAX };

    /// Causal, and within any `window`, which counts the row's own slot.
    pub fn causal_within(window: Option<usize>) -> Self {
        Self { behind: window.and_then(|window| u32::try_from(window - 1).ok()).unwrap_or(u32::MAX), ahead: 0 }
    }

    /// The slots that the row at `slot` sees, in a sequence of `length` slots.
    pub fn visible(self, slot: usize, length: usize) -> Range<usize> {
        slot.saturating_sub(self.behind as usize)..length.min((slot + 1).saturating_add(self.ahead as usize))
    }
}
