//! `/v1/contexts`: making, listing, renaming, moving and deleting named contexts.

use std::collections::HashMap;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::{Instant, UNIX_EPOCH};

use axum::Json;
use axum::body::{Body, HttpBody};
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, Query, State};
use axum::http::{Uri, header};
use axum::response::{IntoResponse, Response};
use rekindle_handoff::{
    Context, ContextFile, ContextName, FileText, Incoming, Method, Packer, Progress, ServedFrom, SourceKind, Stored,
    source_to_pack,
};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::oneshot;
use tokio_util::io::ReaderStream;

use crate::body::{self, JsonBody};
use crate::chat_service::ChatService;
use crate::contexts::{Content, Creation, not_found};
use crate::error::{ApiError, Result};
use crate::files::Files;
use crate::request_log::RequestLog;
use crate::workers::blocking;

const FILE_CHUNK_BYTES: usize = 1 << 20;
/// The fields of `POST /v1/contexts` that would change a file, which an import stores as it is.
const NOT_FOR_IMPORTS: [&str; 7] = ["context", "method", "bits", "keep", "no_text", "budget", "codec"];

/// An id that is not text names no context either.
type Id = Result<Path<String>, PathRejection>;
/// The context that a new one goes on from.
type Parent = Option<(Arc<Stored>, Context)>;
/// A context's `ttl` and `name`, which are no part of its file.
type Labels = (Option<u32>, Option<ContextName>);

async fn find(chat: &ChatService, id: Id) -> Result<Arc<Stored>> {
    chat.contexts.find(&id.map(|id| id.0).unwrap_or_default()).await
}

pub async fn create(State(chat): State<Arc<ChatService>>, log: RequestLog, body: JsonBody) -> Result<Json<Value>> {
    let _place = chat.service.queue.enter()?;
    // The body is kept, since its share of the memory for bodies stands for the source's.
    let (creation, _body) = chat.offload(move |_| Ok((Creation::read(&body)?, body))).await?;
    let parent = open_parent(&chat, &creation).await?;
    chat.contexts.catch_up().await?;
    chat.offload(|chat| Ok(chat.contexts.store.check_room(1)?)).await?;
    let packing = chat.contexts.turn_to_pack().await;
    // The server drops this future when the client goes away, which closes the channel.
    let (client, _listening) = oneshot::channel::<()>();
    blocking(move || {
        let (_packing, incoming) = (packing, chat.contexts.store.receive()?);
        let mut go_on = |_, _, _| if client.is_closed() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) };
        let if_not_stored = incoming.as_removed();
        pack_and_keep(&chat, &log, creation, parent, incoming, &mut go_on).inspect_err(|_| {
            // No client learns this id, so none could ask for what was read under it to be erased.
            chat.contexts.erase(if_not_stored);
        })
    })
    .await
}

async fn open_parent(chat: &ChatService, creation: &Creation) -> Result<Parent> {
    let Some(id) = &creation.parent else { return Ok(None) };
    let stored = chat.contexts.find(id).await?;
    stored.description.check_extensible()?;
    let context = chat.contexts.open(&stored).await?;
    Ok(Some((stored, context)))
}

fn pack_and_keep(
    chat: &ChatService,
    log: &RequestLog,
    Creation { content, name, recipe, ttl, cache_salt, .. }: Creation,
    parent: Parent,
    mut incoming: Incoming,
    progress: Progress,
) -> Result<Json<Value>> {
    // What the file does not keep of the text is read on the device alone, and erased from there at once.
    let keeps_text = matches!(recipe.method, Method::Kv | Method::Text) && !recipe.no_text;
    let owner = if keeps_text { incoming.owner().clone() } else { incoming.owner().device_only() };
    let is_salted = cache_salt.is_some();
    let agent = chat.contexts.agent.salted(cache_salt).owned_by(Arc::new(owner.clone()));
    let (source, files) = match content {
        Content::Source(source) => (Some(source), None),
        Content::Files(Files { collection, reading }) => {
            (source_to_pack(Some(&agent), &collection, reading, &recipe)?, Some(collection))
        }
    };
    let file = match (parent, &source, files.as_deref()) {
        (Some((stored, parent)), Some(later), _) => {
            parent.pack_extended(Some(&stored.description), Some(&stored.owner), later, &agent, &recipe, progress)
        }
        (_, Some(source), files) => Packer::new(&agent, source, progress).made_of(files).pack(&recipe),
        (_, None, files) => ContextFile::of_sections(files.expect("only files are searched"), None),
    };
    if !keeps_text {
        agent.erase(&owner, &[])?;
    }
    let file = file?;
    incoming.write(file.as_bytes())?;
    // At its deletion, the file will tell neither the salt nor the text that it left out.
    if is_salted || !keeps_text {
        let text = match source.filter(|_| !keeps_text) {
            Some(source) => FileText::new(source, files, &file),
            None => FileText::of(&file)?,
        };
        incoming.write_keys(&agent.text_keys(&text))?;
    }
    keep(chat, log, incoming, &file, (ttl, name))
}

/// What an import's query says.
fn import_labels(uri: &Uri) -> Result<Labels> {
    let not_seconds = || ApiError::invalid("ttl", "must be a number of seconds");
    let Query(query) = Query::<HashMap<String, String>>::try_from_uri(uri).map_err(|_| not_seconds())?;
    if let Some(name) = NOT_FOR_IMPORTS.iter().find(|&&name| query.contains_key(name)) {
        return Err(ApiError::invalid(name, "is not supported on an import, which stores the file as it is"));
    }
    let ttl = Creation::checked_ttl(query.get("ttl").map(|ttl| ttl.parse().map_err(|_| not_seconds())).transpose()?)?;
    Ok((ttl, query.get("name").map(|name| ContextName::new(name)).transpose()?))
}

