//! What a server has for any model, be it a chat model or a decision encoder.

use std::num::NonZero;
use std::sync::Arc;
use std::thread;

use rekindle_decide::Decider;
use tokio::sync::Semaphore;

use crate::Config;
use crate::app::blocking;
use crate::body::BodyLimits;
use crate::contexts::Contexts;
use crate::error::Result;
use crate::generation::Queue;
use crate::wire::unix_time;

/// The most requests that are parsed and tokenized at once. Each may take many times its body's size in memory.
pub const MAX_WORKERS: usize = 8;

pub struct Common {
    pub decider: Decider,
    pub rotations: bool,
    pub model_name: String,
    pub started: u64,
    pub queue: Queue,
    pub bodies: BodyLimits,
    pub workers: Workers,
    /// An encoder has none.
    pub contexts: Option<Arc<Contexts>>,
}

impl Common {
    pub fn new(decider: Decider, contexts: Option<Arc<Contexts>>, config: &Config) -> Self {
        Self {
            model_name: config.model_name.clone().unwrap_or_else(|| decider.name().to_owned()),
            decider: decider.calibrated(config.calibration.clone()),
            rotations: config.rotations,
            started: unix_time(),
            queue: Queue::new(config.max_queue),
            bodies: BodyLimits::new(config.max_body_bytes),
            workers: Workers::new(thread::available_parallelism().map_or(1, NonZero::get).clamp(2, MAX_WORKERS)),
            contexts,
        }
    }
}

/// The threads for work that would hold up an async one, such as tokenizing.
pub struct Workers(Arc<Semaphore>);

impl Workers {
    pub fn new(count: usize) -> Self {
        Self(Arc::new(Semaphore::new(count)))
    }

    /// Runs `work` as soon as a worker is free.
    pub async fn run<T: Send + 'static>(&self, work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
        let worker = self.0.clone().acquire_owned().await;
        blocking(move || {
            let _worker = worker;
            work()
        })
        .await
    }
}
