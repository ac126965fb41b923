//! Accepts connections and speaks HTTP/1.1 on them. axum's own loop puts no time limit on a request's headers.

use std::pin::pin;
use std::time::Duration;

use axum::Router;
use axum::serve::Listener;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;

/// Serves until `shutdown` completes, and then until each connection has finished its request.
pub async fn serve(mut listener: TcpListener, router: Router, header_timeout: Duration, shutdown: impl Future) {
    let (stop, mut shutdown) = (watch::Sender::new(()), pin!(shutdown));
    loop {
        tokio::select! {
            // This one waits out errors, such as a lack of file descriptors.
            (stream, _) = Listener::accept(&mut listener) => {
                tokio::spawn(converse(stream, router.clone(), header_timeout, stop.subscribe()));
            }
            _ = &mut shutdown => break,
        }
    }
    drop(listener);
    stop.send_replace(());
    stop.closed().await;
}

/// A connection that fails concerns only its client, so errors are dropped.
async fn converse(stream: TcpStream, router: Router, header_timeout: Duration, mut stop: watch::Receiver<()>) {
    // A token is a small write, which Nagle's algorithm would hold back.
    let _ = stream.set_nodelay(true);
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(header_timeout);
    let mut connection = pin!(http.serve_connection(TokioIo::new(stream), TowerToHyperService::new(router)));
    tokio::select! {
        _ = connection.as_mut() => return,
        _ = stop.changed() => connection.as_mut().graceful_shutdown(),
    }
    let _ = connection.await;
}
