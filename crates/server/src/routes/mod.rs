//! The table of routes. Each family of them has a file.

mod chat;
mod completions;
mod contexts;
mod models;
mod operations;
mod tokens;

use std::sync::Arc;

use axum::Router;
use axum::http::{Method, StatusCode, Uri};
use axum::routing::{get, post};

use crate::app::App;
use crate::error::ApiError;

/// The routes that need no API key.
pub fn open() -> Router<Arc<App>> {
    Router::new().route("/health", get(operations::health)).method_not_allowed_fallback(wrong_method)
}

pub fn guarded() -> Router<Arc<App>> {
    Router::new()
        .route("/v1/chat/completions", post(chat::create))
        .route("/v1/completions", post(completions::create))
        .route("/v1/contexts", get(contexts::list).post(contexts::create))
        .route("/v1/contexts/import", post(contexts::import))
        .route("/v1/contexts/{id}", get(contexts::retrieve).delete(contexts::delete))
        .route("/v1/contexts/{id}/file", get(contexts::export))
        .route("/v1/models", get(models::list))
        .route("/v1/models/{*name}", get(models::describe))
        .route("/tokenize", post(tokens::tokenize))
        .route("/detokenize", post(tokens::detokenize))
        .route("/metrics", get(operations::metrics))
        .route("/reset_prefix_cache", post(operations::reset_prefix_cache))
        .method_not_allowed_fallback(wrong_method)
        .fallback(not_found)
}

async fn not_found(method: Method, uri: Uri) -> ApiError {
    let hint = if uri.path().starts_with("/v1/") { "" } else { "; a client's base URL ends in /v1" };
    ApiError::new(StatusCode::NOT_FOUND, "unknown_url", format!("there is no route {method} {}{hint}", uri.path()))
}

async fn wrong_method(method: Method, uri: Uri) -> ApiError {
    let message = format!("{} does not take {method}; the Allow header has its methods", uri.path());
    ApiError::new(StatusCode::METHOD_NOT_ALLOWED, "method_not_allowed", message)
}
