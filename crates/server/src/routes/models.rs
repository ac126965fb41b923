//! `/v1/models`.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use serde_json::{Value, json};

use crate::app::App;

pub async fn list(State(app): State<Arc<App>>) -> Json<Value> {
    Json(json!({"object": "list", "data": [model(&app)]}))
}

/// The one model answers to any name.
pub async fn describe(State(app): State<Arc<App>>) -> Json<Value> {
    Json(model(&app))
}

fn model(app: &App) -> Value {
    json!({
        "id": app.model_name,
        "object": "model",
        "created": app.started,
        "owned_by": "rekindle",
        "max_model_len": app.engine.model().context_length(),
    })
}
