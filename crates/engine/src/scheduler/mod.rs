//! Decides what each step computes. It is synchronous, and deals only in tokens and page ids.
//!
//! A step is [`admit`](Scheduler::admit), [`draft`](Scheduler::draft), [`schedule`](Scheduler::schedule) and
//! [`complete`](Scheduler::complete), with the executor's work in between. The queues' policy is in
//! `admission`. Each of the first three may leave [ops](CacheManager::take_ops) for the executor. What would
//! hold up other sequences leaves as [jobs](Job) for other threads: see `masks` and `copies`.

mod admission;
mod ahead;
mod chunks;
mod copies;
mod drafter;
mod loads;
mod masks;
mod multi_step;
mod owners;
mod running;
mod shared_prefix;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use drafter::DraftPlan;
use rekindle_cache::CacheManager;
use rekindle_executor::{Capacity, KvTransfer, Step, Verify};
use rekindle_kernels::sampling::SampleResult;
use rekindle_models::ModelSpec;
use running::{Phase, Running};

use crate::drafting::{Costs, History, Priors};
use crate::jobs::Job;
use crate::sequence::Sequence;
use crate::{Error, Stats};

pub(crate) struct Scheduler {
    capacity: Capacity,
    pub cache: CacheManager,
    transfer: Arc<dyn KvTransfer>,
    copy_jobs: Vec<Job>,
    verify: Verify,
    costs: Costs,
    /// For the step that is being planned.
    draft_plan: DraftPlan,
    /// How earlier replies have accepted each place of the drafter's drafts.
    priors: Priors,
    history: History,
    /// In order of arrival, and so of id.
    waiting: VecDeque<Sequence>,
    /// In order of admission.
    running: Vec<Running>,
    next_id: u64,
    counters: Stats,
}

impl Scheduler {
    pub fn new(
        capacity: Capacity,
        cache: CacheManager,
        transfer: Arc<dyn KvTransfer>,
        spec: &ModelSpec,
        verify: Verify,
    ) -> Self {
        let costs = Costs::new(capacity.free_rows, capacity.sequences, |rows| spec.weights_read(rows));
        Self {
            capacity,
            cache,
            transfer,
            copy_jobs: Vec::new(),
            verify,
            costs,
            draft_plan: DraftPlan::default(),
            priors: Priors::default(),
            history: History::default(),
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
        Stats { running: self.running.len(), waiting: self.waiting.len(), pages: self.cache.usage(), ..self.counters }
    }

    /// Decides which sequences have pages.
    pub fn admit(&mut self) {
        self.collect_masks(Instant::now());
        self.retire();
        self.pause_unread();
        self.reserve_next_tokens();
        self.admit_waiting();
    }

    /// Plans the next step, after any [`draft`](Self::draft). It has no tokens if no sequence is ready.
    pub fn schedule(&mut self, step: &mut Step) {
        step.clear();
        self.advance_loads();
        self.start_imports();
        let spare_outputs = self.share_out_tokens();
        self.share_out_drafts(spare_outputs);
        let mut spare_snapshots = self.capacity.sequences;
        for running in self.running.iter_mut().filter(|running| running.scheduled > 0) {
            step.batch.states.extend(running.plan_state(running.scheduled, &mut self.cache, &mut spare_snapshots));
            let Running { sequence, pages, scheduled, ahead, .. } = running;
            sequence.push_rows(pages, *scheduled, *ahead, step);
        }
    }

    /// Takes the sampled tokens, and the probes' weights, of the step that was last planned.
    pub fn complete(
        &mut self,
        mut samples: impl Iterator<Item = SampleResult>,
        mut weights: impl Iterator<Item = Vec<u64>>,
    ) {
        self.count_steps(1);
        for running in self.running.iter_mut().filter(|running| running.scheduled > 0) {
            let end = running.take_step(&mut samples, &mut weights, &mut self.counters);
            running.commit(end, &mut self.cache);
        }
        self.start_exports();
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
                running.pages.cancel_load();
            }
            over && !matches!(running.phase, Phase::Loading | Phase::Copying)
        };
        for gone in Vec::from_iter(self.running.extract_if(.., leaves)) {
            let sequence = self.close(gone);
            sequence.speculation.teach(&mut self.priors);
            sequence.speculation.finish(&mut self.history, sequence.owner.as_ref());
            self.dispose_of(sequence);
        }
    }

    /// Forgets the cached KV and the earlier replies, unless a sequence is running. See [`CacheManager::clear`].
    pub fn clear(&mut self, lower_tiers: bool) -> bool {
        self.retire();
        if !self.running.is_empty() {
            return false;
        }
        self.history = History::default();
        self.cache.clear(lower_tiers)
    }

    /// Learns what a step of so many rows takes.
    pub fn record_time(&mut self, rows: usize, time: Duration) {
        self.costs.record_step(rows, time);
        self.cache.tiers().for_each(|tiers| tiers.record_step(rows, time));
    }

    pub fn fail_all(&mut self, error: &rekindle_kernels::Error) {
        for sequence in self.running.iter_mut().map(|running| &mut running.sequence).chain(&mut self.waiting) {
            sequence.reply.fail(Error::Backend(error.clone()));
        }
    }

    fn close(&mut self, Running { sequence, mut pages, .. }: Running) -> Sequence {
        pages.roll_back_state(sequence.settled_end());
        self.cache.close(pages, &sequence.tokens);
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