pub async fn import(
    State(chat): State<Arc<ChatService>>,
    log: RequestLog,
    uri: Uri,
    body: Body,
) -> Result<Json<Value>> {
    let (_place, mut chunks) = (chat.service.queue.enter()?, body.into_data_stream());
    let arrival = async {
        let (labels, store, bytes) =
            (import_labels(&uri)?, chat.contexts.store.clone(), HttpBody::size_hint(&chunks).lower());
        chat.contexts.catch_up().await?;
        let mut incoming = blocking(move || Ok(store.check_room(bytes.max(1)).and_then(|()| store.receive())?)).await?;
        while let Some(chunk) = body::next_chunk(&mut chunks).await? {
            incoming = blocking(move || Ok(incoming.write(&chunk).map(|()| incoming)?)).await?;
        }
        Ok((incoming, labels))
    };
    let (mut incoming, labels) = arrival.await.inspect_err(|_: &ApiError| body::discard(chunks))?;
    let decoding = chat.contexts.decoding.clone().acquire_owned().await;
    blocking(move || {
        let (_decoding, file) = (decoding, incoming.read()?);
        keep(&chat, &log, incoming, &file, labels)
    })
    .await
}

/// Stores a file only if this server can answer from it.
fn keep(
    chat: &ChatService,
    log: &RequestLog,
    incoming: Incoming,
    file: &ContextFile,
    (ttl, name): Labels,
) -> Result<Json<Value>> {
    let tokens = Context::open(&chat.contexts.agent, file)?.positions();
    log.record_prompt_tokens(tokens);
    name.map(|name| incoming.write_name(&name)).transpose()?;
    Ok(Json(describe(chat, &*incoming.keep(file.describe(), tokens, ttl)?)?))
}

pub async fn list(State(chat): State<Arc<ChatService>>) -> Result<Json<Value>> {
    chat.contexts.catch_up().await?;
    chat.offload(|chat| {
        let (all, budget) = (chat.contexts.store.list()?, chat.contexts.store.budget());
        let bytes: usize = all.iter().map(|stored| stored.description.bytes).sum();
        let data = all.iter().map(|stored| describe(chat, stored)).collect::<Result<Vec<_>>>()?;
        Ok(Json(json!({"object": "list", "data": data, "bytes": bytes, "max_bytes": budget})))
    })
    .await
}

pub async fn retrieve(State(chat): State<Arc<ChatService>>, id: Id) -> Result<Json<Value>> {
    let stored = find(&chat, id).await?;
    chat.offload(move |chat| Ok(Json(describe(chat, &stored)?))).await
}

pub async fn rename(State(chat): State<Arc<ChatService>>, id: Id, body: JsonBody) -> Result<Json<Value>> {
    #[derive(Deserialize)]
    struct Renaming {
        name: Option<String>,
    }
    let stored = find(&chat, id).await?;
    chat.offload(move |chat| {
        let fields = Vec::from_iter(body.fields()?.map(|(field, _)| field));
        if let Some(other) = fields.iter().find(|&&field| field != "name") {
            return Err(ApiError::invalid(other, "cannot be changed; only name can"));
        }
        if fields.is_empty() {
            return Err(ApiError::invalid("name", "is required; send null to take it away"));
        }
        let name = body.parse::<Renaming>()?.name.as_deref().map(ContextName::new).transpose()?;
        if !chat.contexts.store.rename(&stored, name.as_ref())? {
            return Err(not_found(&stored.id.to_string()));
        }
        Ok(Json(describe(chat, &stored)?))
    })
    .await
}

pub async fn delete(State(chat): State<Arc<ChatService>>, id: Id) -> Result<Json<Value>> {
    let stored = find(&chat, id).await?;
    let id = stored.id.to_string();
    let delete = move |chat: &Arc<ChatService>| {
        let deleted = chat.contexts.delete(&stored)?;
        chat.responses.tidy(Instant::now());
        Ok(deleted)
    };
    let deleted = chat.offload_waiting(delete).await?;
    let is_erased = deleted.ok_or_else(|| not_found(&id))?;
    let mut answer = json!({"id": id, "object": "context.deleted", "deleted": true});
    if !is_erased {
        answer["erasure_pending"] = true.into();
    }
    Ok(Json(answer))
}

pub async fn export(State(chat): State<Arc<ChatService>>, id: Id) -> Result<Response> {
    let stored = find(&chat, id).await?;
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
    let served_from = match stored.description.source {
        SourceKind::Sections => Some(ServedFrom::Sections),
        // A text that was too long for the model has no opening either.
        _ if stored.tokens == 0 => Some(ServedFrom::Sections),
        _ if chat.contexts.agent.can_use(&chat.contexts.store, stored)? => Some(ServedFrom::Kv),
        _ => stored.description.has_text.then_some(ServedFrom::Text),
    };
    let mut object = json!({
        "id": stored.id.to_string(),
        "object": "context",
        "name": chat.contexts.store.name(stored.id)?,
        "created": created,
        "expires_at": stored.expires,
        "tokens": stored.tokens,
        "served_from": served_from.map(ServedFrom::as_str),
    });
    if let (Some(object), Value::Object(file)) = (object.as_object_mut(), json!(stored.description)) {
        object.extend(file);
    }
    Ok(object)
}
