//! Any program that stays alive and answers each line of JSON with one. `docs/measuring.md` gives the protocol.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rekindle_engine::Model;
use serde::Deserialize;
use serde_json::json;

use super::contract::{Peer, Setting};
use crate::method::Timer;
use crate::process::{CommandLine, Identity, JsonLines};
use crate::speed::bare::workload::Workload;

pub struct PeerCommand {
    process: JsonLines,
    identity: Identity,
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
    pub fn start(line: &CommandLine) -> Result<Self> {
        let (process, identity) = line.start()?;
        Ok(Self { process, identity })
    }

    fn time(&mut self, workload: Workload) -> Result<Option<Duration>> {
        let Timed { seconds } = self.process.ask(workload)?;
        seconds.map(|seconds| self.process.duration(seconds)).transpose()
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
        let Some(tokens) = self.process.ask::<Continued>(request)?.tokens else { return Ok(None) };
        let known = tokens.iter().all(|&token| (token as usize) < model.spec.vocab_size);
        ensure!(known, "{} wrote tokens that {} lacks; give both the same model", self.name(), model.name);
        Ok(Some(crate::text::spell(&model.tokenizer, &tokens)))
    }

    fn prepare<'a>(&'a mut self, workload: Workload, _: Setting<'a>) -> Result<Option<Timer<'a>>> {
        // It may compile for each shape, so its warm-up is the whole work.
        if self.time(workload)?.is_none() {
            return Ok(None);
        }
        Ok(Some(Box::new(move || self.time(workload)?.context("the peer declined work that it had done before"))))
    }
}
