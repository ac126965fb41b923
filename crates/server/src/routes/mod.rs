//! The table of routes. Each family of them has a file.

pub mod chat;
mod completions;
mod contexts;
mod extract;
mod messages;
mod models;
mod operations;
mod page;
mod responses;
mod status;
mod systemone;
mod tokens;

use std::sync::Arc;

use axum::Router;
use axum::extract::State;
use axum::http::{HeaderMap, Method, StatusCode, Uri, header};
use axum::routing::{get, post};

use crate::chat_service::ChatService;
use crate::error::ApiError;
use crate::service::Service;

/// The routes that need no API key. The page's files hold nothing of the model or its users.
pub fn open(service: &Arc<Service>) -> Router {
    Router::new()
        .route("/health", get(operations::health))
        .with_state(service.clone())
        .merge(page::routes())
        .method_not_allowed_fallback(wrong_method)
}

/// A decision encoder has no `chat`.
pub fn guarded(service: &Arc<Service>, chat: Option<Arc<ChatService>>) -> Router {
    let of_any_model = Router::new()
        .route("/v1/systemone", post(systemone::create))
        .route("/v1/models", get(models::list))
        .route("/v1/models/{*name}", get(models::describe))
        .route("/status", get(status::describe));
    let routes = match chat {
        Some(chat) => of_any_model.merge(of_a_chat_model().with_state(chat)).fallback(not_found),
        None => of_any_model.fallback(only_decides),
    };
    routes.method_not_allowed_fallback(wrong_method).with_state(service.clone())
}

fn of_a_chat_model() -> Router<Arc<ChatService>> {
    Router::new()
        .route("/v1/chat/completions", post(chat::create))
        .route("/v1/completions", post(completions::create))
        .route("/v1/messages", post(messages::create))
        .route("/v1/messages/count_tokens", post(messages::count_tokens))
        .route("/v1/responses", post(responses::create))
        .route("/v1/responses/input_tokens", post(responses::count_input_tokens))
        .route("/v1/responses/{id}", get(responses::retrieve).delete(responses::delete))
        .route("/v1/responses/{id}/input_items", get(responses::list_input_items))
        .route("/v1/contexts", get(contexts::list).post(contexts::create))
        .route("/v1/contexts/import", post(contexts::import))
        .route("/v1/contexts/{id}", get(contexts::retrieve).patch(contexts::rename).delete(contexts::delete))
        .route("/v1/contexts/{id}/file", get(contexts::export))
        .route("/v1/extract", post(extract::create))
        .route("/tokenize", post(tokens::tokenize))
        .route("/detokenize", post(tokens::detokenize))
        .route("/tokenizer_info", get(tokens::tokenizer_info))
        .route("/metrics", get(operations::metrics))
        .route("/reset_prefix_cache", post(operations::reset_prefix_cache))
}

async fn only_decides(State(service): State<Arc<Service>>) -> ApiError {
    let message = format!("{} is a decision encoder, which answers only POST /v1/systemone", service.model_name);
    ApiError::new(StatusCode::NOT_FOUND, "unknown_url", message)
}

async fn not_found(method: Method, uri: Uri) -> ApiError {
    let hint = match uri.path() {
        path if path.starts_with("/v1/v1/") => "; Anthropic's and TypeSafe's clients take a base URL without /v1",
        path if path.starts_with("/v1/audio/") || path.starts_with("/v1/images/") => {
            "; images and audio are not supported"
        }
        path if path.starts_with("/v1/") => "",
        _ => "; a client's base URL ends in /v1",
    };
    ApiError::new(StatusCode::NOT_FOUND, "unknown_url", format!("there is no route {method} {}{hint}", uri.path()))
}

async fn wrong_method(method: Method, uri: Uri, headers: HeaderMap) -> ApiError {
    // On this status Codex falls back to HTTP at once. On any other it first retries for several seconds.
    if headers.contains_key(header::SEC_WEBSOCKET_KEY) {
        let message = format!("{} is not served over a WebSocket; send it an HTTP request", uri.path());
        return ApiError::new(StatusCode::UPGRADE_REQUIRED, "websocket_not_supported", message);
    }
    let message = format!("{} does not take {method}; the Allow header has its methods", uri.path());
    ApiError::new(StatusCode::METHOD_NOT_ALLOWED, "method_not_allowed", message)
}
