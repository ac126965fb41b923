//! `POST /v1/systemone`.

use std::sync::Arc;

use axum::Json;
use axum::extract::{Request, State};
use axum::http::header;
use axum::response::{IntoResponse, Response};
use rekindle_decide::{self as decide, Pending, Prepared, Questions};
use rekindle_handoff::Context;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use crate::body::JsonBody;
use crate::error::{ApiError, Result};
use crate::generation::{Places, checked_salt};
use crate::media::refuse_media_parts;
use crate::request_log::RequestLog;
use crate::service::Service;
use crate::unsupported::{Route, refuse_unsupported};
use crate::wire::new_id;

#[derive(Deserialize)]
struct Body {
    state: Option<Value>,
    questions: Box<RawValue>,
    rotations: Option<bool>,
    cache_salt: Option<String>,
    assets: Option<IgnoredAny>,
}

pub async fn create(State(service): State<Arc<Service>>, log: RequestLog, request: Request) -> Response {
    ([("x-typesafe-request-id", new_id("req_"))], answer(service, &log, request).await).into_response()
}

async fn answer(service: Arc<Service>, log: &RequestLog, request: Request) -> Result<Json<Value>> {
    let kind = request.headers().get(header::CONTENT_TYPE);
    let is_form = kind.is_some_and(|kind| kind.as_bytes().starts_with(b"multipart/"));
    let body = service.bodies.receive(request).await?;
    if is_form {
        return Err(no_images());
    }
    let (mut places, shared) = (service.queue.enter()?, service.clone());
    let (context, body) = service.named_context(body).await?;
    let work = move || Ok((start(&shared, &body, context.as_deref(), &mut places)?, places));
    let ((prepared, pending), _places) = service.workers.run(work).await?;
    let decision = pending.finish().await?;
    log.record_prompt_tokens(decision.input_tokens);
    Ok(Json(json!({
        "model": service.model_name,
        "answers": decision.to_json(prepared.questions()),
        "usage": {"input_tokens": decision.input_tokens, "output_tokens": 0},
    })))
}

fn start(
    service: &Service,
    body: &JsonBody,
    context: Option<&Context>,
    places: &mut Places,
) -> Result<(Prepared, Pending)> {
    refuse_unsupported(body, Route::Decision)?;
    let Body { state, questions, rotations, cache_salt, assets } = body.parse()?;
    if assets.is_some() {
        return Err(no_images());
    }
    state.iter().try_for_each(refuse_media_parts)?;
    let cache_salt = checked_salt(cache_salt)?;
    let state = match (&state, context) {
        (Some(state), None) => decide::State::Content(state, cache_salt),
        (None, None) => return Err(ApiError::invalid("state", "is required, or else context")),
        // TypeSafe's SDK always sends a state.
        (Some(state), Some(_)) if state != "" => {
            return Err(ApiError::invalid("state", "cannot stand beside context; leave it out or empty"));
        }
        (_, Some(context)) => decide::State::Context(context, cache_salt),
    };
    let prepared =
        service.decider.prepare(Questions::parse(questions.get())?, rotations.unwrap_or(service.rotations))?;
    let job = prepared.job(state)?;
    service.queue.widen(places, prepared.width().min(service.queue.widest()), 1)?;
    Ok((prepared, service.decider.start(vec![job])?.remove(0)))
}

fn no_images() -> ApiError {
    ApiError::invalid("assets", "are not supported, since the model reads no images; send JSON with a state of text")
}
