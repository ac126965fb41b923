//! The work that is sent over HTTP to a `rekindle serve` as users run it, and to the peers' servers.

mod plan;
mod prompts;
mod request;
mod runner;
mod slots;
mod work;

use std::env;
use std::path::Path;

use anyhow::{Result, ensure};
use plan::Limits;
use prompts::Prompts;
use rekindle_engine::{Options, PAGE_TOKENS, TierOptions, Verify};
use rekindle_models::Tokenizer;
use reqwest::Method;
use runner::{Role, Runner, Target};
use serde_json::json;
use slots::Slots;
use work::{Case, Clock, Work};

use super::journal::Journal;
use super::llama::LlamaProgram;
use super::machine::Machine;
use super::plan::Defaults;
use super::results::{Against, Measured, Server};
use super::{Kind, Setup, agreement};
use crate::http::{self, Client};
use crate::method::{self, Ratio, Side, Times};
use crate::process::ScratchFolder;
use crate::server_process::ServerProcess;
use crate::status::Status;

const LLAMA_SERVER: &str = "llama-server";
/// A stream's recurrent state, and the snapshots that it resumes from.
const STATES_OF_A_STREAM: usize = 3;

pub(super) struct Session<'a> {
    setup: &'a Setup<'a>,
    machine: &'a Machine,
    /// Rekindle's.
    options: Options,
    groups: Vec<Vec<Work>>,
    tokenizer: Tokenizer,
    prompts: Prompts,
    llama_server: Option<LlamaProgram>,
    running_server: Option<Client>,
}

impl<'a> Session<'a> {
    /// `None` if no served work was asked for.
    pub fn plan(setup: &'a Setup<'a>, machine: &'a Machine) -> Result<Option<Self>> {
        let Setup { checkpoint, options, plan, schedule, peers, .. } = *setup;
        let (spec, format) = (checkpoint.spec(), options.format.unwrap_or(checkpoint.stored_format()));
        let state_values =
            spec.recurrent_shape().map_or(0, |shape| shape.matrix_values() * spec.recurrent_layer_count());
        let engines = 1 + usize::from(peers.llama_server.is_some());
        let cache_bytes = options.cache_bytes.unwrap_or(machine.kv_bytes_each(engines));
        let holds = |streams: usize, tokens: usize| {
            // A stream's last page is not full, and that of its previous reply is still cached.
            let kv_bytes = method::kv_bytes(&spec.kv_groups(), format, options.kv, tokens + 2 * PAGE_TOKENS);
            streams * (kv_bytes + STATES_OF_A_STREAM * state_values * size_of::<f32>()) <= cache_bytes
        };
        let limits = Limits { context: spec.context_length, holds: &holds, runs: schedule.runs() };
        let streams_over_http = peers.running_server.is_some() && plan.has(Kind::Streams);
        let groups = plan::groups(plan, streams_over_http, Defaults::of(machine), limits)?;
        if groups.is_empty() {
            return Ok(None);
        }

        let tokenizer = checkpoint.tokenizer()?;
        Ok(Some(Self {
            setup,
            machine,
            options: if engines > 1 { machine.beside_peer(options)? } else { options.clone() },
            groups,
            prompts: Prompts::new(&tokenizer, spec.vocab_size)?,
            tokenizer,
            llama_server: peers.llama_server.as_ref().map(|program| program.configured(machine)).transpose()?,
            running_server: peers.running_server.as_ref().map(Client::connect).transpose()?,
        }))
    }

    pub fn measure(&self, journal: &mut Journal) -> Result<()> {
        let folder = match &self.options.tiers.directory {
            Some(cache) => ScratchFolder::beside_cache(cache)?,
            None => ScratchFolder::new("rekindle-speed-", &env::temp_dir())?,
        };
        let server = self.start_rekindle(folder.path(), journal)?;
        let ours =
            Target { name: "Rekindle", client: &server.client, role: Role::Rekindle, process: Some(&server.child) };
        let running = self.running_server.as_ref().and_then(|client| {
            let name = client.model.owned_by.as_deref().unwrap_or("peer");
            let agreed_tokens = journal.attempt(name, agreement::of_servers(ours.client, client, &self.tokenizer))?;
            journal.introduce(name, agreed_tokens);
            journal.describe(name, client.describe());
            Some(Target { name, client, role: Role::Other, process: None })
        });

        for works in &self.groups {
            // This waits for the earlier work's writes to the lower tiers, which would otherwise slow this work.
            http::read(http::send(ours.client.request(Method::POST, "/reset_prefix_cache"))?)?;
            let slots = Slots::for_all(works);
            let started = self.llama_server.as_ref().and_then(|program| {
                let outcome = self.start_llama_server(program, slots, ours.client, folder.path(), journal);
                journal.attempt(LLAMA_SERVER, outcome)
            });
            let role = Role::LlamaServer { slot_folder: folder.path() };
            let started = started.as_ref().map(|server| Target {
                name: LLAMA_SERVER,
                client: &server.client,
                role,
                process: Some(&server.child),
            });
            let peers = Vec::from_iter(started.into_iter().chain(running));
            for work in works {
                let outcome = self.measure_work(work, ours, &peers, journal);
                let rows = journal.attempt(&work.name, outcome);
                journal.record(rows.unwrap_or_default());
            }
        }
        Ok(())
    }

