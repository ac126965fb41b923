//! An executor whose sampled tokens are a hash of everything that it reads through the page tables.
//!
//! A token's KV is its [`History`], in every group. So a page of the right tokens after other ones is as wrong as one
//! that is missing, and all groups lie in one memory, where a slab that two of them use shows too.
//! A state page has the history of its last token, and the position before which it cannot go back.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::iter::successors;

use rekindle_cache::{PageOp, SlabLayout};
use rekindle_executor::{
    Block, Capacity, DraftCapacity, DraftMethod, Drafted, MultiStepDecode, ScheduledSequence, SequenceSlots, Step,
};
use rekindle_kernels::multi_step::AcceptedToken;
use rekindle_kernels::sampling::{Fault, Logprobs, SampleResult, SampleRow, SampledToken};
use rekindle_kernels::selection::{CANDIDATES, Drawn};
use rekindle_kernels::state::{MAX_UNCONFIRMED, StateSpan};
use rekindle_kernels::{Batch, PAGE_TOKENS, PageId};

/// Makes the logits NaN from its position on.
pub const POISON: u32 = 255;
pub const DRAFTER: DraftCapacity = DraftCapacity { blocks: 3, slots: 6, depth: 5, method: DraftMethod::OnePass };

/// Mostly the model goes round in this loop, so that drafts are often right.
fn looped(token: u32) -> u32 {
    (token + 1) % 7
}

pub fn digest(tokens: &[u32]) -> u32 {
    let mut hasher = DefaultHasher::new();
    tokens.hash(&mut hasher);
    if hasher.finish() % 1000 < 700 {
        tokens.last().map_or(0, |&last| looped(last))
    } else {
        (hasher.finish() % 200) as u32
    }
}

/// The first token from `wanted` on, and round again, that `mask` allows.
pub fn first_allowed(wanted: u32, mask: &[u32]) -> Option<u32> {
    (wanted..32 * mask.len() as u32).chain(0..wanted).find(|token| mask[*token as usize / 32] >> (token % 32) & 1 == 1)
}

/// Stands for a token and all before it. 0 is none.
pub type History = usize;

#[derive(Clone, Copy, Default)]
pub struct Cell {
    /// That wrote it, unless it is zeroed.
    group: Option<usize>,
    history: History,
    /// In a state page.
    confirmed: usize,
}

pub struct Fake {
    capacity: Capacity,
    pub layout: SlabLayout,
    /// One for each of the layout's bytes.
    memory: Vec<Cell>,
    /// For each history, the one before it and its last token.
    steps: Vec<(History, u32)>,
    histories: HashMap<(History, u32), History>,
}

impl Fake {
    pub fn new(capacity: Capacity, layout: SlabLayout) -> Self {
        let memory = vec![Cell::default(); layout.bytes()];
        Self { capacity, layout, memory, steps: vec![(0, POISON)], histories: HashMap::new() }
    }

    pub fn prepare_pages(&mut self, ops: Vec<PageOp>) {
        for op in ops {
            match op {
                PageOp::Copy { group, copy } => {
                    let [from, to] = [copy.from, copy.to].map(|page| self.cells(group, &[page], 0).start);
                    let cells = self.layout.groups[group].page_bytes / PAGE_TOKENS * copy.tokens;
                    self.memory.copy_within(from..from + cells, to);
                }
                PageOp::Zero { group, pages } => pages.for_each(|page| {
                    let start = self.cells(group, &[page], 0).start;
                    self.memory[start..][..self.layout.groups[group].page_bytes].fill(Cell::default());
                }),
            }
        }
    }

    pub fn draft(&mut self, Block { chain, anchor_slot, pages, depth, .. }: &Block) -> Vec<Drafted> {
        let drafted = |token| Drafted {
            drawn: Drawn { token, candidates: [0; CANDIDATES], tickets: [0; CANDIDATES] },
            confidence: None,
        };
        self.draft_after(chain.anchor, *anchor_slot, pages).into_iter().skip(1).take(*depth).map(drafted).collect()
    }

