//! The routes for operators and routers.

use std::sync::Arc;

use axum::Json;
use axum::body::Bytes;
use axum::extract::{Query, State};
use axum::http::{Uri, header};
use axum::response::IntoResponse;
use prometheus_client::encoding::prometheus_text::CONTENT_TYPE;
use rekindle_engine::{Engine, Error};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::chat_service::ChatService;
use crate::error::{ApiError, Result};
use crate::service::Service;

pub async fn health(State(service): State<Arc<Service>>) -> Result<Json<Value>> {
    if service.decider.is_running() { Ok(Json(json!({"status": "ok"}))) } else { Err(Error::Stopped.into()) }
}

pub async fn metrics(State(chat): State<Arc<ChatService>>) -> impl IntoResponse {
    ([(header::CONTENT_TYPE, CONTENT_TYPE)], chat.metrics.render())
}

#[derive(Deserialize)]
struct Reset {
    reset_external: Option<String>,
}

/// The body is read, since a connection with an unread one is closed under the client's next request.
pub async fn reset_prefix_cache(State(chat): State<Arc<ChatService>>, uri: Uri, _body: Bytes) -> Result<Json<Value>> {
    let asked =
        Query::try_from_uri(&uri).map(|Query(Reset { reset_external })| reset_external.map(|word| word.to_lowercase()));
    let reset = match asked.as_ref().map(Option::as_deref) {
        Ok(Some("true" | "1")) => Engine::reset_all_tiers,
        Ok(Some("false" | "0") | None) => Engine::reset_cache,
        _ => return Err(ApiError::invalid("reset_external", "must be true or false")),
    };
    let success = chat.offload(move |chat| Ok(reset(&chat.engine)?)).await?;
    Ok(Json(json!({"success": success})))
}
