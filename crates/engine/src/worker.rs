//! The engine's thread: takes commands, and runs steps while there is work.

use std::sync::{Arc, Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use rekindle_cache::{CacheManager, Change, Erasure, Key, LowerTiers, Owner, TextKeys};
use rekindle_executor::{Block, Executor, Loaded, MultiStepDecode, Step, Verify};
use rekindle_kernels::sampling::SampleResult;
use rekindle_kernels::{Ceilings, PackedKv};
use rekindle_models::ModelSpec;

use crate::scheduler::Scheduler;
use crate::sequence::Sequence;
use crate::{Inbox, Stats};

/// How often it looks again while every request is waiting for a lower tier.
const LOAD_POLL: Duration = Duration::from_micros(100);
/// The same while every request is waiting for its reader.
const READER_POLL: Duration = Duration::from_millis(2);

pub(crate) enum Command {
    Submit(Vec<Sequence>),
    ResetCache { lower_tiers: bool, answer: flume::Sender<bool> },
    IsCachedBy { owner: Owner, root: Key, tokens: Vec<u32>, answer: flume::Sender<bool> },
    Erase { owner: Owner, texts: Vec<TextKeys>, answer: flume::Sender<Vec<Erasure>> },
    Flush(flume::Sender<()>),
    Watch(flume::Sender<Change>),
    AddPacked(PackedKv, flume::Sender<rekindle_kernels::Result<u32>>),
    RemovePacked(u32),
    MeasureCeilings(flume::Sender<rekindle_kernels::Result<Ceilings>>),
    CountExperts(flume::Sender<rekindle_kernels::Result<u64>>),
}

pub(crate) struct Worker {
    executor: Box<dyn Executor>,
    scheduler: Scheduler,
    stats: Arc<Mutex<Stats>>,
    step: Step,
    samples: Vec<SampleResult>,
}

impl Worker {
    pub fn new(Loaded { executor, groups }: Loaded, spec: &ModelSpec, verify: Verify) -> Self {
        let placement = executor.placement();
        let scheduler =
            Scheduler::new(placement.capacity, CacheManager::new(placement.layout.clone(), groups), spec, verify);
        let stats = Arc::new(Mutex::new(scheduler.stats()));
        Self { executor, scheduler, stats, step: Step::default(), samples: Vec::new() }
    }

    pub fn stats(&self) -> Arc<Mutex<Stats>> {
        self.stats.clone()
    }

    /// Runs until the engine is dropped or the device fails.
    pub fn run(mut self, inbox: Inbox<Command>) {
        while let Some(commands) = inbox.take(self.scheduler.is_idle()) {
            commands.into_iter().for_each(|command| self.obey(command));
            if let Err(error) = self.advance() {
                tracing::error!("the engine has stopped: {error}");
                // Refuses new work first, so that whoever hears of the failure finds the engine stopped.
                drop(inbox);
                return self.scheduler.fail_all(&error);
            }
        }
    }

    fn obey(&mut self, command: Command) {
        // An answer that cannot be sent is no longer wanted.
        match command {
            Command::Submit(sequences) => self.scheduler.add(sequences),
            Command::ResetCache { lower_tiers, answer } => {
                // A store may take long to empty, so the statistics are not held meanwhile.
                let done = self.scheduler.clear(lower_tiers);
                Self::update(&self.stats, &mut self.scheduler, |_| ());
                let _ = answer.send(done);
            }
            Command::IsCachedBy { owner, root, tokens, answer } => {
                let _ = answer.send(self.scheduler.cache.is_cached_by(&owner, root, &tokens));
            }
            Command::Erase { owner, texts, answer } => {
                let erasures = self.scheduler.erase(&owner, &texts);
                Self::update(&self.stats, &mut self.scheduler, |_| ());
                let _ = answer.send(erasures);
            }
            Command::Flush(answer) => {
                self.scheduler.cache.tiers().for_each(LowerTiers::flush);
                let _ = answer.send(());
            }
            Command::Watch(watcher) => self.scheduler.cache.watch(watcher),
            Command::AddPacked(kv, answer) => drop(answer.send(self.executor.add_packed(&kv))),
            // A device that fails here fails the next step too.
            Command::RemovePacked(id) => drop(self.executor.remove_packed(id)),
            Command::MeasureCeilings(answer) => drop(answer.send(self.executor.measure_ceilings())),
            Command::CountExperts(answer) => drop(answer.send(self.executor.experts_read())),
        }
    }

    fn advance(&mut self) -> rekindle_kernels::Result<()> {
        self.scheduler.admit();
        let (blocks, multi_step) = (self.scheduler.draft(), self.scheduler.plan_multi_step());
        Self::prepare_pages(&mut *self.executor, &mut self.scheduler)?;
        match multi_step {
            Some(decode) => self.multi_step_decode(&decode),
            None => self.step(&blocks),
        }
    }

    fn multi_step_decode(&mut self, decode: &MultiStepDecode) -> rekindle_kernels::Result<()> {
        let Self { executor, scheduler, stats, .. } = self;
        Self::update(stats, scheduler, |_| ());
        let start = Instant::now();
        let accepted = executor.multi_step_decode(decode)?;
        // Nothing tells a drafter's part of the time from the target's.
        if decode.chains().is_empty() {
            scheduler.record_time(decode.rows(), start.elapsed() / decode.steps as u32);
        }
        Self::update(stats, scheduler, |scheduler| scheduler.complete_multi_step(decode.steps, accepted));
        Ok(())
    }

    fn step(&mut self, blocks: &[Block]) -> rekindle_kernels::Result<()> {
        let Self { executor, scheduler, stats, step, samples, .. } = self;
        if !blocks.is_empty() {
            let start = Instant::now();
            scheduler.take_drafts(blocks, &executor.draft(blocks)?);
            scheduler.record_drafter_time(start.elapsed());
        }
        scheduler.schedule(step);
        Self::prepare_pages(&mut **executor, scheduler)?;
        Self::update(stats, scheduler, |_| ());
        if !step.is_empty() {
            let start = Instant::now();
            executor.step(step, samples)?;
            if !step.has_imports() {
                scheduler.record_time(step.batch.tokens.len(), start.elapsed());
            }
            let weights = executor.take_key_weights().into_iter();
            Self::update(stats, scheduler, |scheduler| scheduler.complete(samples.drain(..), weights));
        } else if scheduler.is_paused() {
            thread::sleep(READER_POLL);
        } else if !scheduler.is_idle() {
            thread::sleep(LOAD_POLL);
        }
        Ok(())
    }

    fn prepare_pages(executor: &mut dyn Executor, scheduler: &mut Scheduler) -> rekindle_kernels::Result<()> {
        let ops = scheduler.cache.take_ops();
        if ops.is_empty() { Ok(()) } else { executor.prepare_pages(&ops) }
    }

    /// Holds the statistics locked during `change`, so that whoever has seen one of its events also sees it counted.
    fn update(stats: &Mutex<Stats>, scheduler: &mut Scheduler, change: impl FnOnce(&mut Scheduler)) {
        let mut stats = stats.lock().unwrap_or_else(PoisonError::into_inner);
        change(scheduler);
        *stats = scheduler.stats();
    }
}
