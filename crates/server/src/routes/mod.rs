//! The table of routes. Each family of them has a file.

mod chat;
mod completions;
mod contexts;
mod models;
mod operations;
mod systemone;
mod tokens;

use std::sync::Arc;

use axum::extract::State;
use axum::http::{Method, StatusCode, Uri};
use axum::routing::{get, post};
use axum::{Json, Router};
use serde_json::{Value, json};

use crate::app::App;
use crate::common::Common;
use crate::error::{ApiError, Result};

/// The routes that need no API key.
pub fn open() -> Router<Arc<App>> {
    Router::new().route("/health", get(operations::health)).method_not_allowed_fallback(wrong_method)
}

pub fn guarded(app: &App) -> Router<Arc<App>> {
    of_any_model()
        .with_state(app.common.clone())
        .route("/v1/chat/completions", post(chat::create))
        .route("/v1/completions", post(completions::create))
        .route("/v1/contexts", get(contexts::list).post(contexts::create))
        .route("/v1/contexts/import", post(contexts::import))
        .route("/v1/contexts/{id}", get(contexts::retrieve).delete(contexts::delete))
        .route("/v1/contexts/{id}/file", get(contexts::export))
        .route("/tokenize", post(tokens::tokenize))
        .route("/detokenize", post(tokens::detokenize))
        .route("/metrics", get(operations::metrics))
        .route("/reset_prefix_cache", post(operations::reset_prefix_cache))
        .method_not_allowed_fallback(wrong_method)
        .fallback(not_found)
}

fn of_any_model() -> Router<Arc<Common>> {
    Router::new()
        .route("/v1/systemone", post(systemone::create))
        .route("/v1/models", get(models::list))
        .route("/v1/models/{*name}", get(models::describe))
}

/// The open and the guarded routes of a decision encoder.
pub fn of_an_encoder() -> [Router<Arc<Common>>; 2] {
    let open = Router::new().route("/health", get(encoder_health));
    [open, of_any_model().fallback(only_decides)].map(|routes| routes.method_not_allowed_fallback(wrong_method))
}

async fn encoder_health(State(common): State<Arc<Common>>) -> Result<Json<Value>> {
    let healthy = common.decider.is_running().then(|| Json(json!({"status": "ok"})));
    Ok(healthy.ok_or(rekindle_engine::Error::Stopped)?)
}

async fn only_decides(State(common): State<Arc<Common>>) -> ApiError {
    let message = format!("{} is a decision encoder, which answers only POST /v1/systemone", common.model_name);
    ApiError::new(StatusCode::NOT_FOUND, "unknown_url", message)
}

async fn not_found(method: Method, uri: Uri) -> ApiError {
    let hint = match uri.path() {
        path if path.starts_with("/v1/v1/") => "; TypeSafe's clients take a base URL without /v1",
        path if path.starts_with("/v1/") => "",
        _ => "; a client's base URL ends in /v1",
    };
    ApiError::new(StatusCode::NOT_FOUND, "unknown_url", format!("there is no route {method} {}{hint}", uri.path()))
}

async fn wrong_method(method: Method, uri: Uri) -> ApiError {
    let message = format!("{} does not take {method}; the Allow header has its methods", uri.path());
    ApiError::new(StatusCode::METHOD_NOT_ALLOWED, "method_not_allowed", message)
}
