//! `bench speed`: prefill and decoding, against the hardware's ceilings and against peers.

mod agreement;
mod completions;
mod drafting;
mod goals;
mod ours;
mod peer;
mod plan;
mod report;
mod results;
mod workload;

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use ours::Ours;
pub use peer::{GgufTimer, PeerSource};
use peer::{Peer, Setting};
use plan::Room;
pub use plan::{Kind, Plan};
use rekindle_engine::{Draft, Engine, Options};
use rekindle_models::Checkpoint;
pub use results::Results;
use results::{Load, Measured, Memory, PeerIdentity, Point};
use workload::Workload;

use crate::method::{self, BOOTSTRAP, Ceilings, PeakMemory, Schedule, Side};
use crate::report::Subject;
use crate::text::Passages;

/// Does a workload once, checks it, and returns its time.
type Timer<'a> = Box<dyn FnMut() -> Result<Duration> + 'a>;

pub fn run(
    checkpoint: &Checkpoint,
    options: &Options,
    plan: &Plan,
    schedule: Schedule,
    sources: &[PeerSource],
) -> Result<Results> {
    let options = method::without_lower_tiers(options);
    let mut results =
        without_drafting(checkpoint, &Options { draft: Draft::Off, ..options.clone() }, plan, schedule, sources)?;
    if plan.kinds.contains(&Kind::Drafting) && options.draft != Draft::Off {
        results.drafting = drafting::measure(&Engine::load(checkpoint, &options)?, schedule)?;
    }
    Ok(results)
}

fn without_drafting(
    checkpoint: &Checkpoint,
    options: &Options,
    plan: &Plan,
    schedule: Schedule,
    sources: &[PeerSource],
) -> Result<Results> {
    // The peers come first, so that they neither slow the load nor find the device's memory taken by the KV cache.
    let mut peers = sources.iter().map(PeerSource::connect).collect::<Result<Vec<_>>>()?;
    let names = BTreeSet::from_iter(peers.iter().map(|peer| peer.name()));
    ensure!(names.len() == peers.len(), "two peers have the same name; compare with one of them at a time");
    let threads = method::cpu_threads(options)?;
    eprintln!("loading {}", checkpoint.name());
    let start = Instant::now();
    let engine = Engine::load(checkpoint, options)?;
    let model = engine.model();
    let load = Load::new(model, start.elapsed());
    let mut peak = PeakMemory::default();
    let peak_of_load = peak.bytes();

    let over_http = sources.iter().any(|source| matches!(source, PeerSource::Server(_)));
    let workloads = plan.workloads(Room::of(model), over_http)?;
    let passages = Passages::new(model)?;
    let agreed_tokens =
        peers.iter_mut().map(|peer| agreement::check(&engine, peer.as_mut())).collect::<Result<Vec<_>>>()?;

    let mut ceilings = Ceilings::default();
    peak.leaving_out(|| ceilings.measure(&engine))?;
    let mut ours = Ours::new(&engine, &passages);
    let setting = Setting { model, passages: &passages, threads, schedule };
    let mut measured = Vec::new();
    for &workload in &workloads {
        measured.push(measure(workload, &mut ours, &mut peers, setting).with_context(|| workload.to_string())?);
    }
    peak.leaving_out(|| ceilings.measure(&engine))?;

    let pages_in_use = workloads.iter().map(|workload| workload.pages()).max().unwrap_or(0);
    Ok(Results {
        subject: Subject::new(model),
        peers: peers
            .iter()
            .zip(agreed_tokens)
            .map(|(peer, agreed_tokens)| PeerIdentity {
                name: peer.name().into(),
                description: peer.description(),
                agreed_tokens,
            })
            .collect(),
        bootstrap: BOOTSTRAP,
        ceilings,
        load,
        memory: Memory::new(model, peak.bytes(), peak_of_load, pages_in_use, ours.pages_touched),
        replies_checked: ours.replies_checked,
        points: measured.into_iter().map(|measured| Point::new(measured, model, &ceilings)).collect(),
        drafting: Vec::new(),
    })
}

fn measure(workload: Workload, ours: &mut Ours, peers: &mut [Box<dyn Peer>], setting: Setting) -> Result<Measured> {
    eprintln!("{workload}: warming up");
    let names = Vec::from_iter(peers.iter().map(|peer| peer.name().to_owned()));
    let mut sides = vec![Side { name: "Rekindle", run: ours.prepare(workload)? }];
    for (peer, name) in peers.iter_mut().zip(&names) {
        sides.extend(peer.prepare(workload, setting)?.map(|run| Side { name, run }));
    }
    let timings = setting.schedule.run(&workload.to_string(), &mut sides)?;
    Ok(Measured { workload, timings, peers: sides[1..].iter().map(|side| side.name.to_owned()).collect() })
}
