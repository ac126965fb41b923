//! `POST /v1/extract`: the text of the file that is the body.

use std::sync::Arc;

use axum::body::Bytes;
use axum::extract::{Query, Request, State};
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use serde::Deserialize;

use crate::chat_service::ChatService;
use crate::error::{ApiError, Result};

#[derive(Deserialize)]
struct Options {
    name: Option<String>,
    encoding: Option<String>,
}

pub async fn create(State(chat): State<Arc<ChatService>>, request: Request) -> Result<impl IntoResponse> {
    let options = Query::<Options>::try_from_uri(request.uri());
    let body = chat.service.bodies.receive_file(request).await?;
    let Query(Options { name, encoding }) = options.map_err(|_| ApiError::invalid("name", "must be given once"))?;
    let name = name.filter(|name| !name.trim().is_empty());
    let name = name.ok_or_else(|| ApiError::invalid("name", "is required in the query, as in ?name=report.pdf"))?;
    let (_place, converting) = (chat.service.queue.enter()?, chat.clone());
    let extract = move || {
        let extracted = converting.converter.extract(&name, encoding.as_deref(), body.as_bytes())?;
        // The text counts as a body until the client has read it.
        let (bodies, json) =
            (&converting.service.bodies, serde_json::to_vec(&extracted).expect("its keys are strings"));
        let mut answer = bodies.empty()?;
        bodies.append_converted(&mut answer, &json).map(|()| Bytes::from_owner(answer))
    };
    Ok(([(CONTENT_TYPE, "application/json")], chat.converter.workers.run(extract).await?))
}
