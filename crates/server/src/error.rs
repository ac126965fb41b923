//! Errors, in OpenAI's shape and in Anthropic's.

use std::fmt::Display;
use std::io;

use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use rekindle_chat::Error as ChatError;
use rekindle_decide::Error as DecideError;
use rekindle_engine::Error;
use rekindle_handoff::Error as HandoffError;
use serde_json::{Value, json};

pub type Result<T, E = ApiError> = std::result::Result<T, E>;

/// A message may quote the request, so it keeps only this many bytes at each end.
const MESSAGE_END_BYTES: usize = 300;

#[derive(Debug, Clone)]
pub struct ApiError {
    status: StatusCode,
    code: &'static str,
    message: String,
    /// The path of the field at fault, such as `messages[0].content`.
    param: Option<String>,
}

impl ApiError {
    pub fn new(status: StatusCode, code: &'static str, message: impl Into<String>) -> Self {
        Self { status, code, message: shortened(message.into()), param: None }
    }

    /// The field `param` is at fault, and `reason` finishes the sentence that starts with its name.
    pub fn invalid(param: impl Display, reason: impl Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, "invalid_value", format!("{param} {reason}")).with_param(param)
    }

    pub fn busy(reason: impl Display) -> Self {
        Self::new(StatusCode::TOO_MANY_REQUESTS, "rate_limit_exceeded", format!("{reason}; try again shortly"))
    }

    pub fn with_param(self, param: impl Display) -> Self {
        Self { param: Some(shortened(param.to_string())), ..self }
    }

    /// `prompt` and `grammar` are the fields of this request from which the engine's prompt and grammar were made.
    pub fn from_engine(error: Error, prompt: &str, grammar: &str) -> Self {
        match error {
            Error::Invalid { field: "prompt", reason } => Self::invalid(prompt, reason),
            Error::Invalid { field: "grammar", reason } => Self::invalid(grammar, reason),
            Error::TooLong { .. } => Self::from(error).with_param(prompt),
            other => other.into(),
        }
    }

    /// Gives the field at fault the name that `rename` has for it, in `param` and at the start of the message.
    pub fn renamed(mut self, rename: impl FnOnce(&str) -> Option<String>) -> Self {
        let Some(old) = &self.param else { return self };
        let Some(new) = rename(old) else { return self };
        if let Some(reason) = self.message.strip_prefix(old).filter(|reason| reason.starts_with(' ')) {
            self.message = format!("{new}{reason}");
        }
        self.with_param(new)
    }

    pub fn is_context_overflow(&self) -> bool {
        self.code == "context_length_exceeded"
    }

    pub fn code(&self) -> &'static str {
        self.code
    }

    pub fn anthropic_body(&self) -> Value {
        let kind = match self.status {
            StatusCode::UNAUTHORIZED => "authentication_error",
            StatusCode::FORBIDDEN => "permission_error",
            StatusCode::NOT_FOUND => "not_found_error",
            StatusCode::REQUEST_TIMEOUT => "timeout_error",
            StatusCode::PAYLOAD_TOO_LARGE => "request_too_large",
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            _ if self.code == "too_many_connections" => "overloaded_error",
            status if status.is_server_error() => "api_error",
            _ => "invalid_request_error",
        };
        let details = json!({"error_code": self.code});
        json!({"type": "error", "error": {"type": kind, "message": self.message, "details": details}})
    }

    /// In OpenAI's shape.
    pub fn body(&self) -> Value {
        let kind = match self.status {
            StatusCode::UNAUTHORIZED => "authentication_error",
            StatusCode::FORBIDDEN => "permission_error",
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_server_error() => "server_error",
            _ => "invalid_request_error",
        };
        let mut body =
            json!({"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}});
        if self.code == "max_tokens_exceeded" {
            body["detail"] = json!({"error_type": self.code, "message": self.message});
        }
        body
    }
}

impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        match error {
            Error::Invalid { field, reason } => Self::invalid(field, reason),
            // Agents know a full context by this code or by these words, and then shorten their conversation.
            Error::TooLong { message, tokens, limit } => {
                let message = format!("prompt is too long: {tokens} tokens > {limit} maximum; {message}");
                Self::new(StatusCode::BAD_REQUEST, "context_length_exceeded", message)
            }
            Error::Stopped => Self::new(StatusCode::SERVICE_UNAVAILABLE, "engine_stopped", error.to_string()),
            Error::Interrupted => Self::new(StatusCode::REQUEST_TIMEOUT, "cancelled", error.to_string()),
            Error::Model(_) | Error::Load(_) | Error::Fault(_) | Error::Backend(_) => {
                tracing::error!("a request failed: {error}");
                Self::new(StatusCode::INTERNAL_SERVER_ERROR, "internal_error", error.to_string())
            }
        }
    }
}

