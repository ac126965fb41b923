//! Reads and parses a JSON body in bounded memory.

mod inflate;

use std::sync::Arc;
use std::time::Duration;

use axum::body::{BodyDataStream, Bytes, HttpBody};
use axum::extract::Request;
use axum::http::{HeaderMap, StatusCode};
use futures_util::StreamExt;
use rekindle_chat::ShapeLimit;
use serde::Deserialize;
use serde_json::error::Category;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;

use self::inflate::Inflater;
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
        self.read(&head.headers, &mut chunks).await.inspect_err(|_| discard(chunks))
    }

    /// The limits hold for a compressed body both as it is sent and as it is inflated.
    async fn read(&self, headers: &HeaderMap, chunks: &mut BodyDataStream) -> Result<JsonBody> {
        self.check_size(HttpBody::size_hint(chunks).lower())?;
        let mut body = JsonBody { bytes: Vec::new(), memory: self.reserve(0)? };
        let (mut shape, mut inflater, mut sent) = (ShapeLimit::default(), Inflater::of(headers)?, 0);
        let mut take = |piece: &[u8]| {
            self.check_size((body.bytes.len() + piece.len()) as u64)?;
            shape.take(piece).map_err(malformed)?;
            let counted = (body.bytes.len() + piece.len()).saturating_sub(UNCOUNTED_BYTES);
            body.memory.merge(self.reserve(counted - body.memory.num_permits())?);
            body.bytes.extend_from_slice(piece);
            Ok(())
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

/// A body that is read but not yet parsed, which is work for a worker thread. Its content type is not looked at.
pub struct JsonBody {
    bytes: Vec<u8>,
    memory: OwnedSemaphorePermit,
}

impl JsonBody {
    /// Fields that `T` lacks are skipped, so one body can be parsed as several types that each take a part of it.
    pub fn parse<'a, T: Deserialize<'a>>(&'a self) -> Result<T> {
        let bytes = self.bytes.strip_prefix("\u{FEFF}".as_bytes()).unwrap_or(&self.bytes);
        if !bytes.trim_ascii_start().starts_with(b"{") {
            return Err(malformed("must be a JSON object"));
        }
        let not_json = |error: &serde_json::Error| malformed(format!("is not valid JSON: {error}"));
        let mut json = serde_json::Deserializer::from_slice(bytes);
        let value = serde_path_to_error::deserialize(&mut json).map_err(|error| match error.inner().classify() {
            Category::Data => wrong_field(&error),
            Category::Syntax if error.inner().to_string().starts_with("number out of range") => wrong_field(&error),
            _ => not_json(error.inner()),
        })?;
        json.end().map_err(|error| not_json(&error))?;
        Ok(value)
    }
}

fn malformed(reason: impl AsRef<str>) -> ApiError {
    ApiError::new(StatusCode::BAD_REQUEST, "invalid_json", format!("the request body {}", reason.as_ref()))
}

fn wrong_field(error: &serde_path_to_error::Error<serde_json::Error>) -> ApiError {
    let (path, message) = (error.path().to_string(), error.inner().to_string());
    let reason = message.rsplit_once(" at line ").map_or(message.as_str(), |(reason, _)| reason);
    match (path.as_str(), reason.strip_prefix("missing field ").map(|name| name.trim_matches('`'))) {
        (".", Some(name)) => ApiError::invalid(name, "is required"),
        (_, Some(name)) => ApiError::invalid(format!("{path}.{name}"), "is required"),
        (".", None) => malformed(format!("is wrong: {reason}")),
        (_, None) => ApiError::invalid(path, format!("is wrong: {reason}")),
    }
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
