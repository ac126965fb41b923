//! What all routes of a chat model share.

use std::io;
use std::sync::Arc;

use axum::http::StatusCode;
use rekindle_engine::Engine;
use rekindle_handoff::Store;

use crate::Config;
use crate::chat::Dialect;
use crate::common::{Common, MAX_WORKERS, Workers};
use crate::contexts::Contexts;
use crate::error::{ApiError, Result};
use crate::generation::Queue;
use crate::metrics::Metrics;

pub struct App {
    pub engine: Engine,
    pub model_name: String,
    pub dialect: Dialect,
    pub metrics: Metrics,
    pub queue: Queue,
    pub contexts: Arc<Contexts>,
    pub common: Arc<Common>,
    waiting_workers: Workers,
}

impl App {
    pub fn new(engine: Engine, config: &Config) -> io::Result<Self> {
        let (dialect, store) =
            (Dialect::of(engine.model()), Store::open(config.context_dir.clone(), config.context_bytes)?);
        let contexts = Arc::new(Contexts::new(&engine, dialect, store));
        let common = Arc::new(Common::new(engine.clone().into(), Some(contexts.clone()), config));
        Ok(Self {
            model_name: common.model_name.clone(),
            metrics: Metrics::new(&engine, &common.model_name),
            queue: common.queue.clone(),
            waiting_workers: Workers::new(MAX_WORKERS),
            dialect,
            contexts,
            common,
            engine,
        })
    }

    /// Runs work that would hold up an async thread, such as tokenizing, as soon as a worker is free.
    pub async fn offload<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Arc<Self>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let app = self.clone();
        self.common.workers.run(move || work(&app)).await
    }

    /// The same for work that also waits for the model, and so would keep other requests from the workers.
    pub async fn offload_waiting<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Arc<Self>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let app = self.clone();
        self.waiting_workers.run(move || work(&app)).await
    }
}

/// Runs work on a thread of its own. The caller bounds how much of it runs at once.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await.unwrap_or_else(|_| {
        let message = "the server failed while it prepared this request; its log has the cause";
        Err(ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, "internal_error", message))
    })
}
