//! Rekindle's HTTP server, with OpenAI's and Anthropic's APIs.
//!
//! A request passes `access`, has its `body` read within limits, and reaches one of the `routes`. Those that generate
//! text share `generation`; those for conversations only translate to and from [`rekindle_chat`]. The web page's
//! files are in this crate's `page` folder.

mod access;
mod body;
mod chat_service;
mod config;
mod connections;
mod contexts;
mod error;
mod error_shape;
mod events;
mod files;
mod generation;
mod media;
mod metrics;
mod request_log;
mod responses;
mod routes;
mod service;
mod stalls;
mod unsupported;
mod wire;
mod workers;

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

pub use config::Config;
pub use events::KvEvents;
use futures_util::FutureExt;
pub use generation::STEPS_HEADER;
use rekindle_decide::Decider;
use rekindle_engine::Engine;
use tokio::net::TcpListener;

use crate::chat_service::ChatService;
use crate::service::Service;
use crate::workers::blocking;

/// How long an expired context may stay on disk, or a response in memory. It is never served after its time.
const TIDY_PERIOD: Duration = Duration::from_secs(10);
/// How long a server that is stopping waits for its clients, after its last step.
const LAST_PATIENCE: Duration = Duration::from_secs(5);
/// How long the clients of an engine that has failed get to read its error.
const FAILURE_PATIENCE: Duration = Duration::from_secs(1);
const ENGINE_POLL: Duration = Duration::from_millis(100);

pub struct Server {
    service: Arc<Service>,
    /// `None` for a decision encoder.
    chat: Option<Arc<ChatService>>,
    config: Config,
}

impl Server {
    /// `model` is a chat model's engine, or a decision encoder's. Fails if the folder of named contexts cannot be read.
    pub fn new(model: impl Into<Decider>, config: Config) -> io::Result<Self> {
        let decider = model.into();
        let Some(engine) = decider.engine() else {
            return Ok(Self { service: Arc::new(Service::new(decider, None, &config)), chat: None, config });
        };
        let chat = Arc::new(ChatService::new(engine.clone(), &config)?);
        Ok(Self { service: chat.service.clone(), chat: Some(chat), config })
    }

    /// Serves until `shutdown` completes, then takes no more connections and waits for the running requests.
    /// Fails if the engine stops, which only a new process can mend.
    pub async fn run(
        self,
        listener: TcpListener,
        shutdown: impl Future<Output = ()> + Send + 'static,
    ) -> io::Result<()> {
        let on_loopback = listener.local_addr()?.ip().to_canonical().is_loopback();
        let Self { service, chat, config } = self;
        let router =
            access::guard(routes::open(&service), routes::guarded(&service, chat.clone()), &config, on_loopback);
        let shutdown = shutdown.shared();
        tokio::select! {
            served = connections::serve(listener, router, &service, &config, shutdown.clone()) => served,
            () = engine_failure(&service) => Err(io::Error::other("the engine has failed, so the server stops; the lines above have the cause")),
            () = shutdown.then(|()| out_of_work(&service)) => Ok(()),
            never = tidy(chat) => never,
        }
    }
}

/// Completes once the model has had nothing to do for a while, so that a client which has stalled holds nothing up.
async fn out_of_work(service: &Service) {
    // The steps so far, unless the model is busy. Replies that wait while none runs are waiting for their clients.
    // An encoder streams nothing, so only its work holds places.
    let idle_after = || match service.decider.engine().map(Engine::stats) {
        Some(stats) => (stats.running == 0).then_some(stats.steps),
        None => service.queue.is_empty().then_some(0),
    };
    let (mut steps, mut since) = (idle_after(), Instant::now());
    while since.elapsed() < LAST_PATIENCE {
        tokio::time::sleep(LAST_PATIENCE / 50).await;
        let now = idle_after();
        if now.is_none() || now != steps {
            (steps, since) = (now, Instant::now());
        }
    }
}

async fn engine_failure(service: &Service) {
    while service.decider.is_running() {
        tokio::time::sleep(ENGINE_POLL).await;
    }
    tokio::time::sleep(FAILURE_PATIENCE).await;
}

async fn tidy(chat: Option<Arc<ChatService>>) -> io::Result<()> {
    loop {
        tokio::time::sleep(TIDY_PERIOD).await;
        let chat = chat.clone();
        let tidy = move || {
            if let Some(chat) = chat {
                chat.contexts.tidy();
                chat.responses.tidy(Instant::now());
            }
            Ok(())
        };
        // A panic has been logged, and the next turn may do better.
        let _ = blocking(tidy).await;
    }
}
