//! The engine's thread: takes commands, and runs steps while there is work.

use std::num::NonZero;
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use rekindle_cache::{CacheManager, Change, Erasure, Key, LowerTiers, Owner, TextKeys};
use rekindle_executor::{Block, Executor, Loaded, MultiStepDecode, PreparedPrefix, Step, Verify};
use rekindle_kernels::Ceilings;
use rekindle_kernels::sampling::SampleResult;
use rekindle_models::ModelSpec;

use crate::jobs::JobPool;
use crate::scheduler::Scheduler;
use crate::sequence::Sequence;
use crate::{Inbox, Stats};

/// How often it looks again while every request is waiting for a lower tier, a copy or a mask.
const LOAD_POLL: Duration = Duration::from_micros(100);
/// The same while every request is waiting for its reader.
const READER_POLL: Duration = Duration::from_millis(2);
/// After its forward pass, a step waits for grammar masks for a quarter of the time that the pass took, or for this long.
const LEAST_MASK_WAIT: Duration = Duration::from_millis(1);

pub(crate) enum Command {
    Submit(Vec<Sequence>),
    ResetCache { lower_tiers: bool, answer: flume::Sender<bool> },
    IsCachedBy { owner: Owner, root: Key, tokens: Vec<u32>, answer: flume::Sender<bool> },
    Erase { owner: Owner, texts: Vec<TextKeys>, answer: flume::Sender<Vec<Erasure>> },
    Flush(flume::Sender<()>),
    Watch(flume::Sender<Change>),
    AddPacked(PreparedPrefix, flume::Sender<rekindle_kernels::Result<u32>>),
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
    mask_threads: JobPool,
    copy_threads: JobPool,
    /// Those that arrived while a step waited for its masks.
    postponed: Vec<Command>,
}

impl Worker {
    pub fn new(Loaded { executor, groups, transfer }: Loaded, spec: &ModelSpec, verify: Verify) -> Self {
        let placement = executor.placement();
        let cache = CacheManager::new(placement.layout.clone(), groups);
        let scheduler = Scheduler::new(placement.capacity, cache, transfer, spec, verify);
        let stats = Arc::new(Mutex::new(scheduler.stats()));
        let cores = thread::available_parallelism().map_or(1, NonZero::get);
        Self {
            executor,
            scheduler,
            stats,
            step: Step::default(),
            samples: Vec::new(),
            mask_threads: JobPool::new("rekindle-masks", cores.max(2)),
            // An export is one long job, so imports need threads beside the few that a server runs at once.
            copy_threads: JobPool::new("rekindle-copies", (cores / 4).max(4)),
            postponed: Vec::new(),
        }
    }

    pub fn stats(&self) -> Arc<Mutex<Stats>> {
        self.stats.clone()
    }

    /// Runs until the engine is dropped or the device fails.
    pub fn run(mut self, inbox: Inbox<Command>) {
        while let Some(commands) = inbox.take(self.scheduler.is_idle() && self.postponed.is_empty()) {
            std::mem::take(&mut self.postponed).into_iter().chain(commands).for_each(|command| self.obey(command));
            if let Err(error) = self.advance(&inbox) {
                tracing::error!("the engine has stopped: {error}");
                // Refuses new work first, so that whoever hears of the failure finds the engine stopped.
                drop(inbox);
                return self.scheduler.fail_all(&error);
            }
            self.copy_threads.start(self.scheduler.take_copy_jobs());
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
            Command::AddPacked(prefix, answer) => drop(answer.send(self.executor.add_packed(prefix))),
            // A device that fails here fails the next step too.
            Command::RemovePacked(id) => drop(self.executor.remove_packed(id)),
            Command::MeasureCeilings(answer) => drop(answer.send(self.executor.measure_ceilings())),
            Command::CountExperts(answer) => drop(answer.send(self.executor.experts_read())),
        }
    }

    fn advance(&mut self, inbox: &Inbox<Command>) -> rekindle_kernels::Result<()> {
        Self::update(&self.stats, &mut self.scheduler, Scheduler::finish_copies);
        self.scheduler.admit();
        let (blocks, multi_step) = (self.scheduler.draft(), self.scheduler.plan_multi_step());
        Self::prepare_pages(&mut *self.executor, &mut self.scheduler)?;
        match multi_step {
            Some(decode) => self.multi_step_decode(&decode),
            None => self.step(&blocks, inbox),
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

    fn step(&mut self, blocks: &[Block], inbox: &Inbox<Command>) -> rekindle_kernels::Result<()> {
        let Self { executor, scheduler, stats, step, .. } = self;
        if !blocks.is_empty() {
            let start = Instant::now();
            scheduler.take_drafts(blocks, &executor.draft(blocks)?);
            scheduler.record_drafter_time(start.elapsed());
        }
        scheduler.schedule(step);
        self.mask_threads.start(scheduler.take_mask_jobs());
        Self::prepare_pages(&mut **executor, scheduler)?;
        self.copy_threads.start(scheduler.take_copy_jobs());
        Self::update(stats, scheduler, |_| ());
        if !step.is_empty() {
            self.compute(inbox)?;
        } else if scheduler.is_paused() {
            thread::sleep(READER_POLL);
        } else if !scheduler.is_idle() {
            thread::sleep(LOAD_POLL);
        }
        Ok(())
    }

    /// Runs the step that is planned.
    fn compute(&mut self, inbox: &Inbox<Command>) -> rekindle_kernels::Result<()> {
        let (start, mut waited) = (Instant::now(), Duration::ZERO);
        self.executor.forward(&self.step)?;
        if !self.scheduler.collect_masks(Instant::now()) {
            self.executor.wait()?;
            waited = self.wait_for_masks(start.elapsed(), inbox);
        }
        let Self { executor, scheduler, stats, step, samples, .. } = self;
        scheduler.apply_masks(step);
        executor.sample(step, samples)?;
        scheduler.record_time(step.batch.tokens.len(), start.elapsed() - waited);
        let weights = executor.take_key_weights().into_iter();
        Self::update(stats, scheduler, |scheduler| scheduler.complete(samples.drain(..), weights));
        Ok(())
    }

    /// Waits briefly, or for as long as that holds up no other request or command, and returns for how long.
    fn wait_for_masks(&mut self, forward_pass: Duration, inbox: &Inbox<Command>) -> Duration {
        let (start, mut wait) = (Instant::now(), LEAST_MASK_WAIT.max(forward_pass / 4));
        while !self.scheduler.collect_masks(Instant::now() + wait) {
            self.postponed.extend(inbox.take(false).into_iter().flatten());
            if !self.postponed.is_empty() || !self.scheduler.serves_one_request() {
                break;
            }
            wait = LEAST_MASK_WAIT;
        }
        start.elapsed()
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
