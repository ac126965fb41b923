//! What all routes share.

use std::num::NonZero;
use std::sync::Arc;
use std::thread;

use axum::http::StatusCode;
use rekindle_engine::Engine;
use tokio::sync::Semaphore;

use crate::Config;
use crate::body::BodyLimits;
use crate::chat::Dialect;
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
    workers: Arc<Semaphore>,
}

impl App {
    pub fn new(engine: Engine, config: &Config) -> Self {
        let model_name = config.model_name.clone().unwrap_or_else(|| engine.model().name.clone());
        let workers = thread::available_parallelism().map_or(1, NonZero::get).clamp(2, MAX_WORKERS);
        Self {
            started: unix_time(),
            dialect: Dialect::of(engine.model()),
            metrics: Metrics::new(&engine, &model_name),
            queue: Queue::new(config.max_queue),
            bodies: BodyLimits::new(config.max_body_bytes),
            workers: Arc::new(Semaphore::new(workers)),
            model_name,
            engine,
        }
    }

    /// Runs work that would hold up an async thread, such as tokenizing, as soon as a worker is free.
    pub async fn offload<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Arc<Self>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let worker = self.workers.clone().acquire_owned().await;
        let app = self.clone();
        let task = tokio::task::spawn_blocking(move || {
            let _worker = worker;
            work(&app)
        });
        task.await.unwrap_or_else(|_| {
            let message = "the server failed while it prepared this request; its log has the cause";
            Err(ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, "internal_error", message))
        })
    }
}
