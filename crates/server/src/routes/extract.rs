//! `POST /v1/extract`: the text of the file that is the body.

use std::sync::Arc;

use axum::Json;
use axum::extract::{Query, Request, State};
use rekindle_documents::Extracted;
use serde::Deserialize;

use crate::chat_service::ChatService;
use crate::error::{ApiError, Result};

#[derive(Deserialize)]
struct Options {
    name: Option<String>,
    encoding: Option<String>,
}

pub async fn create(State(chat): State<Arc<ChatService>>, request: Request) -> Result<Json<Extracted>> {
    let options = Query::<Options>::try_from_uri(request.uri());
    let body = chat.service.bodies.receive_file(request).await?;
    let Query(Options { name, encoding }) = options.map_err(|_| ApiError::invalid("name", "must be given once"))?;
    let name = name.filter(|name| !name.trim().is_empty());
    let name = name.ok_or_else(|| ApiError::invalid("name", "is required in the query, as in ?name=report.pdf"))?;
    let (_place, converting) = (chat.service.queue.enter()?, chat.clone());
    let extract = move || converting.converter.extract(&name, encoding.as_deref(), body.as_bytes());
    chat.converter.workers.run(extract).await.map(Json)
}
