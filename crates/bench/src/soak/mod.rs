//! `bench soak`: many clients on a server whose cache is too small for them, with a `kill -9` and a restart midway.
//!
//! An idle server first answers the `cases`. Each `user` then sends them, among worse things, through the two `life`s
//! of another `server`, and whatever breaks a promise goes into the `findings`. The second life ends with `crowding`.

mod cases;
mod crowding;
mod findings;
mod life;
mod memory;
mod report;
mod server;
mod user;

use std::env;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use cases::Cases;
use findings::Findings;
use life::End;
use rekindle_engine::{Options, PAGE_TOKENS, TierOptions};
use report::Results;
use server::Server;
use user::User;

use crate::process::ScratchFolder;
use crate::report::{Report, Subject};
use crate::server_process::{START_LIMIT, ServerProcess};

/// The device tier holds so many of the longest request. Each lower tier is twice the one above it.
const REQUESTS_THAT_FIT: usize = 4;
const LEAST_PATIENCE: Duration = Duration::from_secs(60);

pub struct Plan {
    /// The options of `rekindle serve` that choose the model and place it.
    pub model_arguments: Vec<String>,
    pub duration: Duration,
    pub clients: usize,
    pub seed: u64,
}

/// A broken promise is a result, which the report's verdict turns into an error.
pub fn run(plan: &Plan) -> Result<Report> {
    let folder = ScratchFolder::new("rekindle-soak-", &env::temp_dir())?;
    eprintln!("asking an idle server");
    let serve = |options: &Options, patience| {
        ServerProcess::rekindle(folder.path(), &plan.model_arguments, options).map(|own| Server::new(own, patience))
    };
    let tiers = TierOptions { host_bytes: Some(0), disk_bytes: Some(0), ..TierOptions::default() };
    let idle = serve(&Options { tiers, ..Options::default() }, START_LIMIT)?;
    let (status, cases) = (idle.status()?, Cases::answered_by(&idle).context("an idle server failed")?);
    drop(idle);

    let state_pages = status.pages.state_bytes.div_ceil(status.pages.bytes_each);
    let pages = REQUESTS_THAT_FIT * (cases.longest.div_ceil(PAGE_TOKENS) + state_pages);
    let bytes = pages * status.pages.bytes_each;
    let (host_bytes, disk_bytes) = (Some(2 * bytes), Some(4 * bytes as u64));
    let tiers = TierOptions { host_bytes, disk_bytes, always_load: true, ..TierOptions::default() };
    let cache = Options { cache_bytes: Some(bytes), tiers, ..Options::default() };
    // A request may have to wait for one of every other client's.
    let patience = LEAST_PATIENCE.max(cases.slowest * 2 * plan.clients as u32);

    let (findings, mut seeds, start) = (Findings::default(), fastrand::Rng::with_seed(plan.seed), Instant::now());
    let mut users = Vec::from_iter((0..plan.clients).map(|_| User::new(&cases, seeds.u64(..))));
    let (mut lives, mut probe_steps) = (Vec::new(), None);
    for end in [End::Killed, End::Drained] {
        let server = serve(&cache, patience)?;
        users.iter().for_each(|user| user.audit(&server, &findings, "contexts found after the kill"));
        let (half, then) = (plan.duration / 2, if end == End::Killed { "kill -9" } else { "the last checks" });
        eprintln!("{} clients on {pages} pages for {half:?}, then {then}", plan.clients);
        lives.push(life::live(&server, &mut users, &findings, half, end));
        if end == End::Drained {
            users.iter().for_each(|user| user.audit(&server, &findings, "contexts found at the end"));
            let crowded = crowding::crowd(&server, &cases, &findings);
            findings.record("crowds that kept nobody out", crowded.map(|steps| probe_steps = Some(steps)));
            findings.record("prompts that fill the cache", life::fill_the_cache(&server));
        }
        findings.record("clean logs", server.check_log());
    }
    let results = Results {
        clients: plan.clients,
        seconds: start.elapsed().as_secs_f64(),
        device_pages: pages,
        patience_seconds: patience.as_secs_f64(),
        tally: findings.tally(),
        probe_steps,
        lives,
    };
    Ok(results.report(Subject::named(&status.model, &status.runs_on)))
}
