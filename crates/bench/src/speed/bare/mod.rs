//! The work that is timed inside this process: greedy, with no lower tiers, and with no drafts unless they are the subject.

mod cost;
mod drafting;
mod ours;
mod peer;
mod plan;
mod workload;

use std::collections::BTreeSet;
use std::time::Instant;

use anyhow::{Result, ensure};
use cost::CostModel;
use ours::Ours;
use peer::{Peer, Setting};
use plan::Limits;
use rekindle_engine::{Draft, Engine, Options};
use serde_json::json;
use workload::Workload;

use super::journal::Journal;
use super::machine::Machine;
use super::plan::Defaults;
use super::results::{ExpertsRead, Load, Measured, Memory};
use super::{Kind, Setup, agreement};
use crate::method::{self, PeakMemory};
use crate::text::Passages;

pub(super) fn measure(setup: &Setup, machine: &Machine, journal: &mut Journal) -> Result<()> {
    let Setup { checkpoint, plan, peers, .. } = *setup;
    let mut with_drafts = method::without_lower_tiers(setup.options);
    let mut engine = None;
    if !plan::kinds(plan, peers).is_empty() {
        if !peers.llama_benches.is_empty() {
            with_drafts = machine.beside_peer(&with_drafts)?;
        }
        // A drafter model adds to the work of requests that do not draft, too. Suffix drafts need no second load.
        let has_drafter = with_drafts.draft.uses_model(checkpoint);
        let draft = if has_drafter { Draft::Off } else { with_drafts.draft.clone() };
        let loaded = measure_workloads(setup, &Options { draft, ..with_drafts.clone() }, machine, journal)?;
        engine = Some(loaded).filter(|_| !has_drafter);
    }
    if plan.has(Kind::Drafting) && with_drafts.draft != Draft::Off {
        let engine = engine.map_or_else(|| Engine::load(checkpoint, &with_drafts), Ok)?;
        journal.results.drafting =
            journal.attempt("drafting", drafting::measure(&engine, setup.schedule)).unwrap_or_default();
        journal.keep();
    }
    Ok(())
}

/// Returns the engine that it loaded for them.
fn measure_workloads(setup: &Setup, options: &Options, machine: &Machine, journal: &mut Journal) -> Result<Engine> {
    // The peers come first, so that they neither slow the load nor find the device's memory taken by the KV cache.
    let mut peers = peer::connect(setup.peers, machine)?;
    let names = BTreeSet::from_iter(peers.iter().map(|peer| peer.name()));
    ensure!(names.len() == peers.len(), "two peers have the same name; compare with one of them at a time");
    eprintln!("loading {}", setup.checkpoint.name());
    let start = Instant::now();
    let engine = Engine::load(setup.checkpoint, options)?;
    journal.results.load = Some(Load { seconds: start.elapsed().as_secs_f64() });
    let (model, mut peak) = (engine.model(), PeakMemory::default());
    let peak_of_load = peak.bytes();

    let cache_pages = |pages| model.placement.layout.bytes_for(pages).div_ceil(model.placement.layout.page_bytes());
    let kinds = plan::kinds(setup.plan, setup.peers);
    let workloads = plan::workloads(setup.plan, &kinds, Defaults::of(machine), Limits::of(model, &cache_pages))?;
    // Streams with the same prompt would choose the same experts, and so read fewer than real ones do.
    let has_experts = model.spec.expert_layers().next().is_some();
    let passages = if has_experts { Passages::new(model)?.with_many_starts() } else { Passages::new(model)? };
    peers.retain_mut(|peer| {
        let agreed_tokens = agreement::of_engine(&engine, |prompt, tokens| peer.continuation(prompt, tokens, model));
        journal.attempt(peer.name(), agreed_tokens).map(|agreed| journal.introduce(peer.name(), agreed)).is_some()
    });

    peak.leaving_out(|| journal.results.ceilings.get_or_insert_default().measure(&engine))?;
    let mut ours = Ours::new(&engine, &passages);
    let setting = Setting { model, machine, schedule: setup.schedule };
    for &workload in &workloads {
        let outcome = measure_workload(workload, &engine, &mut ours, &mut peers, setting, journal);
        peers.iter().for_each(|peer| journal.describe(peer.name(), peer.description()));
        let measured = journal.attempt(workload, outcome);
        journal.results.replies_checked = ours.replies_checked;
        journal.record(measured);
    }
    peak.leaving_out(|| journal.results.ceilings.get_or_insert_default().measure(&engine))?;

    let pages_in_use =
        workloads.iter().map(|workload| workload.streams() * cache_pages(workload.pages())).max().unwrap_or(0);
    journal.results.memory = Some(Memory::new(model, peak.bytes(), peak_of_load, pages_in_use, ours.pages_touched));
    Ok(engine)
}

fn measure_workload(
    workload: Workload,
    engine: &Engine,
    ours: &mut Ours,
    peers: &mut [Box<dyn Peer>],
    setting: Setting,
    journal: &mut Journal,
) -> Result<Measured> {
    eprintln!("{workload}: warming up");
    let names = Vec::from_iter(peers.iter().map(|peer| peer.name().to_owned()));
    let mut sides = vec![("Rekindle", ours.prepare(workload)?)];
    for (peer, name) in peers.iter_mut().zip(&names) {
        let timer = journal.attempt(format_args!("{workload} on {name}"), peer.prepare(workload, setting));
        sides.extend(timer.flatten().map(|timer| (name.as_str(), timer)));
    }
    let (experts_before, steps_before) = (engine.experts_read()?, engine.stats().steps);
    let times = setting.schedule.run(&workload.to_string(), sides)?;
    let (experts, steps) = (engine.experts_read()? - experts_before, engine.stats().steps - steps_before);
    let experts_read = ExpertsRead::new(setting.model, experts, steps);
    let cost = Some(CostModel::of(setting.model).cost(workload, experts_read));
    Ok(Measured {
        cost,
        experts_read,
        ..Measured::new(workload.to_string(), json!(workload), workload.tokens(), times)
    })
}
