//! `/v1/models`.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use jiff::Timestamp;
use serde_json::{Value, json};

use crate::common::Common;

/// OpenAI's clients read `data`, and TypeSafe's read `models`.
pub async fn list(State(common): State<Arc<Common>>) -> Json<Value> {
    let started = Timestamp::from_second(common.started as i64).unwrap_or_default();
    let for_typesafe = json!({
        "name": common.model_name,
        "description": format!("Served by Rekindle, for up to {} tokens", common.decider.context_length()),
        "release_date": started.strftime("%F").to_string(),
    });
    Json(json!({"object": "list", "data": [model(&common)], "models": [for_typesafe]}))
}

/// The one model answers to any name.
pub async fn describe(State(common): State<Arc<Common>>) -> Json<Value> {
    Json(model(&common))
}

fn model(common: &Common) -> Value {
    json!({
        "id": common.model_name,
        "object": "model",
        "created": common.started,
        "owned_by": "rekindle",
        "max_model_len": common.decider.context_length(),
    })
}