    pub fn step(&mut self, Step { batch, sampling, features, .. }: &Step) -> Vec<SampleResult> {
        assert!(batch.spans().len().max(batch.outputs.len()) <= self.capacity.sequences);
        assert!(batch.tokens.len() <= self.capacity.chunk + self.capacity.sequences);
        assert_eq!(batch.outputs.len(), sampling.rows.len());
        let groups =
            Vec::from_iter((0..batch.groups.len()).map(|group| self.store(batch, group, group, &batch.tokens)));
        let rows = groups.first().cloned().unwrap_or_default();
        assert!(groups.iter().all(|group| *group == rows), "the groups have seen different tokens");
        assert_eq!(batch.states.len(), self.layout.state_group().map_or(0, |_| batch.spans().len()));
        for (span, state) in batch.spans().iter().zip(&batch.states) {
            self.recur(state, span.first_slot, &rows[span.rows.clone()]);
        }
        if !features.tokens.is_empty() {
            let tokens = Vec::from_iter(features.outputs.iter().map(|&row| batch.tokens[row]));
            let stored = self.store(features, 0, self.drafter(), &tokens);
            assert!(stored.into_iter().eq(features.outputs.iter().map(|&row| rows[row])));
        }
        let words = sampling.masks.len() / sampling.rows.iter().filter(|row| row.mask.is_some()).count().max(1);
        let sample = |(&output, row): (&usize, &SampleRow)| {
            let sampled = self.sample(rows[output], row)?;
            let Some(mask) = row.mask.map(|start| &sampling.masks[start..start + words]) else { return Ok(sampled) };
            Ok(SampledToken { token: first_allowed(sampled.token, mask).ok_or(Fault::NothingAllowed)?, ..sampled })
        };
        batch.outputs.iter().zip(&sampling.rows).map(sample).collect()
    }

    pub fn multi_step_decode(&mut self, decode: &MultiStepDecode) -> Vec<Vec<AcceptedToken>> {
        assert!(decode.steps <= self.capacity.steps && decode.rows() <= self.capacity.sequences);
        assert!(decode.chains().len() <= DRAFTER.blocks && decode.sequences.len() == decode.sampling.rows.len());
        decode
            .sequences
            .iter()
            .zip(&decode.sampling.rows)
            .map(|(scheduled, row)| self.decode_sequence(scheduled, row, decode.steps))
            .collect()
    }

    fn decode_sequence(
        &mut self,
        scheduled: &ScheduledSequence,
        request: &SampleRow,
        steps: usize,
    ) -> Vec<AcceptedToken> {
        let (ScheduledSequence { sequence, slots, drafter_slots, state, chain }, mut accepted) =
            (scheduled, Vec::new());
        let (mut last, last_planned) = (sequence.anchor, slots[0].anchor_slot + (steps - 1) * sequence.rows);
        let reaches = |slots: &SequenceSlots, rows| last_planned + rows <= slots.table.len() * PAGE_TOKENS;
        assert!(slots.iter().all(|slots| reaches(slots, sequence.rows)));
        assert!(
            drafter_slots.iter().all(|slots| reaches(slots, sequence.rows.max(chain.map_or(0, |_| DRAFTER.slots))))
        );
        let mut state = state.clone();
        for _ in 0..steps {
            let slot = slots[0].anchor_slot + accepted.len();
            let mut tokens =
                chain.map_or(vec![last], |_| self.draft_after(last, slot, &drafter_slots.as_ref().unwrap().table));
            tokens.truncate(sequence.rows);
            let groups = slots.iter().chain(drafter_slots).enumerate();
            let groups = Vec::from_iter(groups.map(|(group, slots)| self.append(group, &slots.table, slot, &tokens)));
            assert!(groups.iter().all(|group| *group == groups[0]), "the groups have seen different tokens");
            if let Some(state) = &mut state {
                self.recur(state, slot, &groups[0]);
                state.snapshots.clear();
            }
            for (row, &history) in groups[0].iter().enumerate() {
                let sample = self.sample(history, request);
                last = sample.as_ref().map_or(0, |sampled| sampled.token);
                accepted.push(AcceptedToken { row, sample });
                if tokens.get(row + 1) != Some(&last) {
                    break;
                }
            }
        }
        accepted
    }

    /// The anchor and its draft. The block leaves its slots unfit for later ones.
    fn draft_after(&mut self, anchor: u32, slot: usize, pages: &[PageId]) -> Vec<u32> {
        self.history_before(self.drafter(), pages, slot);
        (slot..slot + DRAFTER.slots).for_each(|slot| self.write(self.drafter(), pages, slot, 0));
        successors(Some(anchor), |&token| Some(looped(token))).take(1 + DRAFTER.depth).collect()
    }

    pub fn tokens_of(&self, history: History) -> Vec<u32> {
        let histories =
            successors(Some(history), |&history| Some(self.steps[history].0)).take_while(|&history| history > 0);
        let mut seen = Vec::from_iter(histories.map(|history| self.steps[history].1));
        seen.reverse();
        seen
    }

    fn sample(&self, history: History, row: &SampleRow) -> SampleResult {
        let seen = self.tokens_of(history);
        let token = row.forced.unwrap_or(digest(&seen));
        let logprobs =
            row.logprobs.map(|_| Logprobs { chosen: digest(&seen) as f32, top: vec![(token, 0.0)], rank: None });
        if seen.contains(&POISON) { Err(Fault::NotFinite) } else { Ok(SampledToken { token, logprobs }) }
    }

