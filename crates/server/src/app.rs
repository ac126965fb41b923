//! What all routes share.

use std::num::NonZero;
use std::sync::Arc;
use std::{io, thread};

use axum::http::StatusCode;
use rekindle_engine::Engine;
use rekindle_handoff::Store;
use tokio::sync::Semaphore;

use crate::Config;
use crate::body::BodyLimits;
use crate::chat::Dialect;
use crate::contexts::Contexts;
use crate::error::{ApiError, Result};
use crate::generation::Queue;
use crate::metrics::Metrics;
use crate::wire::unix_time;

/// The most requests that are parsed and tokenized at once. Each may take many times its body's size in memory.
const MAX_WORKERS: usize = 8;

pub struct App {
    pub engine: Engine,
    pub model_name: String,
    pub started: u64,
    pub dialect: Dialect,
    pub metrics: Metrics,
    pub queue: Queue,
    pub bodies: BodyLimits,
    pub contexts: Contexts,
    workers: Arc<Semaphore>,
    waiting_workers: Arc<Semaphore>,
}

impl App {
    pub fn new(engine: Engine, config: &Config) -> io::Result<Self> {
        let model_name = config.model_name.clone().unwrap_or_else(|| engine.model().name.clone());
        let workers = thread::available_parallelism().map_or(1, NonZero::get).clamp(2, MAX_WORKERS);
        let dialect = Dialect::of(engine.model());
        Ok(Self {
            started: unix_time(),
            contexts: Contexts::new(&engine, dialect, Store::open(config.context_dir.clone(), config.context_bytes)?),
            dialect,
            metrics: Metrics::new(&engine, &model_name),
            queue: Queue::new(config.max_queue),
            bodies: BodyLimits::new(config.max_body_bytes),
            workers: Arc::new(Semaphore::new(workers)),
            waiting_workers: Arc::new(Semaphore::new(MAX_WORKERS)),
            model_name,
            engine,
        })
    }

    /// Runs work that would hold up an async thread, such as tokenizing, as soon as a worker is free.
    pub async fn offload<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Arc<Self>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.run_on(&self.workers, work).await
    }

    /// The same for work that also waits for the model, and so would keep other requests from the workers.
    pub async fn offload_waiting<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Arc<Self>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.run_on(&self.waiting_workers, work).await
    }

    async fn run_on<T: Send + 'static>(
        self: &Arc<Self>,
        workers: &Arc<Semaphore>,
        work: impl FnOnce(&Arc<Self>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let worker = workers.clone().acquire_owned().await;
        let app = self.clone();
        blocking(move || {
            let _worker = worker;
            work(&app)
        })
        .await
    }
}

/// Runs work on a thread of its own. The caller bounds how much of it runs at once.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await.unwrap_or_else(|_| {
        let message = "the server failed while it prepared this request; its log has the cause";
        Err(ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, "internal_error", message))
    })
}
