//! `bench tiers`: the time to the first token with the prompt in each cache tier, which the server's counters verify.

mod counters;
mod local;
mod plan;
mod probe;
mod report;
mod trials;

use anyhow::Result;
use local::Site;
pub use plan::{Mode, Plan};
use probe::Probe;
use rekindle_engine::{Device, Options};
use rekindle_models::Checkpoint;
use report::Setup;
use trials::Readers;

use crate::http::{Client, Endpoint};
use crate::method::{Ceilings, PeakMemory};
use crate::report::{Report, Subject};

/// An engine in this process writes all the plan's tiers, and serves from the host and the device. The disk and the
/// remote store each serve a newly started `rekindle serve`, which `model_arguments` give the same model.
pub fn run(checkpoint: &Checkpoint, options: &Options, model_arguments: &[String], plan: &Plan) -> Result<Report> {
    let (site, lower) = (Site::new(checkpoint, options, model_arguments, plan)?, plan.lower_tiers());
    let keeper = site.start(&lower)?;
    let without_tiers = (plan.has(Mode::ColdNoTiers) && !lower.is_empty()).then(|| site.start(&[])).transpose()?;
    let readers = Readers {
        plan,
        keeper: &keeper.probe,
        settle: &|| Ok(keeper.engine.flush()?),
        next_tier: plan.has(Mode::Host).then_some(Mode::Host),
        without_tiers: without_tiers.as_ref().map(|local| &local.probe),
    };
    let mut trials = readers.read()?;

    let model = keeper.engine.model();
    let (subject, on_cpu) = (Subject::new(model), model.placement.device == Device::Cpu);
    let state_bytes = model.placement.layout.state_bytes();
    let kv = Some((model.kv_groups.clone(), model.placement.format, model.placement.kv));
    let (mut peak, mut ceilings) = (PeakMemory::default(), Ceilings::default());
    if !on_cpu {
        peak.leaving_out(|| ceilings.measure(&keeper.engine))?;
    }
    drop((keeper, without_tiers));

    for &tier in lower.iter().filter(|&&tier| tier != Mode::Host) {
        trials.iter_mut().try_for_each(|trials| trials.restore(&site, tier))?;
    }
    let copy_rate = ceilings.host_to_device_bytes_per_second;
    let setup = Setup { promises_exact: true, kv, state_bytes, copy_rate, peak_bytes: peak.bytes() };
    Ok(report::report(subject, plan, setup, &trials))
}

/// Measures a running server. Only its nearest lower tier can be made to serve, so the plan has at most one.
pub fn run_against(endpoint: &Endpoint, plan: &Plan) -> Result<Report> {
    let probe = Probe::new(Client::connect(endpoint)?, plan.tokens)?;
    let next_tier = plan.lower_tiers().first().copied();
    let trials = Readers { plan, keeper: &probe, settle: &|| Ok(()), next_tier, without_tiers: None }.read()?;
    let model = &probe.client.model;
    let subject = Subject::named(&model.id, &format!("the server at {}", probe.client.address()));
    let setup = Setup { promises_exact: model.owned_by.as_deref() == Some("rekindle"), ..Setup::default() };
    Ok(report::report(subject, plan, setup, &trials))
}
