//! The handle through which any thread submits requests and reads their replies.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;
use std::time::Duration;

use rekindle_cache::{Key, LowerTiers, TierMonitor};
use rekindle_executor::{KvTransfer, Loaded, SequenceKv};
use rekindle_kernels::{Ceilings, PackedKv, PackedPrefix};
use rekindle_models::Checkpoint;

use crate::model::Language;
use crate::prefix::Packed;
use crate::sequence::Sequence;
use crate::worker::{Command, Worker};
use crate::{
    Change, Completion, Draft, Drafting, Error, Event, Model, Options, Prefix, Request, Result, Stats, TierStats,
    WorkerThread,
};

/// The changes that a watcher may fall behind by.
const WATCH_BACKLOG: usize = 1 << 16;

/// A running model. Clones share it, and it is unloaded when the last clone and the last [`Stream`] are dropped,
/// which waits for the writes to the lower tiers.
///
/// A handle may have a prefix for the requests that name none: see [`reusing`](Self::reusing).
#[derive(Clone)]
pub struct Engine(pub(crate) Arc<Shared>, pub(crate) Option<Prefix>);

pub(crate) struct Shared {
    model: Arc<Model>,
    /// Of each group of pages.
    pub roots: Vec<Key>,
    stats: Arc<Mutex<Stats>>,
    /// One for each group of pages that has lower tiers.
    tiers: Vec<TierMonitor>,
    drafts: bool,
    transfer: Arc<dyn KvTransfer>,
    pub worker: WorkerThread<Command>,
}

impl Engine {
    pub fn load(checkpoint: &Checkpoint, options: &Options) -> Result<Self> {
        let (language, loaded) = thread::scope(|scope| {
            let language = scope.spawn(|| Language::load(checkpoint));
            let loaded = rekindle_executor::load(checkpoint, options);
            (language.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)), loaded)
        });
        let loaded = loaded?;
        Ok(Self::start(checkpoint, language?, loaded, options))
    }

    /// Runs `checkpoint` on an executor that the caller has loaded, and may have wrapped.
    pub fn with_executor(checkpoint: &Checkpoint, loaded: Loaded, options: &Options) -> Result<Self> {
        Ok(Self::start(checkpoint, Language::load(checkpoint)?, loaded, options))
    }

    fn start(checkpoint: &Checkpoint, language: Language, loaded: Loaded, options: &Options) -> Self {
        let drafts = options.draft != Draft::Off;
        let placement = loaded.executor.placement().clone();
        let model = Arc::new(Model::new(checkpoint, language, placement, options.tiers.hash_directory()));
        let tiers = loaded.groups.iter().filter_map(|group| group.tiers.as_ref().map(LowerTiers::monitor)).collect();
        let roots = loaded.groups.iter().map(|group| group.root).collect();
        let transfer = loaded.transfer.clone();
        let worker = Worker::new(loaded, checkpoint.spec(), options.verify);
        let stats = worker.stats();
        let worker = WorkerThread::spawn(move |inbox| worker.run(inbox));
        Self(Arc::new(Shared { model, roots, stats, tiers, drafts, transfer, worker }), None)
    }

    pub fn model(&self) -> &Model {
        &self.0.model
    }

    pub fn stats(&self) -> Stats {
        *self.0.stats.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// One entry for each lower tier that is on.
    pub fn tier_stats(&self) -> Vec<TierStats> {
        TierMonitor::total(&self.0.tiers)
    }

    /// The copies of pages between the device and the lower tiers that have failed.
    pub fn copy_faults(&self) -> u64 {
        self.0.tiers.iter().map(TierMonitor::copy_faults).sum()
    }

    /// False once the device has failed.
    pub fn is_running(&self) -> bool {
        self.0.worker.is_running()
    }

    pub fn submit(&self, request: Request) -> Result<Stream> {
        Ok(self.submit_all(vec![request])?.remove(0))
    }

    /// Submits requests that arrive together, and get one caller's share of the batch between them. If one of them is
    /// invalid, none runs.
    pub fn submit_all(&self, requests: Vec<Request>) -> Result<Vec<Stream>> {
        let (sequences, streams) =
            requests.into_iter().map(|request| self.prepare(request, usize::MAX)).collect::<Result<_>>()?;
        self.0.worker.send(Command::Submit(sequences))?;
        Ok(streams)
    }

    /// A prefix that has every token in every head. `kv` has this engine's shape and format, and finite values.
    /// `name` is a hash of it, and `tokens` are those that it stands for, if they are known.
    pub fn dense_prefix(&self, name: [u8; 32], tokens: Vec<u32>, kv: SequenceKv) -> Prefix {
        Prefix::new(name, tokens, None, Some(kv))
    }

    /// The same where only some of the first `positions` tokens are left in each head of the full-attention layers.
    /// That part goes to the device now, on the caller's thread. A model with windows or recurrent layers also needs
    /// the `rest`: the windows or states, and the full layers' tokens after those `positions`, which are then whole pages.
    pub fn packed_prefix(
        &self,
        name: [u8; 32],
        tokens: Vec<u32>,
        (positions, kv): (usize, PackedKv),
        rest: Option<SequenceKv>,
    ) -> Result<Prefix> {
        assert!(if rest.is_some() {
            positions.is_multiple_of(crate::PAGE_TOKENS)
        } else {
            self.model().resumes_anywhere()
        });
        let prepared = self.0.transfer.prepare_packed(&kv)?;
        let prefix = PackedPrefix { id: self.ask(|answer| Command::AddPacked(prepared, answer))??, positions };
        let worker = self.0.worker.weak_sender();
        // An engine that has stopped has freed it already.
        let remove =
            Box::new(move || drop(worker.upgrade().map(|worker| worker.send(Command::RemovePacked(prefix.id)))));
        Ok(Prefix::new(name, tokens, Some(Packed { prefix, remove }), rest))
    }

    /// Forgets the KV on the device and the replies that drafts come from, unless requests are running, and returns
    /// whether it did. It waits for the current step and for the writes to the lower tiers.
    pub fn reset_cache(&self) -> Result<bool> {
        self.ask(|answer| Command::ResetCache { lower_tiers: false, answer })
    }

    /// The same, and also empties the lower tiers of this model's KV. False too if one of them cannot be reached.
    pub fn reset_all_tiers(&self) -> Result<bool> {
        self.ask(|answer| Command::ResetCache { lower_tiers: true, answer })
    }

    /// Waits for the writes to the lower tiers. No step runs meanwhile.
    pub fn flush(&self) -> Result<()> {
        self.ask(Command::Flush)
    }

    /// The changes in the device's full pages from now on. It takes the place of any earlier watcher.
    pub fn watch_pages(&self) -> Result<flume::Receiver<Change>> {
        let (watcher, changes) = flume::bounded(WATCH_BACKLOG);
        self.0.worker.send(Command::Watch(watcher))?;
        Ok(changes)
    }

    /// Measures the device between two steps, with the threads that run the model.
    pub fn measure_ceilings(&self) -> Result<Ceilings> {
        Ok(self.ask(Command::MeasureCeilings)??)
    }

    /// How many experts have had rows, summed over all layers and steps so far. It waits for the current step.
    pub fn experts_read(&self) -> Result<u64> {
        Ok(self.ask(Command::CountExperts)??)
    }

    /// Tokens from `reusable` on must be computed, and so cannot come from this handle's prefix.
    pub(crate) fn prepare(&self, mut request: Request, reusable: usize) -> Result<(Sequence, Stream)> {
        let owner = self.resolve_prefix(&mut request, reusable);
        let model = &self.0.model;
        model.check_fits("the prompt", request.positions())?;
        request.validate(model.spec.vocab_size)?;
        if !self.0.drafts {
            request.drafting = Drafting::Off;
        }
        let (sender, events) = flume::unbounded();
        let stream = Stream { events, ended: false, _engine: Self(self.0.clone(), None) };
        Ok((Sequence::new(model.clone(), self.0.roots[0], owner, request, sender), stream))
    }

    pub(crate) fn ask<T>(&self, command: impl FnOnce(flume::Sender<T>) -> Command) -> Result<T> {
        let (sender, answer) = flume::bounded(1);
        self.0.worker.send(command(sender))?;
        answer.recv().map_err(|_| Error::Stopped)
    }
}

