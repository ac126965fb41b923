//! The other engines that Rekindle can be timed against.

mod command;
mod contract;
mod llama_bench;
mod server;

use anyhow::Result;
pub(super) use contract::{Peer, Setting};
pub use llama_bench::{Flavour, GgufTimer};

use crate::http::{Client, Endpoint};
use crate::process::CommandLine;

/// Where a peer is found.
pub enum PeerSource {
    LlamaBench(GgufTimer),
    Server(Endpoint),
    Command(CommandLine),
}

impl PeerSource {
    pub(super) fn connect(&self) -> Result<Box<dyn Peer>> {
        Ok(match self {
            Self::LlamaBench(timer) => Box::new(llama_bench::LlamaBench::new(timer)?),
            Self::Server(endpoint) => Box::new(server::Server(Client::connect(endpoint)?)),
            Self::Command(line) => Box::new(command::PeerCommand::start(line)?),
        })
    }
}
