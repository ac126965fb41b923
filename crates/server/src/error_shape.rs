//! Gives Anthropic's clients their errors in Anthropic's shape, whichever check or route the error came from.

use axum::extract::Request;
use axum::http::header;
use axum::middleware::Next;
use axum::response::Response;

use crate::error::ApiError;

/// The header also marks a call to a shared route, such as `/v1/models`, or to a wrong URL.
fn speaks_anthropic(request: &Request) -> bool {
    let path = request.uri().path();
    path == "/v1/messages" || path.starts_with("/v1/messages/") || request.headers().contains_key("anthropic-version")
}

pub async fn shape_errors(request: Request, next: Next) -> Response {
    let speaks_anthropic = speaks_anthropic(&request);
    let mut response = next.run(request).await;
    if speaks_anthropic && let Some(error) = response.extensions().get::<ApiError>() {
        *response.body_mut() = error.anthropic_body().to_string().into();
        response.headers_mut().remove(header::CONTENT_LENGTH);
    }
    response
}
