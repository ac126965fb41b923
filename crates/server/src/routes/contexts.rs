//! `/v1/contexts`: making, listing, moving and deleting named contexts.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::UNIX_EPOCH;

use axum::Json;
use axum::body::{Body, HttpBody};
use axum::extract::rejection::{PathRejection, QueryRejection};
use axum::extract::{Path, Query, State};
use axum::http::header;
use axum::response::{IntoResponse, Response};
use rekindle_handoff::{Context, ContextFile, Incoming, Reading, Recipe, Source, Stored};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::oneshot;
use tokio_util::io::ReaderStream;

use crate::body::{self, JsonBody};
use crate::chat::stored_conversation;
use crate::chat_service::ChatService;
use crate::contexts::not_found;
use crate::error::{ApiError, Result};
use crate::generation::checked_salt;
use crate::workers::blocking;

const FILE_CHUNK_BYTES: usize = 1 << 20;

#[derive(Deserialize)]
struct Creation {
    text: Option<String>,
    messages: Option<serde::de::IgnoredAny>,
    tools: Option<Vec<serde::de::IgnoredAny>>,
    cache_salt: Option<String>,
}

#[derive(Deserialize)]
pub struct Lifetime {
    /// In seconds.
    ttl: Option<u32>,
}

impl Lifetime {
    fn checked(self) -> Result<Option<u32>> {
        if self.ttl == Some(0) { Err(ApiError::invalid("ttl", "must be at least 1 second")) } else { Ok(self.ttl) }
    }
}

/// An id that is not text names no context either.
type Id = Result<Path<String>, PathRejection>;

fn find(chat: &ChatService, id: Id) -> Result<Arc<Stored>> {
    chat.contexts.find(&id.map(|id| id.0).unwrap_or_default())
}

pub async fn create(State(chat): State<Arc<ChatService>>, body: JsonBody) -> Result<Json<Value>> {
    let _place = chat.service.queue.enter()?;
    // The body is kept, since its share of the memory for bodies stands for the source's.
    let ((source, recipe, ttl, cache_salt), _body) = chat.offload(move |_| Ok((read_creation(&body)?, body))).await?;
    chat.contexts.store.check_room(1)?;
    let packing = chat.contexts.packing.clone().acquire_owned().await;
    // The server drops this future when the client goes away, which closes the channel.
    let (client, _listening) = oneshot::channel::<()>();
    blocking(move || {
        let _packing = packing;
        let agent = chat.contexts.agent.salted(cache_salt);
        let mut go_on = |_, _, _| if client.is_closed() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) };
        let file = Reading::new(&agent, &source, &mut go_on).pack(&recipe)?;
        let mut incoming = chat.contexts.store.receive()?;
        incoming.write(file.as_bytes())?;
        keep(&chat, incoming, &file, ttl)
    })
    .await
}

fn read_creation(body: &JsonBody) -> Result<(Source, Recipe, Option<u32>, Option<String>)> {
    let Creation { text, messages, tools, cache_salt } = body.parse()?;
    let (recipe, ttl) = (body.parse::<Recipe>()?.resolved()?, body.parse::<Lifetime>()?.checked()?);
    let source = match (text, messages) {
        (Some(_), None) if tools.is_some_and(|tools| !tools.is_empty()) => {
            return Err(ApiError::invalid("tools", "go with messages, not with text"));
        }
        (Some(text), None) => Source::document(&text)?,
        (None, Some(_)) => stored_conversation(body)?,
        (None, None) => return Err(ApiError::invalid("text", "is required, or else messages")),
        (Some(_), Some(_)) => return Err(ApiError::invalid("text", "cannot stand beside messages; send one of them")),
    };
    Ok((source, recipe, ttl, checked_salt(cache_salt)?))
}

