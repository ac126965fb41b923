//! The other engines that the bare engine can be timed against.

mod command;
mod contract;
mod llama_bench;

use anyhow::Result;
pub(super) use contract::{Peer, Setting};

use crate::speed::Peers;
use crate::speed::machine::Machine;

pub(super) fn connect(peers: &Peers, machine: &Machine) -> Result<Vec<Box<dyn Peer>>> {
    let mut connected: Vec<Box<dyn Peer>> = Vec::new();
    for program in &peers.llama_benches {
        connected.push(Box::new(llama_bench::LlamaBench::new(program.configured(machine)?)));
    }
    if let Some(line) = &peers.command {
        connected.push(Box::new(command::PeerCommand::start(line)?));
    }
    Ok(connected)
}
