//! Decides what each step computes. It is synchronous, and deals only in tokens and page ids.

mod ahead;
mod drafter_pages;
mod runs;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::time::{Duration, Instant};

pub(crate) use drafter_pages::DrafterPages;
use rekindle_cache::{PageGroup, PageTable};
use rekindle_executor::{Capacity, Copies, Step, Verify};
use rekindle_kernels::sampling::Pick;

use crate::drafting::{Costs, History};
use crate::reply::Progress;
use crate::sequence::Sequence;
use crate::{Error, Stats};

/// Waiting for a neighbour's prefix costs a step, which fewer tokens than this do not repay.
const WORTH_WAITING_FOR: usize = 16;
/// How long a step waits for new look-ups in the lower tiers. Most miss at once, and need not lose a step over it.
const LOOK_UP_GRACE: Duration = Duration::from_millis(1);
/// The most tokens that a sequence imports in one step, for which the other sequences wait.
const IMPORT_CHUNK: usize = 2048;
/// So many cached tokens are computed again if the drafter lacks them. Else one chat template's head would keep it out.
const WORTH_RECOMPUTING: usize = 128;

pub(crate) struct Scheduler {
    capacity: Capacity,
    pub pages: PageGroup,
    pub drafter: Option<DrafterPages>,
    verify: Verify,
    pub costs: Costs,
    history: History,
    waiting: VecDeque<Sequence>,
    /// In order of admission.
    running: Vec<Running>,
    counters: Stats,
}

struct Running {
    sequence: Sequence,
    table: PageTable,
    /// In the drafter's group. It never has fewer tokens than `table`, once both are loaded.
    draft_table: Option<PageTable>,
    phase: Phase,
    awaits_drafter: bool,
    /// Its tokens in the step under way, and its rows beyond those.
    scheduled: usize,
    ahead: usize,
    ended: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    /// It has its pages, and what the device had of its prefix.
    Admitted,
    /// Lower tiers are writing to its pages, so it can be neither computed nor dropped.
    Loading,
    Computing,
}

impl Running {
    fn remaining(&self) -> usize {
        self.sequence.tokens.len() - self.table.computed() - self.scheduled
    }

    fn tables(&self) -> impl Iterator<Item = &PageTable> {
        [&self.table].into_iter().chain(&self.draft_table)
    }

    fn is_decoding(&self) -> bool {
        let Self { sequence, table, phase, .. } = self;
        *phase == Phase::Computing && sequence.reply.generated() > 0 && table.computed() + 1 == sequence.tokens.len()
    }

    /// Records that its first `end` tokens are computed.
    fn commit(&mut self, end: usize, pages: &mut PageGroup, drafter: Option<&mut DrafterPages>) {
        let Self { sequence, table, draft_table, .. } = self;
        if table.computed() < sequence.public() {
            pages.commit(table, &sequence.tokens[..end.min(sequence.public())]);
        }
        table.keep_private(end);
        if let (Some(drafter), Some(table)) = (drafter, draft_table)
            && table.computed() < end
        {
            drafter.pages.commit(table, &sequence.tokens[..end]);
        }
    }
}

impl Scheduler {
    pub fn new(capacity: Capacity, pages: PageGroup, drafter: Option<DrafterPages>, verify: Verify) -> Self {
        let (costs, history) = (Costs::new(capacity.free_rows), History::default());
        Self {
            capacity,
            pages,
            drafter,
            verify,
            costs,
            history,
            waiting: VecDeque::new(),
            running: Vec::new(),
            counters: Stats::default(),
        }
    }

    pub fn add(&mut self, sequence: Sequence) {
        self.waiting.push_back(sequence);
    }

    pub fn is_idle(&self) -> bool {
        self.running.is_empty() && self.waiting.is_empty()
    }

    pub fn stats(&self) -> Stats {
        Stats { running: self.running.len(), waiting: self.waiting.len(), pages: self.pages.usage(), ..self.counters }
    }

    /// Drops the sequences that ended or were cancelled. What they computed stays cached.
    pub fn retire(&mut self) {
        self.waiting.retain(|sequence| !sequence.reply.is_cancelled());
        let leaves = |running: &mut Running| {
            let over = running.ended || running.sequence.reply.is_cancelled();
            if over {
                running.tables().for_each(PageTable::cancel_load);
            }
            over && running.phase != Phase::Loading
        };
        for gone in Vec::from_iter(self.running.extract_if(.., leaves)) {
            self.close(gone).speculation.finish(&mut self.history);
        }
    }

    pub fn groups(&mut self) -> impl Iterator<Item = &mut PageGroup> {
        [&mut self.pages].into_iter().chain(self.drafter.as_mut().map(|drafter| &mut drafter.pages))
    }

