//! Reads and parses a JSON body in bounded memory.

mod inflate;
mod json;

use std::sync::Arc;
use std::time::Duration;

use axum::body::{BodyDataStream, Bytes, HttpBody};
use axum::extract::Request;
use axum::http::{HeaderMap, StatusCode};
use futures_util::StreamExt;
use rekindle_chat::ShapeLimit;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;

use self::inflate::Inflater;
pub use self::json::JsonBody;
use self::json::malformed;
use crate::error::{ApiError, Result};

/// So many bodies of the largest size may be in memory at once, or more that are smaller.
const LARGEST_BODIES: usize = 16;
/// A body's first bytes do not count, so that large uploads cannot keep out an ordinary request.
const UNCOUNTED_BYTES: usize = 64 << 10;
const MAX_SILENCE: Duration = Duration::from_secs(30);
/// How long the rest of a refused body is thrown away, for clients that read nothing until they have sent all.
const LINGER: Duration = Duration::from_secs(2);

pub struct BodyLimits {
    max_bytes: usize,
    /// One permit for each byte that bodies may take together.
    memory: Arc<Semaphore>,
}

impl BodyLimits {
    pub fn new(max_bytes: usize) -> Self {
        let memory = max_bytes.saturating_mul(LARGEST_BODIES).min(Semaphore::MAX_PERMITS);
        Self { max_bytes, memory: Arc::new(Semaphore::new(memory)) }
    }

    pub fn max_bytes(&self) -> usize {
        self.max_bytes
    }

    fn check_size(&self, bytes: u64) -> Result<()> {
        if bytes <= self.max_bytes as u64 {
            return Ok(());
        }
        let message = format!("the request body is over {} bytes; send less, or raise --max-body", self.max_bytes);
        Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, "request_too_large", message))
    }

    fn reserve(&self, bytes: usize) -> Result<OwnedSemaphorePermit> {
        let permit = u32::try_from(bytes).ok().and_then(|bytes| self.memory.clone().try_acquire_many_owned(bytes).ok());
        permit.ok_or_else(|| ApiError::busy("too many large requests are arriving at once"))
    }

    pub async fn receive(&self, request: Request) -> Result<JsonBody> {
        let (head, body) = request.into_parts();
        let mut chunks = body.into_data_stream();
        self.read(&head.headers, &mut chunks, Some(ShapeLimit::default())).await.inspect_err(|_| discard(chunks))
    }

    /// A body that is a file, under the same limits.
    pub async fn receive_file(&self, request: Request) -> Result<JsonBody> {
        let (head, body) = request.into_parts();
        let mut chunks = body.into_data_stream();
        self.read(&head.headers, &mut chunks, None).await.inspect_err(|_| discard(chunks))
    }

    pub fn empty(&self) -> Result<JsonBody> {
        Ok(JsonBody::new(self.reserve(0)?))
    }

    /// For a body that the server makes of converted files, which has the same limits as one that is sent.
    pub fn append_converted(&self, body: &mut JsonBody, piece: &[u8]) -> Result<()> {
        if body.bytes.len() + piece.len() > self.max_bytes {
            let message =
                format!("the files have over {} bytes of text; send less, or raise --max-body", self.max_bytes);
            return Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, "request_too_large", message));
        }
        self.append(body, piece)
    }

    fn append(&self, body: &mut JsonBody, piece: &[u8]) -> Result<()> {
        let counted = (body.bytes.len() + piece.len()).saturating_sub(UNCOUNTED_BYTES);
        body.memory.merge(self.reserve(counted - body.memory.num_permits())?);
        body.bytes.extend_from_slice(piece);
        Ok(())
    }

    /// The limits hold for a compressed body both as it is sent and as it is inflated.
    async fn read(
        &self,
        headers: &HeaderMap,
        chunks: &mut BodyDataStream,
        mut shape: Option<ShapeLimit>,
    ) -> Result<JsonBody> {
        self.check_size(HttpBody::size_hint(chunks).lower())?;
        let mut body = self.empty()?;
        let (mut inflater, mut sent) = (Inflater::of(headers)?, 0);
        let mut take = |piece: &[u8]| {
            self.check_size((body.bytes.len() + piece.len()) as u64)?;
            shape.as_mut().map(|shape| shape.take(piece)).transpose().map_err(malformed)?;
            self.append(&mut body, piece)
        };
        while let Some(chunk) = next_chunk(chunks).await? {
            sent += chunk.len() as u64;
            self.check_size(sent)?;
            match &mut inflater {
                Some(inflater) => inflater.feed(&chunk, &mut take)?,
                None => take(&chunk)?,
            }
        }
        inflater.map_or(Ok(()), Inflater::finish)?;
        Ok(body)
    }
}

pub async fn next_chunk(chunks: &mut BodyDataStream) -> Result<Option<Bytes>> {
    let stalled = |_| ApiError::new(StatusCode::REQUEST_TIMEOUT, "timeout", "the request body stopped arriving");
    let chunk = timeout(MAX_SILENCE, chunks.next()).await.map_err(stalled)?;
    chunk.transpose().map_err(|error| malformed(format!("could not be read: {error}")))
}

/// Throws away the rest of a body that was refused.
pub fn discard(mut chunks: BodyDataStream) {
    tokio::spawn(timeout(LINGER, async move { while let Some(Ok(_)) = chunks.next().await {} }));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn large_bodies_that_fill_the_memory_keep_out_no_small_one() {
        let limits = BodyLimits::new(1 << 18);
        let receive = async |bytes: usize| limits.receive(Request::new(vec![b' '; bytes].into())).await;
        let mut held = Vec::new();
        for bytes in [1 << 18, UNCOUNTED_BYTES + (1 << 16)] {
            while let Ok(body) = receive(bytes).await {
                held.push(body);
            }
        }
        assert!(receive(UNCOUNTED_BYTES + 1).await.is_err());
        assert!(receive(UNCOUNTED_BYTES).await.is_ok());
    }
}