/// One request's events, for threads as an iterator and for tasks through [`next_async`](Self::next_async).
/// Dropping it cancels the request, in whatever state that is.
pub struct Stream {
    /// Dropped before `_engine`, so that the request is cancelled before the worker is waited for.
    events: flume::Receiver<Result<Event>>,
    ended: bool,
    _engine: Engine,
}

impl Stream {
    pub async fn next_async(&mut self) -> Option<Result<Event>> {
        if self.ended {
            return None;
        }
        let received = self.events.recv_async().await;
        Some(self.deliver(received))
    }

    /// As `next`, but gives [`Error::Interrupted`] as the last event once `interrupt` is set.
    pub fn next_unless(&mut self, interrupt: Option<&AtomicBool>) -> Option<Result<Event>> {
        /// A signal handler can only set a flag, so the flag is polled.
        const POLL: Duration = Duration::from_millis(20);
        let Some(interrupt) = interrupt.filter(|_| !self.ended) else { return self.next() };
        while !interrupt.load(Ordering::Relaxed) {
            match self.events.recv_timeout(POLL) {
                Err(flume::RecvTimeoutError::Timeout) => {}
                received => return Some(self.deliver(received.map_err(|_| flume::RecvError::Disconnected))),
            }
        }
        self.ended = true;
        Some(Err(Error::Interrupted))
    }

    /// Waits for the end of the reply.
    pub fn wait(self) -> Result<Completion> {
        let (mut prompt_logprobs, mut tokens) = (Vec::new(), Vec::new());
        for event in self {
            match event? {
                Event::Prefill(_) => {}
                Event::PromptLogprobs(logprobs) => prompt_logprobs = logprobs,
                Event::Token(token) => tokens.push(token),
                Event::Finished(finish) => return Ok(Completion { prompt_logprobs, tokens, finish }),
            }
        }
        Err(Error::Stopped)
    }

    fn deliver(&mut self, received: Result<Result<Event>, flume::RecvError>) -> Result<Event> {
        let event = received.unwrap_or(Err(Error::Stopped));
        self.ended = matches!(event, Ok(Event::Finished(_)) | Err(_));
        event
    }
}

impl Iterator for Stream {
    type Item = Result<Event>;

    fn next(&mut self) -> Option<Result<Event>> {
        (!self.ended).then(|| self.deliver(self.events.recv()))
    }
}