    fn drafter(&self) -> usize {
        self.layout.groups.iter().position(|group| group.optional).unwrap()
    }

    /// The history of the first `tokens` tokens of `history`.
    fn start_of(&self, history: History, tokens: usize) -> History {
        let all = Vec::from_iter(successors(Some(history), |&history| (history > 0).then(|| self.steps[history].0)));
        all[all.len() - 1 - tokens]
    }

    /// Takes `rows`, which attention has found to be these histories, into a state that must have had all before them.
    fn recur(&mut self, state: &StateSpan, first_slot: usize, rows: &[History]) {
        let (group, end) = (self.layout.state_group().unwrap(), first_slot + rows.len());
        assert!(state.confirmed <= end && end - state.confirmed <= MAX_UNCONFIRMED);
        for (layer, &page) in state.pages.iter().enumerate() {
            let before = self.replace_state(group, page, rows[rows.len() - 1], state.confirmed);
            assert!(before.confirmed <= first_slot.min(state.confirmed), "the state cannot go back so far");
            assert_eq!(self.start_of(before.history, first_slot), self.steps[rows[0]].0, "the state is another's");
            for snapshot in &state.snapshots {
                assert!((before.confirmed..=state.confirmed).contains(&snapshot.position));
                let history = self.start_of(rows[rows.len() - 1], snapshot.position);
                assert!(self.replace_state(group, snapshot.pages[layer], history, snapshot.position).group.is_none());
            }
        }
    }

    /// Returns what the page held.
    pub fn replace_state(&mut self, group: usize, page: PageId, history: History, confirmed: usize) -> Cell {
        let cells = self.cells(group, &[page], 0).start..self.cells(group, &[page], PAGE_TOKENS - 1).end;
        let (cells, after) = (&mut self.memory[cells], Cell { group: Some(group), history, confirmed });
        let before = cells[0];
        assert!(cells.iter().all(|cell| cell.history == before.history && cell.group.is_none_or(|own| own == group)));
        cells.fill(after);
        before
    }

    /// Computes the spans of the batch's group `index` into `group`, and returns each row's history.
    fn store(&mut self, batch: &Batch, index: usize, group: usize, tokens: &[u32]) -> Vec<History> {
        let tables = &batch.groups[index];
        let spans = tables.spans.iter();
        spans
            .flat_map(|span| self.append(group, tables.table(span), span.first_slot, &tokens[span.rows.clone()]))
            .collect()
    }

    fn append(&mut self, group: usize, table: &[PageId], first_slot: usize, tokens: &[u32]) -> Vec<History> {
        let histories = self.histories_of(self.history_before(group, table, first_slot), tokens);
        (first_slot..).zip(&histories).for_each(|(slot, &history)| self.write(group, table, slot, history));
        histories
    }

    /// That of each of `tokens`, which follow `history`.
    pub fn histories_of(&mut self, mut history: History, tokens: &[u32]) -> Vec<History> {
        let append = |&token| {
            let step = (history, token);
            history = *self.histories.entry(step).or_insert_with(|| {
                self.steps.push(step);
                self.steps.len() - 1
            });
            history
        };
        tokens.iter().map(append).collect()
    }

    pub fn history_at(&self, group: usize, table: &[PageId], slot: usize) -> History {
        let cells = &self.memory[self.cells(group, table, slot)];
        assert!(cells.iter().all(|cell| cell.group == Some(group) && cell.history > 0), "slot {slot} has no KV");
        cells[0].history
    }

    /// Reads all that a row at `slot` attends to, which must be one sequence's.
    fn history_before(&self, group: usize, table: &[PageId], slot: usize) -> History {
        let first = self.layout.groups[group].kind.pages_before(slot).start * PAGE_TOKENS;
        let read = |slot| self.history_at(group, table, slot);
        let start = if first == 0 { 0 } else { self.steps[read(first)].0 };
        (first..slot).map(read).fold(start, |before, history| {
            assert_eq!(self.steps[history].0, before, "group {group} has a page of another sequence");
            history
        })
    }

    pub fn write(&mut self, group: usize, table: &[PageId], slot: usize, history: History) {
        let cells = self.cells(group, table, slot);
        for cell in &mut self.memory[cells] {
            assert!(cell.group.is_none_or(|own| own == group), "the slab was not zeroed, or is another group's");
            *cell = Cell { group: Some(group), history, confirmed: 0 };
        }
    }

    fn cells(&self, group: usize, table: &[PageId], slot: usize) -> std::ops::Range<usize> {
        let page_bytes = self.layout.groups[group].page_bytes;
        let width = page_bytes / PAGE_TOKENS;
        let start = self.layout.slabs.offset(table[slot / PAGE_TOKENS], page_bytes) + slot % PAGE_TOKENS * width;
        start..start + width
    }
}
