//! The threads for work that would hold up an async one, such as tokenizing.

use std::sync::Arc;

use axum::http::StatusCode;
use tokio::sync::Semaphore;

use crate::error::{ApiError, Result};

/// The most requests that are parsed and tokenized at once. Each may take many times its body's size in memory.
pub const MAX_WORKERS: usize = 8;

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

/// Runs work on a thread of its own. The caller bounds how much of it runs at once.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await.unwrap_or_else(|_| {
        let message = "the server failed while it prepared this request; its log has the cause";
        Err(ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, "internal_error", message))
    })
}
