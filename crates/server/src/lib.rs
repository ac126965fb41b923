//! Rekindle's OpenAI-compatible HTTP server.
//!
//! A request passes `access`, has its `body` read within limits, and reaches one of the `routes`. Those that generate
//! text share `generation`; what is particular to conversations, such as tool calls, is in `chat`.

mod access;
mod app;
mod body;
mod chat;
mod config;
mod contexts;
mod error;
mod events;
mod generation;
mod metrics;
mod routes;
mod tier_metrics;
mod wire;

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::serve::ListenerExt;
pub use config::Config;
pub use events::KvEvents;
use futures_util::FutureExt;
use rekindle_engine::Engine;
use tokio::net::TcpListener;

use crate::app::{App, blocking};

/// How long an expired context may stay on disk. It is never served after its time.
const TIDY_PERIOD: Duration = Duration::from_secs(10);
/// How long a server that is stopping waits for its clients, after its last step.
const LAST_PATIENCE: Duration = Duration::from_secs(5);

pub struct Server {
    app: Arc<App>,
    config: Config,
}

impl Server {
    /// Fails if the folder of named contexts cannot be read.
    pub fn new(engine: Engine, config: Config) -> io::Result<Self> {
        Ok(Self { app: Arc::new(App::new(engine, &config)?), config })
    }

    /// Serves until `shutdown` completes, then takes no more connections and waits for the running requests.
    pub async fn run(
        self,
        listener: TcpListener,
        shutdown: impl Future<Output = ()> + Send + 'static,
    ) -> io::Result<()> {
        let on_loopback = listener.local_addr()?.ip().to_canonical().is_loopback();
        let app = self.app.clone();
        let router = access::guard(routes::open(), routes::guarded(), &self.config, on_loopback).with_state(self.app);
        // A token is a small write, which Nagle's algorithm would hold back. This fails only on a dead connection.
        let listener = listener.tap_io(|connection| drop(connection.set_nodelay(true)));
        let shutdown = shutdown.shared();
        tokio::select! {
            served = axum::serve(listener, router).with_graceful_shutdown(shutdown.clone()) => served,
            () = shutdown.then(|()| out_of_work(&app)) => Ok(()),
            never = tidy_contexts(app.clone()) => never,
        }
    }
}

/// Completes once the model has had nothing to do for a while, so that a client which has stalled holds nothing up.
async fn out_of_work(app: &App) {
    let (mut steps, mut since) = (app.engine.stats().steps, Instant::now());
    while since.elapsed() < LAST_PATIENCE {
        tokio::time::sleep(LAST_PATIENCE / 50).await;
        let stats = app.engine.stats();
        if stats.steps != steps || stats.running + stats.waiting > 0 {
            (steps, since) = (stats.steps, Instant::now());
        }
    }
}

async fn tidy_contexts(app: Arc<App>) -> io::Result<()> {
    loop {
        tokio::time::sleep(TIDY_PERIOD).await;
        let app = app.clone();
        let tidy = move || {
            app.contexts.tidy();
            Ok(())
        };
        // A panic has been logged, and the next turn may do better.
        let _ = blocking(tidy).await;
    }
}
