//! What all routes of a chat model share.

use std::io;
use std::sync::Arc;

use rekindle_engine::Engine;
use rekindle_handoff::ContextStore;

use crate::Config;
use crate::chat::Dialect;
use crate::common::Common;
use crate::contexts::Contexts;
use crate::error::Result;
use crate::metrics::Metrics;
use crate::workers::{MAX_WORKERS, Workers};

pub struct App {
    pub engine: Engine,
    pub dialect: Dialect,
    pub metrics: Metrics,
    pub contexts: Arc<Contexts>,
    pub common: Arc<Common>,
    waiting_workers: Workers,
}

impl App {
    pub fn new(engine: Engine, config: &Config) -> io::Result<Self> {
        let dialect = Dialect::of(engine.model());
        let store = ContextStore::open(config.context_dir.clone(), config.context_bytes)?;
        let contexts = Arc::new(Contexts::new(&engine, dialect, store));
        let common = Arc::new(Common::new(engine.clone().into(), Some(contexts.clone()), config));
        Ok(Self {
            metrics: Metrics::new(&engine, &common.model_name),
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
