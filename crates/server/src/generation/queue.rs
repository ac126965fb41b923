//! The limit on replies that are running or waiting.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::error::{ApiError, Result};

/// The most replies that one request may ask for: `n` times its prompts.
const MAX_REPLIES: usize = 256;

pub struct Queue {
    length: usize,
    free: Arc<Semaphore>,
}

/// Places in the queue, held until this is dropped.
pub struct Places(OwnedSemaphorePermit);

impl Queue {
    pub fn new(length: usize) -> Self {
        Self { length, free: Arc::new(Semaphore::new(length.min(Semaphore::MAX_PERMITS))) }
    }

    /// Takes the first place of a request, before any work is spent on it.
    pub fn enter(&self) -> Result<Places> {
        self.take(1).map(Places)
    }

    pub fn is_empty(&self) -> bool {
        self.free.available_permits() == self.length
    }

    /// The most places that one request may take.
    pub fn widest(&self) -> usize {
        MAX_REPLIES.min(self.length)
    }

    /// Takes the other places of a request for `n` replies to each of its prompts.
    pub fn widen(&self, places: &mut Places, prompts: usize, n: usize) -> Result<()> {
        let (replies, most) = (prompts.saturating_mul(n), self.widest());
        if replies > most {
            let reason = format!("asks for {replies} replies, but a request may have {most}; split it");
            return Err(ApiError::invalid(if prompts > most { "prompt" } else { "n" }, reason));
        }
        places.0.merge(self.take(replies.saturating_sub(1) as u32)?);
        Ok(())
    }

    fn take(&self, places: u32) -> Result<OwnedSemaphorePermit> {
        let full = |_| ApiError::busy(format!("the queue of {} replies is full", self.length));
        self.free.clone().try_acquire_many_owned(places).map_err(full)
    }
}
