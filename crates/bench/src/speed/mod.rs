//! `bench speed`: prefill and decoding, against the hardware's ceilings and against peers.

mod agreement;
mod completions;
mod cost;
mod drafting;
mod ours;
mod peer;
mod plan;
mod report;
mod workload;

use std::collections::BTreeSet;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use cost::{CostModel, ExpertsRead};
use ours::Ours;
pub use peer::{Flavour, GgufTimer, PeerSource};
use peer::{Peer, Setting};
use plan::Limits;
pub use plan::{Kind, Plan};
use rekindle_engine::{Draft, Engine, Options};
use rekindle_models::Checkpoint;
use report::{Load, Memory, PeerIdentity, Point, Results};
use workload::Workload;

use crate::method::{self, Ceilings, PeakMemory, Schedule, Times};
use crate::report::{Report, Subject};
use crate::text::Passages;

pub fn run(
    checkpoint: &Checkpoint,
    options: &Options,
    plan: &Plan,
    schedule: Schedule,
    sources: &[PeerSource],
) -> Result<Report> {
    let with_drafts = method::without_lower_tiers(options);
    let options = &Options { draft: Draft::Off, ..with_drafts.clone() };
    // The peers come first, so that they neither slow the load nor find the device's memory taken by the KV cache.
    let mut peers = sources.iter().map(PeerSource::connect).collect::<Result<Vec<_>>>()?;
    let names = BTreeSet::from_iter(peers.iter().map(|peer| peer.name()));
    ensure!(names.len() == peers.len(), "two peers have the same name; compare with one of them at a time");
    let threads = method::cpu_threads(options)?;
    eprintln!("loading {}", checkpoint.name());
    let start = Instant::now();
    let engine = Engine::load(checkpoint, options)?;
    let model = engine.model();
    let load = Load { seconds: start.elapsed().as_secs_f64() };
    let mut peak = PeakMemory::default();
    let peak_of_load = peak.bytes();

    let over_http = sources.iter().any(|source| matches!(source, PeerSource::Server(_)));
    let cache_pages = |pages| model.placement.layout.bytes_for(pages).div_ceil(model.placement.layout.page_bytes());
    let workloads = plan.workloads(Limits::of(model, &cache_pages), over_http)?;
    // Streams with the same prompt would choose the same experts, and so read fewer than real ones do.
    let has_experts = model.spec.expert_layers().next().is_some();
    let passages = if has_experts { Passages::new(model)?.with_many_starts() } else { Passages::new(model)? };
    let agreed_tokens =
        peers.iter_mut().map(|peer| agreement::check(&engine, peer.as_mut())).collect::<Result<Vec<_>>>()?;

    let mut ceilings = Ceilings::default();
    peak.leaving_out(|| ceilings.measure(&engine))?;
    let mut ours = Ours::new(&engine, &passages);
    let setting = Setting { model, passages: &passages, threads, schedule };
    let mut measured = Vec::new();
    for &workload in &workloads {
        measured
            .push(measure(workload, &engine, &mut ours, &mut peers, setting).with_context(|| workload.to_string())?);
    }
    peak.leaving_out(|| ceilings.measure(&engine))?;

    let pages_in_use =
        workloads.iter().map(|workload| workload.streams() * cache_pages(workload.pages())).max().unwrap_or(0);
    let identity = |(peer, agreed_tokens): (Box<dyn Peer>, _)| PeerIdentity {
        name: peer.name().into(),
        description: peer.description(),
        agreed_tokens,
    };
    let point = |(&workload, (times, experts)): (&Workload, (Vec<Times>, _))| {
        Point::new(workload, &times, CostModel::of(model).cost(workload, experts), experts, &ceilings)
    };
    let mut results = Results {
        peers: peers.into_iter().zip(agreed_tokens).map(identity).collect(),
        ceilings,
        load,
        memory: Memory::new(model, peak.bytes(), peak_of_load, pages_in_use, ours.pages_touched),
        replies_checked: ours.replies_checked,
        points: workloads.iter().zip(measured).map(point).collect(),
        drafting: Vec::new(),
    };
    let subject = Subject::new(model);
    drop(engine);
    if plan.kinds.contains(&Kind::Drafting) && with_drafts.draft != Draft::Off {
        results.drafting = drafting::measure(&Engine::load(checkpoint, &with_drafts)?, schedule)?;
    }
    Ok(results.report(subject))
}

/// Rekindle's times, and then those of the peers that can do the work, and the experts that Rekindle read.
fn measure(
    workload: Workload,
    engine: &Engine,
    ours: &mut Ours,
    peers: &mut [Box<dyn Peer>],
    setting: Setting,
) -> Result<(Vec<Times>, Option<ExpertsRead>)> {
    eprintln!("{workload}: warming up");
    let names = Vec::from_iter(peers.iter().map(|peer| peer.name().to_owned()));
    let mut sides = vec![("Rekindle", ours.prepare(workload)?)];
    for (peer, name) in peers.iter_mut().zip(&names) {
        sides.extend(peer.prepare(workload, setting)?.map(|timer| (name.as_str(), timer)));
    }
    let (experts_before, steps_before) = (engine.experts_read()?, engine.stats().steps);
    let times = setting.schedule.run(&workload.to_string(), sides)?;
    let (experts, steps) = (engine.experts_read()? - experts_before, engine.stats().steps - steps_before);
    Ok((times, ExpertsRead::new(setting.model, experts, steps)))
}