    /// Forgets the cached KV and the earlier replies, unless a sequence is running. See [`PageGroup::clear`].
    pub fn clear(&mut self, lower_tiers: bool) -> bool {
        self.retire();
        if !self.running.is_empty() {
            return false;
        }
        self.history = History::default();
        self.groups().map(|group| group.clear(lower_tiers)).filter(|cleared| !cleared).count() == 0
    }

    /// Decides which sequences have pages. The `copies` that it asks for must be done before the step is planned.
    pub fn admit(&mut self, copies: &mut Copies) {
        *copies = Copies::default();
        self.retire();
        self.make_room();
        self.admit_waiting(copies);
    }

    /// Plans the next step, after any [`draft`](Self::draft). It has no tokens if no sequence is ready.
    pub fn schedule(&mut self, step: &mut Step) {
        step.clear();
        self.advance_loads();
        let spare_outputs = self.share_out_tokens();
        self.share_out_drafts(spare_outputs);
        for Running { sequence, table, draft_table, scheduled, ahead, .. } in
            self.running.iter_mut().filter(|running| running.scheduled > 0)
        {
            sequence.push_rows(table, *scheduled, *ahead, step);
            if let (Some(drafter), Some(span)) = (&mut self.drafter, step.batch.spans.last()) {
                drafter.follow(draft_table, sequence, span, &mut step.features);
            }
        }
    }

    /// Takes the picks, and the probes' weights, of the step that was last planned.
    pub fn complete(&mut self, mut picks: impl Iterator<Item = Pick>, mut weights: impl Iterator<Item = Vec<u64>>) {
        self.counters.steps += 1;
        for running in self.running.iter_mut().filter(|running| running.scheduled > 0) {
            let Running { sequence, table, scheduled, ended, .. } = running;
            let slots = table.computed()..table.computed() + std::mem::take(scheduled);
            sequence.take_weights(&slots, &mut weights);
            if (sequence.imported() + 1..sequence.tokens.len()).contains(&slots.end) {
                sequence.reply.report_reading(slots.end - sequence.imported());
            }
            let generated = sequence.reply.generated();
            for pick in picks.by_ref().take(sequence.outputs(slots.clone()).len()) {
                *ended = *ended || sequence.take(pick) == Progress::Ended;
            }
            let end = slots.end + running.take_ahead(picks.by_ref(), &mut self.counters.drafts);
            running.commit(end, &mut self.pages, self.drafter.as_mut());
            let sequence = &running.sequence;
            self.counters.computed_tokens += end.saturating_sub(slots.start.max(sequence.imported())) as u64;
            self.counters.generated_tokens += (sequence.reply.generated() - generated) as u64;
        }
        self.retire();
    }

    /// Learns what a step of so many rows takes.
    pub fn record_time(&mut self, rows: usize, time: Duration) {
        self.costs.record_step(rows, time);
        self.groups().filter_map(|group| group.tiers()).for_each(|tiers| tiers.record_step(rows, time));
    }

    pub fn fail_all(&self, error: &rekindle_kernels::Error) {
        for sequence in self.running.iter().map(|running| &running.sequence).chain(&self.waiting) {
            sequence.reply.fail(Error::Backend(error.clone()));
        }
    }

    fn close(&mut self, Running { sequence, table, mut draft_table, .. }: Running) -> Sequence {
        self.pages.close(table, &sequence.tokens);
        self.drafter.iter_mut().for_each(|drafter| drafter.close(&mut draft_table, &sequence));
        sequence
    }

    /// Sends a running sequence back to the head of the queue.
    fn requeue(&mut self, index: usize) {
        let running = self.running.remove(index);
        let sequence = self.close(running);
        self.waiting.push_front(sequence);
    }

    /// Gives each running sequence room for its newest token. When pages run out, the newest sequence goes back to
    /// the head of the queue, and later finds cached whatever of its KV has survived.
    fn make_room(&mut self) {
        let mut next = 0;
        while let Some(Running { sequence, table, .. }) = self.running.get_mut(next) {
            if self.pages.reserve(table, sequence.tokens.len()) {
                next += 1;
            } else if let Some(newest) = self.running.iter().rposition(|running| running.phase == Phase::Computing) {
                self.requeue(newest);
                self.counters.preemptions += 1;
            }
        }
    }

    /// Admits in order of arrival, each sequence with pages for all its tokens. One that waits for a neighbour's
    /// prefix is passed over; one that lacks pages is not, so that short requests cannot starve a long one.
    fn admit_waiting(&mut self, copies: &mut Copies) {
        let mut next = 0;
        while next < self.waiting.len() && self.running.len() < self.capacity.sequences {
            if self.awaits_neighbour(next) {
                next += 1;
                continue;
            }
            let head = &self.waiting[next];
            let Some(table) = self.pages.open(head.root, head.reusable(), head.tokens.len(), &mut copies.target) else {
                break;
            };
            self.running.push(Running {
                draft_table: self.drafter.as_mut().and_then(|drafter| drafter.open(head, &mut copies.drafter)),
                sequence: self.waiting.remove(next).expect("it was just looked at"),
                table,
                phase: Phase::Admitted,
                awaits_drafter: false,
                scheduled: 0,
                ahead: 0,
                ended: false,
            });
        }
    }

