//! Rekindle's own server inside this process, so that it is measured through the same client as any other.

use std::future;
use std::net::Ipv4Addr;

use anyhow::Result;
use rekindle_engine::Engine;
use rekindle_server::{Config, Server};
use tokio::net::TcpListener;
use tokio::runtime::Runtime;

use super::{Endpoint, fresh_salt};

/// Serves until it is dropped.
pub(crate) struct Loopback {
    pub endpoint: Endpoint,
    _runtime: Runtime,
}

impl Loopback {
    pub fn start(engine: &Engine) -> Result<Self> {
        let runtime = Runtime::new()?;
        let listener = runtime.block_on(TcpListener::bind((Ipv4Addr::LOCALHOST, 0)))?;
        // The key keeps other users of the machine out of the measurement.
        let (url, api_key) = (format!("http://{}", listener.local_addr()?).parse()?, Some(fresh_salt()));
        let server = Server::new(engine.clone(), Config { api_key: api_key.clone(), ..Config::default() })?;
        runtime.spawn(server.run(listener, future::pending()));
        Ok(Self { endpoint: Endpoint { url, api_key }, _runtime: runtime })
    }
}
