//! What every peer does.

use anyhow::Result;
use rekindle_engine::Model;

use crate::method::{Schedule, Timer};
use crate::speed::bare::workload::Workload;
use crate::speed::machine::Machine;

/// What a peer may need to know to do the same work in the same way.
#[derive(Clone, Copy)]
pub(in crate::speed) struct Setting<'a> {
    pub model: &'a Model,
    pub machine: &'a Machine,
    pub schedule: Schedule,
}

pub(in crate::speed) trait Peer {
    /// A word or two, for headings.
    fn name(&self) -> &str;
    /// Its version and settings, as far as they are known.
    fn description(&self) -> String;
    /// The text of `tokens` greedy tokens after `prompt`, or `None` if the peer gives no output.
    fn continuation(&mut self, _prompt: &[u32], _tokens: usize, _model: &Model) -> Result<Option<String>> {
        Ok(None)
    }
    /// Warms up. `None` if the peer cannot do this work.
    fn prepare<'a>(&'a mut self, workload: Workload, setting: Setting<'a>) -> Result<Option<Timer<'a>>>;
}
