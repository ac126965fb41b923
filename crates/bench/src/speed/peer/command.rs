//! Any program that stays alive and answers each line of JSON with one. `docs/measuring.md` gives the protocol.

use std::ffi::{OsStr, OsString};
use std::io::Write;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use rekindle_engine::Model;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{Peer, Process, Setting};
use crate::speed::{Timer, Workload};

pub struct PeerCommand {
    process: Process,
    identity: Identity,
}

#[derive(Deserialize)]
struct Identity {
    name: String,
    description: String,
}

/// `null` declines the work. The field must be there all the same, so that a wrong answer is not taken for that.
#[derive(Deserialize)]
struct Timed {
    #[serde(deserialize_with = "Option::deserialize")]
    seconds: Option<f64>,
}

#[derive(Deserialize)]
struct Continued {
    #[serde(deserialize_with = "Option::deserialize")]
    tokens: Option<Vec<u32>>,
}

impl PeerCommand {
    pub fn start(program: &OsStr, arguments: &[OsString]) -> Result<Self> {
        let mut process = Process::spawn(Command::new(program).args(arguments))?;
        let identity = ask(&mut process, json!({ "work": "describe" }))?;
        Ok(Self { process, identity })
    }

    fn time(&mut self, workload: Workload) -> Result<Option<Duration>> {
        let Some(seconds) = ask::<Timed>(&mut self.process, workload)?.seconds else { return Ok(None) };
        match Duration::try_from_secs_f64(seconds) {
            Ok(time) if !time.is_zero() => Ok(Some(time)),
            _ => bail!("{} reported a time of {seconds} seconds", self.process.program),
        }
    }
}

impl Peer for PeerCommand {
    fn name(&self) -> &str {
        &self.identity.name
    }

    fn description(&self) -> String {
        self.identity.description.clone()
    }

    fn continuation(&mut self, prompt: &[u32], tokens: usize, model: &Model) -> Result<Option<String>> {
        let request = json!({ "work": "continue", "prompt": prompt, "tokens": tokens });
        let Some(tokens) = ask::<Continued>(&mut self.process, request)?.tokens else { return Ok(None) };
        let known = tokens.iter().all(|&token| (token as usize) < model.config.vocab_size);
        ensure!(known, "{} wrote tokens that {} lacks; give both the same model", self.name(), model.name);
        Ok(Some(crate::text::spell(model, &tokens)))
    }

    fn prepare<'a>(&'a mut self, workload: Workload, _: Setting<'a>) -> Result<Option<Timer<'a>>> {
        // It may compile for each shape, so its warm-up is the whole work.
        if self.time(workload)?.is_none() {
            return Ok(None);
        }
        Ok(Some(Box::new(move || self.time(workload)?.context("the peer declined work that it had done before"))))
    }
}

pub(crate) fn ask<T: DeserializeOwned>(process: &mut Process, request: impl Serialize) -> Result<T> {
    let line = serde_json::to_string(&request)? + "\n";
    let input = process.child.stdin.as_mut().expect("it was piped");
    ensure!(
        input.write_all(line.as_bytes()).is_ok(),
        "{} ended without an answer; see its messages above",
        process.program
    );
    process.read()
}
