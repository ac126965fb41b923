//! A loaded encoder, and the thread that runs its passes.

use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use rekindle_engine::{Error, Options, Result};
use rekindle_executor::{EncoderExecutor, EncoderPlacement, load_encoder};
use rekindle_kernels::Batch;
use rekindle_models::EncoderCheckpoint;

use super::queue::{Queue, Task};

/// A running decision encoder. Clones share it, and it is unloaded with the last of them.
#[derive(Clone)]
pub struct EncoderEngine(Arc<Shared>);

struct Shared {
    model: Arc<EncoderCheckpoint>,
    placement: EncoderPlacement,
    stats: Arc<Mutex<EncoderStats>>,
    /// Both are there until it is dropped.
    worker: Option<(flume::Sender<Vec<Task>>, JoinHandle<()>)>,
}

/// Counters since the start. They already include every decision that was delivered.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct EncoderStats {
    pub passes: u64,
    pub rows: u64,
    pub tokens: u64,
    /// From the start of each pass until its logits were on the host.
    pub forward_time: Duration,
    /// The passes by the device's own clock.
    pub device_time: Duration,
}

impl EncoderEngine {
    pub fn load(model: Arc<EncoderCheckpoint>, options: &Options) -> Result<Self> {
        let executor = load_encoder(&model, options)?;
        let (placement, stats) = (executor.placement().clone(), Arc::<Mutex<EncoderStats>>::default());
        let ((tasks, inbox), counters) = (flume::unbounded(), stats.clone());
        let thread = thread::spawn(move || work(executor, inbox, &counters));
        Ok(Self(Arc::new(Shared { model, placement, stats, worker: Some((tasks, thread)) })))
    }

    pub fn model(&self) -> &Arc<EncoderCheckpoint> {
        &self.0.model
    }

    pub fn placement(&self) -> &EncoderPlacement {
        &self.0.placement
    }

    pub fn stats(&self) -> EncoderStats {
        *self.0.stats.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// False once the device has failed.
    pub fn is_running(&self) -> bool {
        self.0.worker.as_ref().is_some_and(|(inbox, _)| !inbox.is_disconnected())
    }

    pub(crate) fn submit(&self, tasks: Vec<Task>) -> Result<()> {
        self.0.worker.as_ref().and_then(|(inbox, _)| inbox.send(tasks).ok()).ok_or(Error::Stopped)
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        if let Some((inbox, thread)) = self.worker.take() {
            drop(inbox);
            // A worker that panicked has printed why.
            let _ = thread.join();
        }
    }
}

/// Runs until the engine is dropped or the device fails.
fn work(mut executor: Box<dyn EncoderExecutor>, inbox: flume::Receiver<Vec<Task>>, stats: &Mutex<EncoderStats>) {
    let (mut queue, mut batch) = (Queue::default(), Batch::default());
    loop {
        if queue.tasks.is_empty() {
            let Ok(tasks) = inbox.recv() else { return };
            queue.tasks = tasks;
        }
        queue.tasks.extend(inbox.drain().flatten());
        let Some(kind) = queue.pack(executor.placement(), &mut batch) else { continue };
        let start = Instant::now();
        let (logits, device_time) = match executor.run(kind, &batch) {
            Ok(result) => result,
            Err(error) => {
                // Tasks that arrived meanwhile would otherwise stay in the channel, and never be answered.
                queue.tasks.extend(inbox.drain().flatten());
                drop(inbox);
                return queue.fail_all(&error);
            }
        };
        let mut stats = stats.lock().unwrap_or_else(PoisonError::into_inner);
        stats.passes += 1;
        stats.rows += batch.spans.len() as u64;
        stats.tokens += batch.tokens.len() as u64;
        stats.forward_time += start.elapsed();
        stats.device_time += device_time;
        queue.complete(logits);
    }
}
