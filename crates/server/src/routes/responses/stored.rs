//! `/v1/responses/{id}`: reading and deleting stored responses.

use std::collections::HashMap;
use std::sync::Arc;

use axum::Json;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, Query, State};
use axum::http::{StatusCode, Uri, header};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

use crate::chat_service::ChatService;
use crate::error::{ApiError, Result};
use crate::generation::checked_salt;
use crate::responses::StoredResponse;

const DEFAULT_PAGE_ITEMS: usize = 20;
const MAX_PAGE_ITEMS: usize = 100;

/// What a request's URL says.
struct Target {
    id: String,
    cache_salt: Option<String>,
    query: HashMap<String, String>,
}

type Id = Result<Path<String>, PathRejection>;

pub async fn retrieve(State(chat): State<Arc<ChatService>>, id: Id, uri: Uri) -> Result<Response> {
    let target = Target::read(id, &uri)?;
    if target.parameter("stream") == Some("true") {
        return Err(ApiError::invalid("stream", "is not supported here, since a response's events are not stored"));
    }
    let stored = chat.offload(move |chat| target.find(chat)).await?;
    Ok(([(header::CONTENT_TYPE, "application/json")], stored.json.clone()).into_response())
}

pub async fn delete(State(chat): State<Arc<ChatService>>, id: Id, uri: Uri) -> Result<Json<Value>> {
    let target = Target::read(id, &uri)?;
    chat.offload(move |chat| {
        if !chat.responses.delete(&target.id, target.cache_salt.as_deref())? {
            return Err(target.not_found());
        }
        Ok(Json(json!({"id": target.id, "object": "response.deleted", "deleted": true})))
    })
    .await
}

pub async fn list_input_items(State(chat): State<Arc<ChatService>>, id: Id, uri: Uri) -> Result<Json<Value>> {
    let target = Target::read(id, &uri)?;
    chat.offload(move |chat| page_of_input_items(&*target.find(chat)?, &target).map(Json)).await
}

fn page_of_input_items(stored: &StoredResponse, target: &Target) -> Result<Value> {
    let limit = match target.parameter("limit").map_or(Ok(DEFAULT_PAGE_ITEMS), str::parse) {
        Ok(limit @ 1..=MAX_PAGE_ITEMS) => limit,
        _ => return Err(ApiError::invalid("limit", format!("must be between 1 and {MAX_PAGE_ITEMS}"))),
    };
    let mut items = stored.turn.input_items();
    match target.parameter("order") {
        Some("asc") => {}
        Some("desc") | None => items.reverse(),
        Some(_) => return Err(ApiError::invalid("order", "must be asc or desc")),
    }
    // A client may give two items one id. Going on from the last of them keeps its paging from running in a circle.
    let start = match target.parameter("after").map(|id| items.iter().rposition(|item| item.id == id)) {
        None => 0,
        Some(Some(position)) => position + 1,
        Some(None) => return Err(ApiError::invalid("after", "is not the id of one of this response's input items")),
    };
    let page = &items[start..items.len().min(start + limit)];
    Ok(json!({
        "object": "list",
        "data": Value::from_iter(page.iter().map(|item| item.to_json())),
        "first_id": page.first().map(|item| &item.id),
        "last_id": page.last().map(|item| &item.id),
        "has_more": start + limit < items.len(),
    }))
}

impl Target {
    fn read(id: Id, uri: &Uri) -> Result<Self> {
        let unreadable = |_| ApiError::new(StatusCode::BAD_REQUEST, "invalid_value", "the URL's query cannot be read");
        let Query(mut query) = Query::<HashMap<String, String>>::try_from_uri(uri).map_err(unreadable)?;
        // An id that is not text names no response either.
        let id = id.map(|Path(id)| id).unwrap_or_default();
        Ok(Self { id, cache_salt: checked_salt(query.remove("cache_salt"))?, query })
    }

    fn parameter(&self, name: &str) -> Option<&str> {
        self.query.get(name).map(String::as_str)
    }

    fn find(&self, chat: &ChatService) -> Result<Arc<StoredResponse>> {
        chat.responses.get(&self.id, self.cache_salt.as_deref())?.ok_or_else(|| self.not_found())
    }

    fn not_found(&self) -> ApiError {
        let message = format!(
            "there is no response {:?}; it may not have been stored, or may have expired or been deleted",
            self.id
        );
        ApiError::new(StatusCode::NOT_FOUND, "response_not_found", message)
    }
}
