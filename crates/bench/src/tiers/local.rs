//! The benchmark's own servers, each with only the tiers that are asked for, and budgets that fit the plan.

use std::env;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use rekindle_engine::{Engine, Options, SNAPSHOT_INTERVAL, TierOptions};
use rekindle_kernels::PAGE_TOKENS;
use rekindle_kernels::state::{MAX_STATE_CHUNK, StateLayout};
use rekindle_models::Checkpoint;

use super::plan::{Mode, Plan};
use super::probe::{Probe, Prompt, Sample};
use crate::http::{Client, Loopback};
use crate::process::ScratchFolder;
use crate::server_process::ServerProcess;

/// Covers the warm-up of a small model, and whatever a tier keeps besides pages.
const SPARE_BYTES: usize = 32 << 20;
/// A sequence's recurrent state, and the snapshots near the end of its prompt and reply.
const END_STATES: usize = 4;

/// What the engines of one run have in common.
pub(super) struct Site<'a> {
    checkpoint: &'a Checkpoint,
    /// With a budget for every tier.
    options: Options,
    model_arguments: &'a [String],
    reply_tokens: usize,
    /// The disk tier's folder, which goes with the site.
    _folder: Option<ScratchFolder>,
}

/// An engine and its server.
pub(super) struct Local {
    pub probe: Probe,
    _server: Loopback,
    pub engine: Engine,
}

impl<'a> Site<'a> {
    /// Budgets that `options` leave open are no larger than needed, so that two engines fit one device.
    pub fn new(
        checkpoint: &'a Checkpoint,
        options: &Options,
        model_arguments: &'a [String],
        plan: &Plan,
    ) -> Result<Self> {
        let (spec, format) = (checkpoint.spec(), options.format.unwrap_or(checkpoint.stored_format()));
        let groups = spec.kv_groups();
        let page_bytes: usize = groups.iter().map(|group| PAGE_TOKENS * group.shape.token_bytes(format)).sum();
        // The host tier gives window layers a small part of its budget, which must still hold their window.
        let window_pages =
            groups.iter().filter_map(|group| group.window).max().map_or(0, |window| 4 * (window / PAGE_TOKENS + 5));
        let state_page =
            spec.recurrent_shape().map(|shape| StateLayout::new(shape, format, MAX_STATE_CHUNK).page_bytes());
        let state_bytes = state_page.unwrap_or(0) * (spec.recurrent_layer_count() + 1);
        let bytes =
            |pages: usize| pages * page_bytes + (pages * PAGE_TOKENS / SNAPSHOT_INTERVAL + END_STATES) * state_bytes;
        // A back end may pad its pages.
        let budget = |bytes: usize| bytes / 4 * 5 + SPARE_BYTES;
        let lengths = plan.lengths_within(spec.context_length)?;
        let sizes = || lengths.iter().map(|length| bytes((length + plan.tokens).div_ceil(PAGE_TOKENS) + 2));
        // The device and the host hold one prompt at a time. The disk holds all of them until the restart.
        let one_prompt = budget(sizes().max().unwrap_or(0));
        let all_prompts = budget(plan.prompts_per_length() * sizes().sum::<usize>()) as u64;

        // Snapshots get half of the host tier, whatever their size.
        let host_copies = if state_page.is_some() { 3 } else { 1 };
        let mut options = options.clone();
        options.cache_bytes.get_or_insert(one_prompt);
        options.tiers.host_bytes.get_or_insert(host_copies * one_prompt + window_pages * page_bytes);
        options.tiers.always_load = true;
        let disk_bytes = *options.tiers.disk_bytes.get_or_insert(all_prompts);
        let mut folder = None;
        if plan.has(Mode::Disk) {
            let parent = options.tiers.directory.take().context("this user has no cache folder; give --cache-dir")?;
            options.tiers.directory = Some(folder.insert(scratch_folder(&parent, disk_bytes)?).path().into());
        }
        Ok(Self { checkpoint, options, model_arguments, reply_tokens: plan.tokens, _folder: folder })
    }

    pub fn start(&self, lower_tiers: &[Mode]) -> Result<Local> {
        let names: String = lower_tiers.iter().map(|tier| format!(", {tier}")).collect();
        eprintln!("loading {} with the tiers: device{names}", self.checkpoint.name());
        let engine = Engine::load(self.checkpoint, &self.with_only(lower_tiers))?;
        let server = Loopback::start(&engine)?;
        let probe = Probe::new(Client::connect(&server.endpoint)?, self.reply_tokens)?;
        Ok(Local { probe, _server: server, engine })
    }

    /// The first request to a new process that has no other lower tier than `tier`.
    pub fn after_restart(&self, tier: Mode, prompt: &Prompt) -> Result<Sample> {
        let folder = ScratchFolder::new("rekindle-tiers-", &env::temp_dir())?;
        let server = ServerProcess::rekindle(folder.path(), self.model_arguments, &self.with_only(&[tier]))?;
        let sample = Probe::new(server.client.clone(), self.reply_tokens)?.sample(prompt, tier)?;
        Ok(Sample { start_s: Some(server.start_time.as_secs_f64()), ..sample })
    }

    fn with_only(&self, lower_tiers: &[Mode]) -> Options {
        let (all, has) = (self.options.tiers.clone(), |tier| lower_tiers.contains(&tier));
        let tiers = TierOptions {
            host_bytes: if has(Mode::Host) { all.host_bytes } else { Some(0) },
            disk_bytes: if has(Mode::Disk) { all.disk_bytes } else { Some(0) },
            remote: all.remote.filter(|_| has(Mode::Remote)),
            ..all
        };
        Options { tiers, ..self.options.clone() }
    }
}

/// A new folder for a disk tier of so many `bytes`.
fn scratch_folder(parent: &Path, bytes: u64) -> Result<ScratchFolder> {
    let folder = ScratchFolder::beside_cache(parent)?;
    let (needed, free) = (ByteSize(bytes), ByteSize(fs4::available_space(folder.path())?));
    ensure!(
        needed <= free,
        "the disk tier needs {needed}, but {} has {free} free; ask for fewer --lengths or --prompts, or give another --cache-dir",
        parent.display()
    );
    eprintln!("the disk tier takes up to {needed} in {} until the run ends", folder.path().display());
    Ok(folder)
}
