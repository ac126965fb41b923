//! Decides what each step computes. It is synchronous, and deals only in tokens and page ids.
//!
//! A step is [`admit`](Scheduler::admit), [`draft`](Scheduler::draft), [`schedule`](Scheduler::schedule) and
//! [`complete`](Scheduler::complete), with the executor's work in between. The queues' policy is in
//! `admission`.

mod admission;
mod ahead;
mod chunks;
mod drafter_pages;
mod loads;
mod owners;
mod running;
mod runs;
mod shared_prefix;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::time::Duration;

pub(crate) use drafter_pages::DrafterPages;
use rekindle_cache::{PageGroup, PageTable};
use rekindle_executor::{Capacity, Copies, Step, Verify};
use rekindle_kernels::sampling::Pick;
use running::{Phase, Running};

use crate::drafting::{Costs, History};
use crate::sequence::Sequence;
use crate::{Error, Stats};

pub(crate) struct Scheduler {
    capacity: Capacity,
    pub pages: PageGroup,
    pub drafter: Option<DrafterPages>,
    verify: Verify,
    pub costs: Costs,
    history: History,
    /// In order of arrival, and so of id.
    waiting: VecDeque<Sequence>,
    /// In order of admission.
    running: Vec<Running>,
    next_id: u64,
    counters: Stats,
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
            next_id: 0,
            counters: Stats::default(),
        }
    }

    /// Queues the sequences of one request.
    pub fn add(&mut self, request: Vec<Sequence>) {
        let request_id = self.next_id;
        for mut sequence in request {
            (sequence.id, sequence.request_id) = (self.next_id, request_id);
            self.next_id += 1;
            self.waiting.push_back(sequence);
        }
    }

    /// Whether there are sequences, and all of them wait for their readers.
    pub fn is_paused(&self) -> bool {
        self.running.is_empty() && !self.is_idle() && !self.waiting.iter().any(|sequence| sequence.reply.may_resume())
    }

    pub fn is_idle(&self) -> bool {
        self.running.is_empty() && self.waiting.is_empty()
    }

    pub fn stats(&self) -> Stats {
        Stats { running: self.running.len(), waiting: self.waiting.len(), pages: self.pages.usage(), ..self.counters }
    }

    /// Decides which sequences have pages. The `copies` that it asks for must be done before the step is planned.
    pub fn admit(&mut self, copies: &mut Copies) {
        *copies = Copies::default();
        self.retire();
        self.pause_unread();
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
            if let (Some(drafter), Some(span)) = (&mut self.drafter, step.batch.spans().last()) {
                drafter.follow(draft_table, sequence, span, &mut step.features);
            }
        }
    }

    /// Takes the picks, and the probes' weights, of the step that was last planned.
    pub fn complete(&mut self, mut picks: impl Iterator<Item = Pick>, mut weights: impl Iterator<Item = Vec<u64>>) {
        self.count_steps(1);
        for running in self.running.iter_mut().filter(|running| running.scheduled > 0) {
            let end = running.take_step(&mut picks, &mut weights, &mut self.counters);
            running.commit(end, &mut self.pages, self.drafter.as_mut());
        }
        self.retire();
    }

    fn count_steps(&mut self, steps: u64) {
        self.counters.steps += steps;
        let computing = self.running.iter_mut().filter(|running| running.phase == Phase::Computing);
        let sequences = computing.map(|running| &mut running.sequence).chain(&mut self.waiting);
        sequences.for_each(|sequence| sequence.reply.steps += steps);
    }

    /// Drops the sequences that ended or were cancelled. What they computed stays cached.
    fn retire(&mut self) {
        self.waiting.retain(|sequence| !sequence.reply.is_cancelled());
        let leaves = |running: &mut Running| {
            let over = running.ended || running.sequence.reply.is_cancelled();
            if over {
                running.tables().for_each(PageTable::cancel_load);
            }
            over && running.phase != Phase::Loading
        };
        for gone in Vec::from_iter(self.running.extract_if(.., leaves)) {
            let sequence = self.close(gone);
            sequence.speculation.finish(&mut self.history, sequence.owner.as_ref());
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

    /// Learns what a step of so many rows takes.
    pub fn record_time(&mut self, rows: usize, time: Duration) {
        self.costs.record_step(rows, time);
        self.groups().filter_map(|group| group.tiers()).for_each(|tiers| tiers.record_step(rows, time));
    }

    pub fn fail_all(&mut self, error: &rekindle_kernels::Error) {
        for sequence in self.running.iter_mut().map(|running| &mut running.sequence).chain(&mut self.waiting) {
            sequence.reply.fail(Error::Backend(error.clone()));
        }
    }

    fn close(&mut self, Running { sequence, table, mut draft_table, .. }: Running) -> Sequence {
        self.pages.close(table, &sequence.tokens);
        self.drafter.iter_mut().for_each(|drafter| drafter.close(&mut draft_table, &sequence));
        sequence
    }

    /// Sends a running sequence back to its place in the queue.
    fn requeue(&mut self, index: usize) {
        let running = self.running.remove(index);
        let sequence = self.close(running);
        self.waiting.insert(self.waiting_index(sequence.id), sequence);
    }

    /// Where the sequence `id` stands in the queue, or belongs.
    fn waiting_index(&self, id: u64) -> usize {
        self.waiting.partition_point(|sequence| sequence.id < id)
    }
}
