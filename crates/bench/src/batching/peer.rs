//! Another engine, given the very tokens that Rekindle runs.

use std::cell::RefCell;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use rekindle_decide::{Answer, Decider, Job, Prompt};
use serde::Deserialize;
use serde_json::{Value, json};

use super::numerics::largest_difference;
use super::workload::Workload;
use crate::http::{self, Client, Endpoint};
use crate::method::Side;
use crate::process::{CommandLine, Identity, JsonLines};

pub enum PeerSource {
    /// An OpenAI-compatible server of the same chat model.
    Server(Endpoint),
    /// A program that runs the same encoder, and answers lines of JSON.
    Command(CommandLine),
}

pub(super) enum Peer {
    Server(Client),
    Command { process: JsonLines, identity: Identity },
}

#[derive(Deserialize)]
struct Decided {
    seconds: f64,
    logits: Vec<Vec<f64>>,
}

impl Peer {
    pub fn connect(source: &PeerSource, decider: &Decider) -> Result<Self> {
        match source {
            PeerSource::Server(endpoint) => {
                ensure!(decider.engine().is_some(), "--url compares chat models; give an encoder --peer-command");
                Ok(Self::Server(Client::connect(endpoint)?))
            }
            PeerSource::Command(line) => {
                ensure!(decider.encoder().is_some(), "--peer-command compares encoders; give a chat model --url");
                let (process, identity) = line.start()?;
                Ok(Self::Command { process, identity })
            }
        }
    }

    pub fn description(&self) -> String {
        match self {
            Self::Server(client) => client.describe(),
            Self::Command { identity, .. } => format!("{}: {}", identity.name, identity.description),
        }
    }

    /// Returns how far an encoder's logits are from `ours`.
    pub fn warm_up(&mut self, decider: &Decider, workload: &Workload, ours: &[Answer]) -> Result<Option<f64>> {
        let Self::Command { process, .. } = self else { return self.time(decider, workload, false).map(|_| None) };
        let Decided { logits, .. } = decide(process, decider, workload)?;
        let same_shape = logits.iter().map(Vec::len).eq(ours.iter().map(|answer| answer.logits.len()));
        ensure!(same_shape, "the peer did not give one logit for each marker");
        Ok(Some(largest_difference(&logits.concat(), &Vec::from_iter(ours.iter().flat_map(|a| a.logits.clone())))))
    }

    /// A server is tried in both ways that a client could use it.
    pub fn sides<'a>(peer: &'a RefCell<&mut Self>, decider: &'a Decider, workload: &'a Workload) -> Vec<Side<'a>> {
        let ways: &[_] = match **peer.borrow() {
            Self::Server(_) => &[("peer, in turn", false), ("peer, at once", true)],
            Self::Command { .. } => &[("peer", true)],
        };
        let side = |&(name, at_once): &(&'static str, bool)| -> Side {
            (name, Box::new(move || peer.borrow_mut().time(decider, workload, at_once)))
        };
        ways.iter().map(side).collect()
    }

    fn time(&mut self, decider: &Decider, workload: &Workload, at_once: bool) -> Result<Duration> {
        let client = match self {
            Self::Server(client) => &*client,
            Self::Command { process, .. } => {
                let seconds = decide(process, decider, workload)?.seconds;
                return process.duration(seconds);
            }
        };
        // The server may use its cache within a run. A new number at its start keeps it from knowing the state.
        let prompts = prompts(&workload.jobs(decider, &format!("{} ", fastrand::u32(1000..10_000)))?);
        let (first, rest) = prompts.split_at(if at_once { 1 } else { prompts.len() });
        let start = Instant::now();
        first.iter().try_for_each(|prompt| complete(client, prompt))?;
        http::at_once(rest, |prompt| complete(client, prompt))?;
        Ok(start.elapsed())
    }
}

fn prompts(jobs: &[Job]) -> Vec<Prompt> {
    jobs.iter().flat_map(Job::prompts).collect()
}

fn decide(process: &mut JsonLines, decider: &Decider, workload: &Workload) -> Result<Decided> {
    let rows = prompts(&workload.jobs(decider, "")?).into_iter();
    let rows: Value = rows.map(|Prompt { tokens, read }| json!({"tokens": tokens, "markers": read})).collect();
    process.ask(json!({"work": "decide", "type": workload.point.kind.name(), "rows": rows}))
}

/// Asks for one greedy token, which is the least that a server must do to answer.
fn complete(client: &Client, prompt: &Prompt) -> Result<()> {
    let reply: Value = http::answer(client.completion(&prompt.tokens, 1, json!({})))?;
    let (read, sent) = (&reply["usage"]["prompt_tokens"], prompt.tokens.len());
    ensure!(*read == sent, "{} read {read} tokens instead of {sent}; it must take token ids", client.address());
    Ok(())
}
