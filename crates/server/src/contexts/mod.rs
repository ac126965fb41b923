//! Named contexts: their store, those that are `ready` for requests, and the `erasure` of those that are gone.

mod backlog;
mod creation;
mod erasure;
mod ready;

use std::sync::Arc;

use axum::http::StatusCode;
use backlog::Backlog;
pub use creation::{Content, Creation};
use ready::{Ready, Turn};
use rekindle_handoff::{Agent, Context, ContextFile, ContextStore, Stored};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::error::{ApiError, Result};
use crate::workers::blocking;

/// Decoded contexts may take this part of the KV cache's size, beside it.
const READY_SHARE: usize = 4;
/// Each holds a whole cache in memory.
const MAX_PACKING: usize = 2;

pub struct Contexts {
    pub agent: Agent,
    pub store: ContextStore,
    /// Held while a file is in memory to be checked or decoded, so that only one is.
    pub decoding: Arc<Semaphore>,
    packing: Arc<Semaphore>,
    /// Each request that waits for its turn to pack holds a clone.
    waiting_to_pack: Arc<()>,
    ready: Arc<Ready>,
    backlog: Backlog,
}

impl Contexts {
    /// Also erases the contexts that expired, or were left half erased, while no server ran.
    pub fn new(agent: Agent, store: ContextStore) -> Self {
        let placement = &agent.engine().model().placement;
        let cache_bytes = placement.capacity.pages * placement.layout.page_bytes();
        let contexts = Self {
            agent,
            store,
            decoding: Arc::new(Semaphore::new(1)),
            packing: Arc::new(Semaphore::new(MAX_PACKING)),
            waiting_to_pack: Arc::default(),
            ready: Arc::new(Ready::new(cache_bytes / READY_SHARE)),
            backlog: Backlog::default(),
        };
        contexts.tidy();
        contexts
    }

    /// The requests that wait here, which the engine does not know of yet.
    pub fn waiting(&self) -> usize {
        self.ready.waiting() + Arc::strong_count(&self.waiting_to_pack) - 1
    }

    pub async fn find(self: &Arc<Self>, id: &str) -> Result<Arc<Stored>> {
        let (store, parsed) = (self.store.clone(), id.parse().map_err(|()| not_found(id))?);
        let found = blocking(move || Ok(store.get(parsed)?)).await?;
        if found.is_none() {
            self.catch_up().await?;
        }
        found.ok_or_else(|| not_found(id))
    }

    /// The context for one request. It is decoded unless it is ready, and that may have to wait for memory.
    pub async fn open(&self, stored: &Arc<Stored>) -> Result<Context> {
        let gone = || not_found(&stored.id.to_string());
        let reservation = match self.ready.wait_for_turn(stored).await {
            Turn::Ready(context) => return Ok(context),
            Turn::Decode(reservation) => reservation,
            Turn::Gone => return Err(gone()),
        };
        let decoding = self.decoding.clone().acquire_owned().await;
        let (agent, stored, file) = (self.agent.clone(), stored.clone(), self.store.file(stored)?.ok_or_else(gone)?);
        blocking(move || {
            let (_decoding, context) = (decoding, Context::open(&agent, &ContextFile::read(file)?)?);
            if context.kv_unused() {
                tracing::warn!(
                    "the KV of {} is for other weights, another chat template, another format of tool calls or another \
                     --kv, so its text is read instead",
                    stored.id
                );
            }
            Ok(reservation.fill(&stored, context))
        })
        .await
    }

    pub async fn turn_to_pack(&self) -> OwnedSemaphorePermit {
        let _waiting = self.waiting_to_pack.clone();
        self.packing.clone().acquire_owned().await.expect("the semaphore is never closed")
    }
}

pub fn not_found(id: &str) -> ApiError {
    let message = format!("there is no context {id:?}; it may have expired or been deleted");
    ApiError::new(StatusCode::NOT_FOUND, "context_not_found", message).with_param("context")
}
