//! What a request goes on from: a stored response, and a named context, a document or files.

use std::sync::Arc;

use axum::http::StatusCode;
use rekindle_handoff::Context;
use serde::Deserialize;

use crate::body::JsonBody;
use crate::chat_service::ChatService;
use crate::contexts;
use crate::error::{ApiError, Result};
use crate::files::Files;
use crate::generation::checked_salt;
use crate::responses::{Source, Turn};

#[derive(Deserialize)]
struct HistoryFields {
    previous_response_id: Option<String>,
    cache_salt: Option<String>,
    context: Option<String>,
    document: Option<String>,
}

pub struct History {
    pub previous_response_id: Option<String>,
    pub previous: Option<Arc<Turn>>,
    /// The request's own, or else the previous response's.
    pub source: Option<Source>,
    /// The named context, if that is the source.
    pub context: Option<Context>,
}

impl History {
    /// Finds and opens what `body` names, and hands the body back.
    pub async fn open(chat: &Arc<ChatService>, body: JsonBody) -> Result<(Self, JsonBody)> {
        let (mut history, body) = chat.offload(|chat| Ok((Self::find(chat, &body)?, body))).await?;
        if let Some(Source::Context(id)) = history.source {
            history.context = Some(chat.contexts.open(&chat.contexts.find(&id.to_string()).await?).await?);
        }
        Ok((history, body))
    }

    fn find(chat: &ChatService, body: &JsonBody) -> Result<Self> {
        let HistoryFields { previous_response_id, cache_salt, context, document } = body.parse()?;
        let (field, mut source) = match (context, document) {
            (Some(id), _) => ("context", Some(Source::Context(id.parse().map_err(|()| contexts::not_found(&id))?))),
            (None, Some(text)) => ("document", Some(Source::Document(text.into()))),
            (None, None) => ("files", Files::read(body)?.map(Source::Files)),
        };
        let mut previous = None;
        if let Some(id) = &previous_response_id {
            let stored = chat.responses.get(id, checked_salt(cache_salt)?.as_deref())?;
            let turn = stored.ok_or_else(|| previous_not_found(id))?.turn.clone();
            if source.is_some() && source != turn.source {
                let reason = "differs from what the previous response went on from; leave it out";
                return Err(ApiError::invalid(field, reason));
            }
            source.clone_from(&turn.source);
            previous = Some(turn);
        }
        Ok(Self { previous_response_id, previous, source, context: None })
    }
}

/// OpenAI answers this with 400, although an unknown id in a path gets 404.
fn previous_not_found(id: &str) -> ApiError {
    let message = format!(
        "previous response {id:?} was not found; it may not have been stored, or may have expired or been deleted, \
         so send the whole conversation as input"
    );
    ApiError::new(StatusCode::BAD_REQUEST, "previous_response_not_found", message).with_param("previous_response_id")
}
