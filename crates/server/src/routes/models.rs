//! `/v1/models`.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use jiff::Timestamp;
use serde_json::{Value, json};

use crate::service::Service;

/// OpenAI's and Anthropic's clients read `data`, and TypeSafe's read `models`.
pub async fn list(State(service): State<Arc<Service>>) -> Json<Value> {
    let for_typesafe = json!({
        "name": service.model_name,
        "description": format!("Served by Rekindle, for up to {} tokens", service.decider.context_length()),
        "release_date": started(&service).strftime("%F").to_string(),
    });
    Json(json!({"object": "list", "data": [model(&service)], "has_more": false, "models": [for_typesafe]}))
}

/// The one model answers to any name.
pub async fn describe(State(service): State<Arc<Service>>) -> Json<Value> {
    Json(model(&service))
}

fn model(service: &Service) -> Value {
    json!({
        "id": service.model_name,
        "object": "model",
        "created": service.started,
        "owned_by": "rekindle",
        "max_model_len": service.decider.context_length(),
        // Anthropic's names.
        "type": "model",
        "display_name": service.model_name,
        "created_at": started(service).to_string(),
        "lifecycle": "active",
        "max_input_tokens": service.decider.context_length(),
    })
}

fn started(service: &Service) -> Timestamp {
    Timestamp::from_second(service.started as i64).unwrap_or_default()
}
