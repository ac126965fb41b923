//! The routes for operators and routers.

use std::sync::Arc;

use axum::Json;
use axum::extract::{Query, State};
use axum::http::{Uri, header};
use axum::response::IntoResponse;
use prometheus_client::encoding::prometheus_text::CONTENT_TYPE;
use rekindle_engine::{Engine, Error};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::app::App;
use crate::common::Common;
use crate::error::{ApiError, Result};

pub async fn health(State(common): State<Arc<Common>>) -> Result<Json<Value>> {
    if common.decider.is_running() { Ok(Json(json!({"status": "ok"}))) } else { Err(Error::Stopped.into()) }
}

pub async fn metrics(State(app): State<Arc<App>>) -> impl IntoResponse {
    ([(header::CONTENT_TYPE, CONTENT_TYPE)], app.metrics.render())
}

#[derive(Deserialize)]
struct Reset {
    reset_external: Option<String>,
}

pub async fn reset_prefix_cache(State(app): State<Arc<App>>, uri: Uri) -> Result<Json<Value>> {
    let asked =
        Query::try_from_uri(&uri).map(|Query(Reset { reset_external })| reset_external.map(|word| word.to_lowercase()));
    let reset = match asked.as_ref().map(Option::as_deref) {
        Ok(Some("true" | "1")) => Engine::reset_all_tiers,
        Ok(Some("false" | "0") | None) => Engine::reset_cache,
        _ => return Err(ApiError::invalid("reset_external", "must be true or false")),
    };
    let success = app.offload(move |app| Ok(reset(&app.engine)?)).await?;
    Ok(Json(json!({"success": success})))
}