impl From<HandoffError> for ApiError {
    fn from(error: HandoffError) -> Self {
        let (status, code) = match error {
            HandoffError::Invalid { field, reason } => return Self::invalid(field, reason),
            HandoffError::Engine(error) => return error.into(),
            HandoffError::Io(error) => return error.into(),
            HandoffError::Refused(_) => (StatusCode::BAD_REQUEST, "invalid_context_file"),
            HandoffError::Full(_) => (StatusCode::PAYLOAD_TOO_LARGE, "context_storage_full"),
            HandoffError::Cancelled => (StatusCode::REQUEST_TIMEOUT, "cancelled"),
        };
        Self::new(status, code, error.to_string())
    }
}

impl From<ChatError> for ApiError {
    fn from(error: ChatError) -> Self {
        match error {
            ChatError::Invalid { field, reason } => Self::invalid(field, reason),
            ChatError::Tool { .. } => {
                Self::new(StatusCode::BAD_REQUEST, "invalid_value", error.to_string()).with_param("tools")
            }
            ChatError::Engine(error) => Self::from_engine(error, "messages", "tools"),
            ChatError::Context(error) => error.into(),
        }
    }
}

impl From<DecideError> for ApiError {
    fn from(error: DecideError) -> Self {
        match error {
            DecideError::Invalid { field, reason } => Self::invalid(field, reason),
            // TypeSafe's clients know this failure by its code.
            DecideError::TooLong { field, message } => {
                Self::new(StatusCode::BAD_REQUEST, "max_tokens_exceeded", message).with_param(field)
            }
            DecideError::Engine(error) => error.into(),
        }
    }
}

/// The server reads and writes no files but those of named contexts.
impl From<io::Error> for ApiError {
    fn from(error: io::Error) -> Self {
        tracing::error!("the folder of named contexts cannot be used: {error}");
        let message = format!("the server cannot use its folder of named contexts: {}", cause(&error));
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, "storage_error", message)
    }
}

/// The system's own words for an error, which unlike a wrapped error's hold no path of the server's.
fn cause(error: &io::Error) -> String {
    let chain = std::iter::successors(Some(error as &dyn std::error::Error), |error| error.source());
    let mut system_errors = chain.filter_map(|error| error.downcast_ref::<io::Error>()?.raw_os_error());
    system_errors.next().map_or_else(|| error.kind().to_string(), |code| io::Error::from_raw_os_error(code).to_string())
}

/// The response carries the error itself too, for the middleware that logs it or gives it another shape.
impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let mut response = (self.status, Extension(self.clone()), Json(self.body())).into_response();
        let (name, value) = match self.status {
            StatusCode::TOO_MANY_REQUESTS => (header::RETRY_AFTER, "1"),
            StatusCode::UNAUTHORIZED => (header::WWW_AUTHENTICATE, "Bearer"),
            _ => return response,
        };
        response.headers_mut().insert(name, HeaderValue::from_static(value));
        response
    }
}

fn shortened(text: String) -> String {
    if text.len() <= 2 * MESSAGE_END_BYTES {
        return text;
    }
    let (head, tail) = (text.floor_char_boundary(MESSAGE_END_BYTES), text.len() - MESSAGE_END_BYTES);
    format!("{}…{}", &text[..head], &text[text.ceil_char_boundary(tail)..])
}
