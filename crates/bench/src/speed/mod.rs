//! `bench speed`: the bare engine and the server, against the hardware's ceilings and against peers.

mod agreement;
mod bare;
mod chart;
mod journal;
mod llama;
mod machine;
mod plan;
mod report;
mod results;
mod served;

use anyhow::Result;
use journal::Journal;
pub use llama::{Flavour, LlamaProgram};
use machine::Machine;
pub use plan::{Kind, Plan};
use rekindle_engine::Options;
use rekindle_models::Checkpoint;

use crate::http::Endpoint;
use crate::method::Schedule;
use crate::process::CommandLine;
use crate::report::{Report, Subject};

pub struct Setup<'a> {
    pub checkpoint: &'a Checkpoint,
    pub options: &'a Options,
    /// The options of `rekindle serve` that choose the same model and place it in the same way.
    pub model_arguments: &'a [String],
    pub plan: &'a Plan,
    pub schedule: Schedule,
    pub peers: &'a Peers,
}

/// The other engines that Rekindle is timed against. The first two kinds do the bare work, and the others the served.
pub struct Peers {
    pub llama_benches: Vec<LlamaProgram>,
    pub command: Option<CommandLine>,
    pub llama_server: Option<LlamaProgram>,
    pub running_server: Option<Endpoint>,
}

/// `keep` gets a report of all that has been measured so far, after each workload.
///
/// Work that fails, like a peer that fails, is left out and the run goes on. The report's verdict names the failure.
pub fn run(setup: &Setup, keep: &dyn Fn(&Report)) -> Result<Report> {
    let machine = Machine::find(setup.checkpoint, setup.options)?;
    let subject = Subject::named(setup.checkpoint.name(), &machine.description);
    let mut journal = Journal::new(subject.placed(&machine.weights.name, machine.device), keep);
    // Planned first, so that a wrong size or peer costs no time.
    let served = served::Session::plan(setup, &machine)?;
    // One after the other, since a device may not hold the model once more.
    bare::measure(setup, &machine, &mut journal)?;
    if let Some(session) = served {
        let outcome = session.measure(&mut journal);
        journal.attempt("the served work", outcome);
    }
    journal.finish()
}
