//! What a server has for a chat model, beyond its [`Service`].

use std::io;
use std::sync::Arc;

use axum::extract::{FromRequest, Request};
use rekindle_chat::Chat;
use rekindle_engine::Engine;
use rekindle_handoff::ContextStore;
use rekindle_models::SamplingDefaults;

use crate::Config;
use crate::body::JsonBody;
use crate::contexts::Contexts;
use crate::error::{ApiError, Result};
use crate::files::{Converter, convert_attachments};
use crate::metrics::Metrics;
use crate::responses::ResponseStore;
use crate::service::Service;
use crate::workers::{MAX_WORKERS, Workers};

pub struct ChatService {
    pub engine: Engine,
    pub conversations: Chat,
    pub sampling_defaults: SamplingDefaults,
    pub metrics: Metrics,
    pub contexts: Arc<Contexts>,
    pub responses: ResponseStore,
    pub converter: Converter,
    pub service: Arc<Service>,
    waiting_workers: Workers,
}

impl ChatService {
    pub fn new(engine: Engine, config: &Config) -> io::Result<Self> {
        let conversations = Chat::new(engine.clone());
        let store = ContextStore::open(config.context_dir.clone(), config.context_bytes)?;
        let contexts = Arc::new(Contexts::new(conversations.agent().clone(), store));
        let service = Arc::new(Service::new(engine.clone().into(), Some(contexts.clone()), config));
        Ok(Self {
            metrics: Metrics::new(&engine, &contexts, &service.model_name),
            waiting_workers: Workers::new(MAX_WORKERS),
            sampling_defaults: sampling_defaults(&engine, config),
            responses: ResponseStore::new(config.response_bytes, contexts.store.clone()),
            converter: Converter::new(config.converter.clone()),
            conversations,
            contexts,
            service,
            engine,
        })
    }

    /// Runs work that would hold up an async thread, such as tokenizing, as soon as a worker is free.
    pub async fn offload<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Arc<Self>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let chat = self.clone();
        self.service.workers.run(move || work(&chat)).await
    }

    /// The same for work that also waits for the model, and so would keep other requests from the workers.
    pub async fn offload_waiting<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Arc<Self>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let chat = self.clone();
        self.waiting_workers.run(move || work(&chat)).await
    }
}

impl FromRequest<Arc<ChatService>> for JsonBody {
    type Rejection = ApiError;

    async fn from_request(request: Request, chat: &Arc<ChatService>) -> Result<Self> {
        convert_attachments(chat, chat.service.bodies.receive(request).await?).await
    }
}

/// Logs them, since they change what a request means.
fn sampling_defaults(engine: &Engine, config: &Config) -> SamplingDefaults {
    let defaults =
        if config.uses_generation_config { engine.model().sampling_defaults() } else { SamplingDefaults::default() };
    if defaults != SamplingDefaults::default() {
        tracing::info!("requests default to the model's {defaults}; --generation-config none turns that off");
    }
    defaults
}
