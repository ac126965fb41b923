//! Accepts connections and speaks HTTP/1.1 on them, with the limits on time and number that axum's own loop lacks.

use std::collections::VecDeque;
use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::http::{StatusCode, header};
use axum::{Router, middleware};
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinHandle;

use crate::Config;
use crate::error::ApiError;
use crate::error_shape::shape_errors;
use crate::request_log::log_request;
use crate::service::Service;
use crate::stalls::StallGuard;

/// The file descriptors that connections leave for the cache and the contexts: this many, or half of all if less.
const RESERVED_FILES: u64 = 256;
/// Connections past the limit that are being told so. A further one closes the oldest.
const MAX_REFUSALS: usize = 8;
/// The unsent bytes that the kernel may hold. With its default of megabytes, a slow reader would look stalled.
#[cfg(target_os = "linux")]
const UNSENT_BYTES: u32 = 64 << 10;
const ACCEPT_RETRY: Duration = Duration::from_millis(100);
const WARNING_PERIOD: Duration = Duration::from_secs(60);

/// Serves until `shutdown` completes, and then until each connection has finished its request.
pub async fn serve(
    listener: TcpListener,
    router: Router,
    service: &Arc<Service>,
    config: &Config,
    shutdown: impl Future,
) -> io::Result<()> {
    let files = rlimit::increase_nofile_limit(u64::MAX)?;
    let max_connections = (files - RESERVED_FILES.min(files / 2)) as usize;
    let too_many = format!(
        "the server has too many open connections for its limit of {files} open files; close some, or raise ulimit -n"
    );
    let (router, refusing_router) = (with_outer_layers(router), with_outer_layers(refuse(&too_many)));
    let (stop, mut shutdown) = (watch::Sender::new(()), pin!(shutdown));
    let (mut refusals, mut last_warning) = (VecDeque::<JoinHandle<()>>::new(), None::<Instant>);
    let mut warn = |message: &str| {
        if last_warning.is_none_or(|time| time.elapsed() > WARNING_PERIOD) {
            last_warning = Some(Instant::now());
            tracing::warn!("{message}");
        }
    };
    let start = |stream: TcpStream, router| {
        // A token is a small write, which Nagle's algorithm would hold back.
        let _ = stream.set_nodelay(true);
        #[cfg(target_os = "linux")]
        let _ = socket2::SockRef::from(&stream).set_tcp_notsent_lowat(UNSENT_BYTES);
        let stream = StallGuard::new(stream, service.clone(), config.send_timeout);
        tokio::spawn(converse(stream, router, config.header_timeout, stop.subscribe()))
    };
    loop {
        let accepted = tokio::select! {
            accepted = listener.accept() => accepted,
            _ = &mut shutdown => break,
        };
        refusals.retain(|refusal| !refusal.is_finished());
        match accepted {
            Ok((stream, _)) if stop.receiver_count().saturating_sub(refusals.len()) < max_connections => {
                start(stream, router.clone());
            }
            Ok((stream, _)) => {
                warn(&too_many);
                if refusals.len() == MAX_REFUSALS
                    && let Some(oldest) = refusals.pop_front()
                {
                    oldest.abort();
                    let _ = oldest.await;
                }
                refusals.push_back(start(stream, refusing_router.clone()));
            }
            Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
            Err(error) => {
                warn(&format!("cannot accept a connection: {error}"));
                tokio::time::sleep(ACCEPT_RETRY).await;
            }
        }
    }
    drop(listener);
    stop.send_replace(());
    stop.closed().await;
    Ok(())
}

/// What every response passes through, be it a route's or a refusal.
fn with_outer_layers(router: Router) -> Router {
    router.layer(middleware::from_fn(shape_errors)).layer(middleware::from_fn(log_request))
}

/// Answers any request with `message`, and closes the connection.
fn refuse(message: &str) -> Router {
    let message = message.to_owned();
    Router::new().fallback(async move || {
        let error = ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "too_many_connections", message);
        ([(header::CONNECTION, "close"), (header::RETRY_AFTER, "1")], error)
    })
}

/// A connection that fails concerns only its client, so errors are dropped.
async fn converse(stream: StallGuard, router: Router, header_timeout: Duration, mut stop: watch::Receiver<()>) {
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(header_timeout);
    let mut connection = pin!(http.serve_connection(TokioIo::new(stream), TowerToHyperService::new(router)));
    tokio::select! {
        _ = connection.as_mut() => return,
        _ = stop.changed() => connection.as_mut().graceful_shutdown(),
    }
    let _ = connection.await;
}