    fn start_rekindle(&self, folder: &Path, journal: &mut Journal) -> Result<ServerProcess> {
        eprintln!("starting rekindle serve");
        // The user's own disk tier and remote store would fill with test prompts.
        let tiers = TierOptions { directory: None, remote: None, ..self.options.tiers.clone() };
        // Then a request's fields are all that decides how it is sampled.
        let arguments = [self.setup.model_arguments, &["--generation-config=none".into()]].concat();
        let server = ServerProcess::rekindle(folder, &arguments, &Options { tiers, ..self.options.clone() })?;
        let Status { tiers, .. } = http::answer(server.client.request(Method::GET, "/status"))?;
        let tiers = tiers.into_iter().map(|status| status.tier).collect();
        journal.results.server = Some(Server { start_seconds: server.start_time.as_secs_f64(), tiers });
        Ok(server)
    }

    fn start_llama_server(
        &self,
        program: &LlamaProgram,
        slots: Slots,
        ours: &Client,
        folder: &Path,
        journal: &mut Journal,
    ) -> Result<ServerProcess> {
        // Its cache in host memory copies a slot's KV out before each new prompt, and empties idle slots.
        let program = program.with_defaults([(&["--cache-ram", "-cram"][..], "0".into())]);
        let buffers = if slots.unified { "--kv-unified" } else { "--no-kv-unified" };
        let layout = format!("-np {} -c {} {buffers}", slots.count, slots.context);
        eprintln!("starting llama-server {layout}");
        let mut command = program.command();
        command.args(layout.split(' ')).arg("--slot-save-path").arg(folder);
        let server = ServerProcess::start(&mut command, "LLAMA_API_KEY", folder)?;
        if let Some(bytes) = server.client.model.meta.as_ref().and_then(|meta| meta.size) {
            program.check_weights(bytes, self.machine)?;
        }
        match journal.peer(LLAMA_SERVER) {
            Some(known) => known.description += &format!("; then {layout}"),
            None => {
                let agreed_tokens = agreement::of_servers(ours, &server.client, &self.tokenizer)?;
                journal.introduce(LLAMA_SERVER, agreed_tokens);
                journal.describe(LLAMA_SERVER, format!("{}, with {layout}", program.settings.join(" ")));
            }
        }
        Ok(server)
    }

    /// One row for each case.
    fn measure_work(
        &self,
        work: &Work,
        ours: Target,
        peers: &[Target],
        journal: &mut Journal,
    ) -> Result<Vec<Measured>> {
        eprintln!("{}: warming up", work.name);
        let mut runners = vec![Runner::prepare(ours, work, &self.prompts, self.machine.is_gpu())?];
        for &peer in peers {
            let prepared = Runner::prepare(peer, work, &self.prompts, self.machine.is_gpu());
            runners.extend(journal.attempt(format_args!("{} on {}", work.name, peer.name), prepared));
        }
        let (schedule, repetitions) = (self.setup.schedule, self.setup.schedule.repetitions);
        let sides = runners
            .iter_mut()
            .map(|runner| -> Side { (runner.target.name, Box::new(move || runner.run(repetitions))) });
        schedule.run(&work.name, sides.collect())?;
        // Under the other rule, a seed's tokens depend on what was drafted.
        if self.options.verify == Verify::Exact {
            journal.results.replies_checked += runners[0].check_alone()?;
        }

        let mut rows: Vec<Measured> = Vec::new();
        for (index, case) in work.cases.iter().enumerate() {
            let mut row = row(case, index, &runners, repetitions)?;
            row.against = match rows.first() {
                Some(first) => {
                    Some(Against { name: first.name.clone(), paired: true, ratio: first.times[0].over(&row.times[0]) })
                }
                None => against_bare_engine(case, &row, &journal.results.measured),
            };
            rows.push(row);
        }
        Ok(rows)
    }
}

/// The row of the case that has this `index` in its work.
fn row(case: &Case, index: usize, runners: &[Runner], repetitions: usize) -> Result<Measured> {
    let times = |runner: &Runner| {
        let (name, ms) = (runner.target.name, runner.records[index].ms.clone());
        ensure!(ms.iter().all(|&ms| ms > 0.0), "{name} sent all tokens of a reply at once; ask for more --tokens");
        Ok(Times { name: name.into(), ms, repetitions })
    };
    let timed = runners.iter().filter(|runner| !runner.records[index].ms.is_empty());
    let (ours, times) = (&runners[0].records[index], timed.map(times).collect::<Result<_>>()?);
    let generated = ours.ms.len() * case.streams * case.reply();
    let caveat = |runner: &Runner| {
        let as_replies = case.shared && matches!(runner.target.role, Role::LlamaServer { .. });
        let what = match runner.records[index].missed_cache {
            true => "computed tokens again that it had been given before",
            false if as_replies => "gave as many replies to one prompt, since only those share its KV",
            false => return None,
        };
        Some(format!("{} {what}", runner.target.name))
    };
    Ok(Measured {
        lengths: Some(case.lengths()),
        drafted_share: (case.clock != Clock::FirstToken).then(|| ours.drafted_tokens / generated as f64),
        caveats: runners.iter().filter_map(caveat).collect(),
        ..Measured::new(case.name.clone(), json!(case), case.counted_tokens(), times)
    })
}

/// If the bare engine has decoded as many streams at the same depth.
fn against_bare_engine(case: &Case, served: &Measured, earlier: &[Measured]) -> Option<Against> {
    let depth = case.document + case.prompt - 1;
    let same = json!({ "work": "decode", "streams": case.streams, "depth": depth, "tokens": case.tokens });
    let bare = earlier.iter().find(|row| case.clock == Clock::Decoding && row.sizes == same)?;
    let ratio = Ratio { ratio: bare.times[0].p50() / served.times[0].p50(), interval: None };
    Some(Against { name: bare.name.clone(), paired: false, ratio })
}
