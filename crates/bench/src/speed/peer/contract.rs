//! What every peer does.

use anyhow::Result;
use rekindle_engine::Model;

use crate::method::{Schedule, Timer};
use crate::speed::workload::Workload;
use crate::text::Passages;

/// What a peer may need to know to do the same work in the same way.
#[derive(Clone, Copy)]
pub struct Setting<'a> {
    pub model: &'a Model,
    pub passages: &'a Passages,
    pub threads: usize,
    pub schedule: Schedule,
}

pub trait Peer {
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
