//! A running OpenAI-compatible server.

use anyhow::Result;
use rekindle_engine::Model;

use super::contract::{Peer, Setting};
use crate::http::Client;
use crate::method::Timer;
use crate::speed::completions::{complete, serve};
use crate::speed::workload::Workload;

pub(super) struct Server(pub Client);

impl Peer for Server {
    fn name(&self) -> &str {
        self.0.model.owned_by.as_deref().unwrap_or("peer")
    }

    fn description(&self) -> String {
        self.0.describe()
    }

    fn continuation(&mut self, prompt: &[u32], tokens: usize, _: &Model) -> Result<Option<String>> {
        complete(&self.0, prompt, tokens).map(Some)
    }

    fn prepare<'a>(&'a mut self, workload: Workload, setting: Setting<'a>) -> Result<Option<Timer<'a>>> {
        if !matches!(workload, Workload::Serve { .. }) {
            return Ok(None);
        }
        serve(&self.0, workload.warm_up(setting.model), setting.passages)?;
        Ok(Some(Box::new(move || Ok(serve(&self.0, workload, setting.passages)?.0))))
    }
}
