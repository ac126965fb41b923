//! A loaded encoder, and the thread that runs its passes.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use rekindle_engine::{Inbox, Options, Result, WorkerThread};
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
    worker: WorkerThread<Vec<Task>>,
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
        let counters = stats.clone();
        let worker = WorkerThread::spawn(move |inbox| work(executor, inbox, &counters));
        Ok(Self(Arc::new(Shared { model, placement, stats, worker })))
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
        self.0.worker.is_running()
    }

    pub(crate) fn submit(&self, tasks: Vec<Task>) -> Result<()> {
        self.0.worker.send(tasks)
    }
}

/// Runs until the engine is dropped or the device fails.
fn work(mut executor: Box<dyn EncoderExecutor>, inbox: Inbox<Vec<Task>>, stats: &Mutex<EncoderStats>) {
    let (mut queue, mut batch) = (Queue::default(), Batch::default());
    while let Some(tasks) = inbox.take(queue.tasks.is_empty()) {
        queue.tasks.extend(tasks.into_iter().flatten());
        let Some(kind) = queue.pack(executor.placement(), &mut batch) else { continue };
        let start = Instant::now();
        let (logits, device_time) = match executor.run(kind, &batch) {
            Ok(result) => result,
            Err(error) => {
                tracing::error!("the engine has stopped: {error}");
                drop(inbox);
                return queue.fail_all(&error);
            }
        };
        let mut stats = stats.lock().unwrap_or_else(PoisonError::into_inner);
        stats.passes += 1;
        stats.rows += batch.spans().len() as u64;
        stats.tokens += batch.tokens.len() as u64;
        stats.forward_time += start.elapsed();
        stats.device_time += device_time;
        queue.complete(logits);
    }
}