    /// Asks the lower tiers for what new sequences lack, and lets those whose load has ended be computed.
    fn advance_loads(&mut self) {
        let mut deadline = Instant::now();
        for Running { sequence, table, draft_table, phase, .. } in &mut self.running {
            if *phase == Phase::Admitted {
                if let (Some(drafter), Some(table)) = (&mut self.drafter, draft_table) {
                    drafter.start_load(table, sequence);
                }
                self.pages.start_load(table, sequence.root, &sequence.tokens, sequence.reusable().len());
                (*phase, deadline) = (Phase::Loading, Instant::now() + LOOK_UP_GRACE);
            }
        }
        for index in (0..self.running.len()).rev() {
            let running @ Running { phase: Phase::Loading, .. } = &mut self.running[index] else { continue };
            self.pages.finish_load(&mut running.table, &running.sequence.tokens, deadline);
            if let (Some(drafter), Some(table)) = (&mut self.drafter, &mut running.draft_table) {
                drafter.finish_load(table, &running.sequence, deadline);
            }
            if !running.tables().any(PageTable::is_loading) {
                self.start_computing(index);
            }
        }
        self.retire();
    }

    /// Where the drafter has less cached than the target, the sequence starts again from there or goes without it.
    fn start_computing(&mut self, index: usize) {
        let Running { sequence, table, draft_table, phase, .. } = &mut self.running[index];
        let lacking = draft_table.as_ref().map_or(0, |own| table.computed().saturating_sub(own.computed()));
        if (1..=WORTH_RECOMPUTING).contains(&lacking) {
            sequence.reuse_limit = table.computed() - lacking;
            return self.requeue(index);
        }
        if let Some(drafter) = self.drafter.as_mut().filter(|_| lacking > 0) {
            drafter.close(draft_table, sequence);
        }
        (*phase, sequence.reuse_limit) = (Phase::Computing, usize::MAX);
        if sequence.reply.admit(sequence.reused(table.computed()), table.hits()) {
            self.counters.prompt_tokens += sequence.tokens.len() as u64;
            self.counters.cached_tokens.add(table.hits());
        }
    }

    /// Whether a running sequence is about to compute a start that this waiting one shares.
    fn awaits_neighbour(&mut self, index: usize) -> bool {
        let sequence = &mut self.waiting[index];
        let reading =
            self.running.iter().filter(|running| running.remaining() > 1 || running.sequence.reply.generated() == 0);
        let Some(shared) = reading.map(|running| sequence.shared_with(&running.sequence)).max() else { return false };
        let cached = self.pages.cached(sequence.root, sequence.reusable());
        if shared >= cached + WORTH_WAITING_FOR {
            sequence.awaited = shared;
        }
        cached < shared.min(sequence.awaited)
    }

    /// Every decoding sequence gets its token. Of the chunk that is left for prompts, half goes to the oldest, so that
    /// it always advances, and the rest to the shortest first, so that a question does not wait for a book. Returns the
    /// outputs that are left over.
    fn share_out_tokens(&mut self) -> usize {
        let mut chunk = self.capacity.chunk;
        let mut spare_outputs = self.capacity.sequences - self.running.len();
        let mut prompts = Vec::new();
        for running in self.running.iter_mut().filter(|running| running.phase == Phase::Computing) {
            let to_import = running.sequence.imported().saturating_sub(running.table.computed());
            if to_import > 0 {
                running.scheduled = to_import.min(IMPORT_CHUNK);
            } else if running.remaining() > 1 {
                prompts.push(running);
            } else {
                running.scheduled = 1;
                chunk = self.capacity.mixed_chunk;
            }
        }
        let mut grant = |running: &mut Running, most: usize| {
            // One output is set aside for each sequence. Scoring a prompt takes more.
            let start = running.table.computed();
            let outputs = |count| running.sequence.outputs(start..start + count).len().saturating_sub(1);
            let unscored = running.sequence.first_output - start;
            let allowed = unscored + 1 + outputs(running.scheduled) + spare_outputs;
            let count = (running.scheduled + running.remaining().min(most)).min(allowed);
            spare_outputs -= outputs(count) - outputs(running.scheduled);
            count - std::mem::replace(&mut running.scheduled, count)
        };

        if let Some(oldest) = prompts.first_mut() {
            chunk -= grant(oldest, chunk.div_ceil(2));
        }
        prompts.sort_by_key(|running| running.remaining());
        for running in prompts {
            chunk -= grant(running, chunk);
        }
        spare_outputs
    }
}
