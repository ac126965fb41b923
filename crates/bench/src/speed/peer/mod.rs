//! The other engines that Rekindle can be timed against.

mod command;
mod gguf;
mod ik_llama_bench;
mod llama_bench;
mod server;

use std::ffi::OsString;
use std::io::{BufRead, BufReader, Read};
use std::process::{Child, ChildStdout, Command, Stdio};

use anyhow::{Context, Result, bail};
pub(crate) use command::ask;
pub use gguf::GgufTimer;
use rekindle_engine::Model;
use serde::de::DeserializeOwned;

use super::{Timer, Workload};
use crate::http::{Client, Endpoint};
use crate::method::Schedule;
use crate::text::Passages;

/// Where a peer is found.
#[derive(Clone)]
pub enum PeerSource {
    LlamaBench(GgufTimer),
    IkLlamaBench(GgufTimer),
    Server(Endpoint),
    /// A program that answers lines of JSON.
    Command {
        program: OsString,
        arguments: Vec<OsString>,
    },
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
            Self::Command { program, arguments } => Box::new(command::PeerCommand::start(program, arguments)?),
        })
    }
}

/// No answer that is expected comes near this.
const MAX_LINE_BYTES: u64 = 1 << 20;

/// A child that prints lines of JSON, shares our standard error, and ends when this is dropped.
pub(crate) struct Process {
    child: Child,
    output: BufReader<ChildStdout>,
    program: String,
}

impl Process {
    pub fn spawn(command: &mut Command) -> Result<Self> {
        let program = command.get_program().display().to_string();
        let child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        let mut child = child.with_context(|| format!("cannot run {program}"))?;
        let output = BufReader::new(child.stdout.take().expect("it was piped"));
        Ok(Self { child, output, program })
    }

    fn read<T: DeserializeOwned>(&mut self) -> Result<T> {
        let (program, mut line) = (&self.program, Vec::new());
        if self.output.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut line)? == 0 {
            bail!("{program} ended without an answer; see its messages above");
        }
        let shown = String::from_utf8_lossy(line.trim_ascii());
        serde_json::from_slice(&line).with_context(|| format!("{program} gave the unexpected answer `{shown:.200}`"))
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // Both fail only if the child is gone already.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
