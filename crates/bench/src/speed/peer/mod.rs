//! The other engines that Rekindle can be timed against.

mod command;
mod gguf;
mod ik_llama_bench;
mod llama_bench;
mod server;

use anyhow::Result;
pub use gguf::GgufTimer;
use rekindle_engine::Model;

use super::{Timer, Workload};
use crate::http::{Client, Endpoint};
use crate::method::Schedule;
use crate::process::CommandLine;
use crate::text::Passages;

/// Where a peer is found.
pub enum PeerSource {
    LlamaBench(GgufTimer),
    IkLlamaBench(GgufTimer),
    Server(Endpoint),
    Command(CommandLine),
}

/// What a peer may need to know to do the same work in the same way.
#[derive(Clone, Copy)]
pub(super) struct Setting<'a> {
    pub model: &'a Model,
    pub passages: &'a Passages,
    pub threads: usize,
    pub schedule: Schedule,
}

pub(super) trait Peer {
    /// A word or two, for headings.
    fn name(&self) -> &str;
    /// Its version and settings, as far as they are known.
    fn description(&self) -> String;
    /// The text of `tokens` greedy tokens after `prompt`, or `None` if the peer gives no output.
    fn continuation(&mut self, prompt: &[u32], tokens: usize, model: &Model) -> Result<Option<String>>;
    /// Warms up. `None` if the peer cannot do this work.
    fn prepare<'a>(&'a mut self, workload: Workload, setting: Setting<'a>) -> Result<Option<Timer<'a>>>;
}

impl PeerSource {
    pub(super) fn connect(&self) -> Result<Box<dyn Peer>> {
        Ok(match self {
            Self::LlamaBench(timer) => Box::new(llama_bench::LlamaBench::new(timer)?),
            Self::IkLlamaBench(timer) => Box::new(ik_llama_bench::IkLlamaBench::new(timer)?),
            Self::Server(endpoint) => Box::new(server::Server(Client::connect(endpoint)?)),
            Self::Command(line) => Box::new(command::PeerCommand::start(line)?),
        })
    }
}
