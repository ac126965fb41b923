//! One log line for each request. It holds only numbers and the server's own words, and nothing that a client wrote.

use std::convert::Infallible;
use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use axum::body::{Body, Bytes, HttpBody};
use axum::extract::{FromRequestParts, MatchedPath, Request};
use axum::http::request::Parts;
use axum::http::{HeaderName, HeaderValue, Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::Response;
use hyper::body::{Frame, SizeHint};
use rekindle_engine::{Finish, Hits};
use rekindle_handoff::ServedFrom;

use crate::error::ApiError;
use crate::wire::cached_tokens_by_source;

/// Tells the client what the line tells as `context`.
pub const CONTEXT_HEADER: HeaderName = HeaderName::from_static("x-rekindle-context");
/// What `RUST_LOG` calls these lines.
const TARGET: &str = "rekindle::requests";
/// HTTP lets a client send any word as its method, so only these are logged by name.
const METHODS: [&str; 7] = ["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"];
/// nginx's status for a client that left before its response began.
const CLIENT_CLOSED_REQUEST: u16 = 499;

/// Gathers the line of one request. The line is written when the last clone is dropped, which is when both the
/// response and the work for it have ended.
#[derive(Clone)]
pub struct RequestLog(Arc<Mutex<Line>>);

struct Line {
    method: &'static str,
    route: Option<MatchedPath>,
    arrival: Instant,
    status: Option<StatusCode>,
    error_code: Option<&'static str>,
    /// Whether the connection has taken the whole response.
    is_sent: bool,
    prompt_tokens: Option<usize>,
    completion_tokens: Option<usize>,
    context: Option<ServedFrom>,
    /// Known only once a reply has finished, as `hits` and `queued` are.
    cached_tokens: Option<usize>,
    hits: Hits,
    queued: Option<Duration>,
    /// Counted from `arrival`.
    first_token: Option<Duration>,
}

impl RequestLog {
    fn new(method: &Method, route: Option<&MatchedPath>) -> Self {
        Self(Arc::new(Mutex::new(Line {
            method: METHODS.into_iter().find(|&name| name == method).unwrap_or("OTHER"),
            route: route.cloned(),
            arrival: Instant::now(),
            status: None,
            error_code: None,
            is_sent: false,
            prompt_tokens: None,
            completion_tokens: None,
            context: None,
            cached_tokens: None,
            hits: Hits::default(),
            queued: None,
            first_token: None,
        })))
    }

    pub fn record_prompt_tokens(&self, count: usize) {
        self.line().prompt_tokens = Some(count);
    }

    /// The response also gets this as its [`CONTEXT_HEADER`].
    pub fn record_context(&self, served_from: Option<ServedFrom>) {
        self.line().context = served_from;
    }

    pub fn record_generated_token(&self) {
        let line = &mut *self.line();
        *line.completion_tokens.get_or_insert(0) += 1;
        line.first_token.get_or_insert_with(|| line.arrival.elapsed());
    }

    /// Call this once for each prompt, however many replies it has.
    pub fn record_finish(&self, finish: &Finish) {
        let mut line = self.line();
        *line.cached_tokens.get_or_insert(0) += finish.cached_tokens;
        line.completion_tokens.get_or_insert(0);
        line.hits.add(finish.hits);
        line.queued = line.queued.max(Some(finish.queued));
    }

    /// Only an error in mid-stream needs this call. The error of a whole response is recorded anyway.
    pub fn record_error(&self, error: &ApiError) {
        self.line().error_code = Some(error.code());
    }

    fn line(&self) -> MutexGuard<'_, Line> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl<S: Sync> FromRequestParts<S> for RequestLog {
    type Rejection = Infallible;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Infallible> {
        Ok(parts.extensions.get::<Self>().expect("every route is behind `log_request`").clone())
    }
}

/// The outermost middleware, so that it also sees the requests that the others refuse.
pub async fn log_request(mut request: Request, next: Next) -> Response {
    let log = RequestLog::new(request.method(), request.extensions().get());
    let is_head = request.method() == Method::HEAD;
    request.extensions_mut().insert(log.clone());
    let mut response = next.run(request).await;

    if let Some(served_from) = log.line().context {
        response.headers_mut().insert(CONTEXT_HEADER, HeaderValue::from_static(served_from.as_str()));
    }
    if let Some(error) = response.extensions().get() {
        log.record_error(error);
    }
    let declared_bytes = response.headers().get(header::CONTENT_LENGTH).and_then(|n| n.to_str().ok()?.parse().ok());
    let unsent_bytes = declared_bytes.or(response.body().size_hint().exact());
    log.line().status = Some(response.status());
    log.line().is_sent = is_head || unsent_bytes == Some(0);
    response.map(|body| Body::new(LoggedBody { body, unsent_bytes, log }))
}

/// A response's body, which keeps its line unwritten until it is dropped.
struct LoggedBody {
    body: Body,
    /// hyper stops polling a body of known length at its last byte, and so never sees its end.
    unsent_bytes: Option<u64>,
    log: RequestLog,
}

impl HttpBody for LoggedBody {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(cx));
        match &frame {
            Some(Ok(frame)) => {
                let bytes = frame.data_ref().map_or(0, Bytes::len) as u64;
                self.unsent_bytes = self.unsent_bytes.map(|unsent| unsent.saturating_sub(bytes));
            }
            Some(Err(_)) => self.log.line().error_code = Some("internal_error"),
            None => self.unsent_bytes = Some(0),
        }
        if self.unsent_bytes == Some(0) {
            self.log.line().is_sent = true;
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

impl Line {
    /// As in `device:128,disk:64`.
    fn cached_from(&self) -> Option<String> {
        let sources = cached_tokens_by_source(self.cached_tokens?, self.hits);
        let used = sources.filter(|&(_, tokens)| tokens > 0).map(|(source, tokens)| format!("{source}:{tokens}"));
        Some(Vec::from_iter(used).join(",")).filter(|list| !list.is_empty())
    }
}

impl Drop for Line {
    fn drop(&mut self) {
        let route = self.route.as_ref().map_or("(unknown)", MatchedPath::as_str);
        let status = self.status.map_or(CLIENT_CLOSED_REQUEST, |status| status.as_u16());
        let error = self.error_code.or((!self.is_sent).then_some("disconnected"));
        let milliseconds = |time: Duration| (time.as_secs_f64() * 1e4).round() / 10.0;
        // An event's level has to be a constant.
        macro_rules! write_line {
            ($level:ident) => {
                tracing::$level!(
                    target: TARGET,
                    error = error.map(tracing::field::display),
                    prompt_tokens = self.prompt_tokens,
                    completion_tokens = self.completion_tokens,
                    cached_tokens = self.cached_tokens,
                    cached_from = self.cached_from().map(tracing::field::display),
                    context = self.context.map(|served_from| tracing::field::display(served_from.as_str())),
                    queue_ms = self.queued.map(milliseconds),
                    first_token_ms = self.first_token.map(milliseconds),
                    total_ms = milliseconds(self.arrival.elapsed()),
                    "{} {route} {status}",
                    self.method,
                )
            };
        }
        if is_polled(route) && status < 400 { write_line!(debug) } else { write_line!(info) }
    }
}

/// Monitors and browsers fetch these routes so often that they would bury the other lines.
fn is_polled(route: &str) -> bool {
    matches!(route, "/health" | "/metrics" | "/status" | "/") || route.starts_with("/page/")
}