pub async fn import(
    State(chat): State<Arc<ChatService>>,
    lifetime: Result<Query<Lifetime>, QueryRejection>,
    body: Body,
) -> Result<Json<Value>> {
    let (_place, mut chunks) = (chat.service.queue.enter()?, body.into_data_stream());
    let arrival = async {
        let ttl = lifetime.map_err(|_| ApiError::invalid("ttl", "must be a number of seconds"))?.0.checked()?;
        chat.contexts.store.check_room(HttpBody::size_hint(&chunks).lower())?;
        let mut incoming = chat.contexts.store.receive()?;
        while let Some(chunk) = body::next_chunk(&mut chunks).await? {
            incoming = blocking(move || Ok(incoming.write(&chunk).map(|()| incoming)?)).await?;
        }
        Ok((incoming, ttl))
    };
    let (mut incoming, ttl) = arrival.await.inspect_err(|_: &ApiError| body::discard(chunks))?;
    let decoding = chat.contexts.decoding.clone().acquire_owned().await;
    blocking(move || {
        let (_decoding, file) = (decoding, incoming.read()?);
        keep(&chat, incoming, &file, ttl)
    })
    .await
}

/// Stores a file only if this server can answer from it.
fn keep(chat: &ChatService, incoming: Incoming, file: &ContextFile, ttl: Option<u32>) -> Result<Json<Value>> {
    let tokens = Context::open(&chat.contexts.agent, file)?.positions();
    Ok(Json(describe(chat, &*incoming.keep(file.describe(), tokens, ttl)?)?))
}

pub async fn list(State(chat): State<Arc<ChatService>>) -> Result<Json<Value>> {
    chat.offload(|chat| {
        let (all, budget) = (chat.contexts.store.list(), chat.contexts.store.budget());
        let bytes: usize = all.iter().map(|stored| stored.description.bytes).sum();
        let data = all.iter().map(|stored| describe(chat, stored)).collect::<Result<Vec<_>>>()?;
        Ok(Json(json!({"object": "list", "data": data, "bytes": bytes, "max_bytes": budget})))
    })
    .await
}

pub async fn retrieve(State(chat): State<Arc<ChatService>>, id: Id) -> Result<Json<Value>> {
    chat.offload(|chat| Ok(Json(describe(chat, &*find(chat, id)?)?))).await
}

pub async fn delete(State(chat): State<Arc<ChatService>>, id: Id) -> Result<Json<Value>> {
    chat.offload(|chat| {
        let id = find(chat, id)?.id;
        if !chat.contexts.store.delete(id)? {
            return Err(not_found(&id.to_string()));
        }
        chat.contexts.tidy();
        Ok(Json(json!({"id": id.to_string(), "object": "context.deleted", "deleted": true})))
    })
    .await
}

pub async fn export(State(chat): State<Arc<ChatService>>, id: Id) -> Result<Response> {
    let stored = find(&chat, id)?;
    let file = chat.contexts.store.file(&stored)?.ok_or_else(|| not_found(&stored.id.to_string()))?;
    let headers = [
        (header::CONTENT_TYPE, "application/octet-stream".to_owned()),
        (header::CONTENT_LENGTH, file.metadata()?.len().to_string()),
        (header::CONTENT_DISPOSITION, format!("attachment; filename=\"{}.ctx\"", stored.id)),
    ];
    let chunks = ReaderStream::with_capacity(tokio::fs::File::from_std(file), FILE_CHUNK_BYTES);
    Ok((headers, Body::from_stream(chunks)).into_response())
}

fn describe(chat: &ChatService, stored: &Stored) -> Result<Value> {
    let created = stored.created.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
    let uses_kv = chat.contexts.agent.can_use(&stored.description)?;
    let mut object = json!({
        "id": stored.id.to_string(),
        "object": "context",
        "created": created,
        "expires_at": stored.expires,
        "tokens": stored.tokens,
        "served_from": if uses_kv { Some("kv") } else { stored.description.has_text.then_some("text") },
    });
    if let (Some(object), Value::Object(file)) = (object.as_object_mut(), json!(stored.description)) {
        object.extend(file);
    }
    Ok(object)
}
