//! Named contexts: their store, and those of them that are decoded and ready for requests.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use axum::http::StatusCode;
use rekindle_engine::Engine;
use rekindle_handoff::{Agent, Context, ContextFile, ContextId, ContextStore, Stored};
use tokio::sync::{RwLock, Semaphore};

use crate::chat::Dialect;
use crate::error::{ApiError, Result};
use crate::workers::blocking;

/// Decoded contexts may take this part of the KV cache's size, beside it.
const READY_SHARE: usize = 4;
/// They are searched one by one.
const MAX_READY: usize = 256;
/// How often a request looks again while all decoded contexts are in use.
const ROOM_POLL: Duration = Duration::from_millis(20);
/// Each holds a whole cache in memory.
const MAX_PACKING: usize = 2;

pub struct Contexts {
    pub agent: Agent,
    pub store: ContextStore,
    pub packing: Arc<Semaphore>,
    /// Held while a file is in memory to be checked or decoded, so that only one is.
    pub decoding: Arc<Semaphore>,
    /// The one that was used last is at the back.
    ready: Mutex<VecDeque<(ContextId, Arc<Context>)>>,
    ready_budget: usize,
    /// Written while a request waits for room. New requests queue behind it, so that a busy context falls idle.
    turn: RwLock<()>,
}

impl Contexts {
    pub fn new(engine: &Engine, dialect: Dialect, store: ContextStore) -> Self {
        let placement = &engine.model().placement;
        Self {
            agent: Agent::new(engine.clone()).arranging(move |conversation| dialect.arrange_stored(conversation)),
            store,
            packing: Arc::new(Semaphore::new(MAX_PACKING)),
            decoding: Arc::new(Semaphore::new(1)),
            ready: Mutex::default(),
            turn: RwLock::default(),
            ready_budget: placement.capacity.pages * placement.page_bytes / READY_SHARE,
        }
    }

    pub fn find(&self, id: &str) -> Result<Arc<Stored>> {
        id.parse().ok().and_then(|id| self.store.get(id)).ok_or_else(|| not_found(id))
    }

    /// The context named `id`, which is decoded unless it is ready. That may have to wait for memory.
    pub async fn open(&self, id: &str) -> Result<Arc<Context>> {
        let stored = self.find(id)?;
        drop(self.turn.read().await);
        if let Some(context) = self.ready_one(stored.id) {
            return Ok(context);
        }
        let decoding = self.decoding.clone().acquire_owned().await;
        if let Some(context) = self.ready_one(stored.id) {
            return Ok(context);
        }
        self.wait_for_room(stored.description.decoded_bytes()).await;
        let (agent, file) = (self.agent.clone(), self.store.file(&stored)?.ok_or_else(|| not_found(id))?);
        let decode = move || Ok((Context::open(&agent, &ContextFile::read(file)?)?, decoding));
        let (context, _decoding) = blocking(decode).await?;
        if context.kv_unused() {
            tracing::warn!("the KV of {} is for other weights, so its text is read instead", stored.id);
        }
        // Only now is the size of its text known.
        self.wait_for_room(context.bytes()).await;
        let context = Arc::new(context);
        self.ready().push_back((stored.id, context.clone()));
        Ok(context)
    }

    /// Lets go of what was deleted or has expired.
    pub fn tidy(&self) {
        self.store.expire();
        self.ready().retain(|(id, _)| self.store.get(*id).is_some());
    }

    fn ready_one(&self, id: ContextId) -> Option<Arc<Context>> {
        let mut ready = self.ready();
        let entry = ready.iter().position(|entry| entry.0 == id).and_then(|index| ready.remove(index))?;
        ready.push_back(entry.clone());
        Some(entry.1)
    }

    async fn wait_for_room(&self, bytes: usize) {
        let _turn = self.turn.write().await;
        while !self.make_room(bytes) {
            tokio::time::sleep(ROOM_POLL).await;
        }
    }

    /// Drops idle contexts until one of so many `bytes` fits, or would be alone. Returns whether it got that far.
    fn make_room(&self, bytes: usize) -> bool {
        let mut ready = self.ready();
        while !ready.is_empty() {
            let held: usize = ready.iter().map(|(_, context)| context.bytes()).sum();
            if held + bytes <= self.ready_budget && ready.len() < MAX_READY {
                break;
            }
            let idle = ready.iter().position(|(_, context)| Arc::strong_count(context) == 1 && !context.in_use());
            if idle.and_then(|index| ready.remove(index)).is_none() {
                return false;
            }
        }
        true
    }

    fn ready(&self) -> MutexGuard<'_, VecDeque<(ContextId, Arc<Context>)>> {
        self.ready.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub fn not_found(id: &str) -> ApiError {
    let message = format!("there is no context {id:?}; it may have expired or been deleted");
    ApiError::new(StatusCode::NOT_FOUND, "context_not_found", message).with_param("context")
}
