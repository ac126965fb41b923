//! The conditions, and what shows that each came about.

use std::num::NonZeroUsize;

use rekindle_engine::{Device, Draft, Drafting, Model, Options, Stats, Tier, TierOptions};
use serde::Serialize;

use super::requests::{Requests, Sharing};

/// Chunks that end inside tiles and pages. The last stands in if the baseline has one of the others.
const CHUNKS: [usize; 3] = [7, 50, 23];
/// So short that some prompts are still being read while other requests decode.
const MIXED_CHUNK: usize = 40;

pub(super) struct Condition {
    pub name: String,
    /// Loads the model anew with each of these in turn, until the condition comes about. With none, the engine of the
    /// condition before stays.
    pub options: Vec<Options>,
    pub prompts: Prompts,
    pub arrival: Arrival,
    pub sharing: Sharing,
    pub drafting: Drafting,
    pub evidence: Evidence,
}

/// The first condition with each kind of prompts is the baseline for the later ones.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Prompts {
    Short,
    AfterSharedPrefixes,
}

#[derive(Debug, Clone, Copy)]
pub(super) enum Arrival {
    InTurn,
    Together,
    /// Once all of them have run before, so that there are replies to draft from.
    AgainInTurn,
    AgainTogether,
    /// Together, once those of every other prompt have run before. These draft while the others are still being read.
    HalfAgainTogether,
    /// Together, once their documents have been read and the device tier has been emptied.
    AfterEviction,
    /// Together, at a newly loaded engine, once another has read their documents.
    AfterRestart,
}

/// What must be seen, besides cached tokens if there is sharing and none if there is not.
#[derive(Debug, Clone, Copy)]
pub(super) enum Evidence {
    /// Every token took a step of its own.
    Alone,
    /// There were fewer steps than in the baseline.
    Batched,
    /// Steps had several requests, which found at least so many tokens cached.
    SharedBatches(u64),
    /// The steps number otherwise than in the first batched run.
    OtherChunks,
    /// The back end describes itself otherwise than in any earlier run.
    OtherThreads,
    Preempted,
    /// This tier supplied at least so many tokens.
    Served(Tier, usize),
    /// Some steps did not wait for the host.
    LaterSteps,
    Accepted,
    /// A model need not be good for its drafts to be verified.
    ModelDrafts,
    /// Some of its rounds did not wait for the host.
    LaterRounds,
}

#[derive(Debug, Clone, Copy, Default, Serialize)]
pub(super) struct Counters {
    pub steps: u64,
    pub prompt_tokens: u64,
    pub cached_tokens: u64,
    pub host_tokens: usize,
    pub disk_tokens: usize,
    pub remote_tokens: usize,
    pub generated_tokens: u64,
    pub preemptions: u64,
    pub later_steps: u64,
    pub model_drafts: u64,
    pub accepted_tokens: u64,
}

impl Counters {
    pub fn between(before: Stats, after: Stats) -> Self {
        Self {
            steps: after.steps - before.steps,
            prompt_tokens: after.prompt_tokens - before.prompt_tokens,
            cached_tokens: (after.cached_tokens.total() - before.cached_tokens.total()) as u64,
            host_tokens: after.cached_tokens.host - before.cached_tokens.host,
            disk_tokens: after.cached_tokens.disk - before.cached_tokens.disk,
            remote_tokens: after.cached_tokens.remote - before.cached_tokens.remote,
            generated_tokens: after.generated_tokens - before.generated_tokens,
            preemptions: after.preemptions - before.preemptions,
            later_steps: after.later_steps - before.later_steps,
            model_drafts: after.drafts.from_model - before.drafts.from_model,
            accepted_tokens: after.drafts.accepted_tokens() - before.drafts.accepted_tokens(),
        }
    }
}

/// The baseline comes first, and the plain batched run second. `base` runs single steps, and drafts nothing. `asked`
/// has the drafts and the lower tiers that are to be checked, and `has_drafter` says whether a model makes those drafts.
pub(super) fn all(
    model: &Model,
    base: &Options,
    asked: &Options,
    has_drafter: bool,
    threads: usize,
    [requests, after_prefixes]: &[Requests; 2],
) -> Vec<Condition> {
    let draft = &asked.draft;
    let placement = &model.placement;
    // `Auto` could fall back to another device, whose bits differ.
    let base = &Options { device: placement.device, ..base.clone() };
    let plain = |name: &str, arrival, sharing, evidence| Condition {
        name: name.into(),
        options: Vec::new(),
        prompts: Prompts::Short,
        arrival,
        sharing,
        drafting: Drafting::Off,
        evidence,
    };
    let reloaded = |name: String, options: Options, evidence| Condition {
        options: vec![options],
        ..plain(&name, Arrival::Together, Sharing::Cold, evidence)
    };
    let mut conditions = vec![
        plain("alone, cold", Arrival::InTurn, Sharing::Cold, Evidence::Alone),
        plain("batched", Arrival::Together, Sharing::Cold, Evidence::Batched),
        plain("cached", Arrival::InTurn, Sharing::Cached, Evidence::Alone),
        plain("batched and cached", Arrival::Together, Sharing::Cached, Evidence::Batched),
    ];
    for chunk in CHUNKS.into_iter().filter(|&chunk| chunk != placement.capacity.chunk).take(2) {
        let options = Options { chunk: NonZeroUsize::new(chunk), ..base.clone() };
        conditions.push(reloaded(format!("chunks of {chunk}"), options, Evidence::OtherChunks));
    }
    if placement.device == Device::Cpu {
        for count in if threads == 1 { [2, 3] } else { [threads / 2, threads + 1] } {
            let options = Options { threads: NonZeroUsize::new(count), ..base.clone() };
            let name = format!("{count} thread{}", if count == 1 { "" } else { "s" });
            conditions.push(reloaded(name, options, Evidence::OtherThreads));
        }
    }
    let options =
        requests.cramped_caches(model).map(|bytes| Options { cache_bytes: Some(bytes), ..base.clone() }).collect();
    conditions.push(Condition { options, ..plain("preempted", Arrival::Together, Sharing::Cold, Evidence::Preempted) });
    let options = Options { steps: NonZeroUsize::new(8), ..base.clone() };
    conditions.push(reloaded("8 steps a call".into(), options, Evidence::LaterSteps));

    // A tier keeps an index beside its pages, and may divide its budget unevenly between the groups.
    let groups = &placement.layout.groups;
    let page_bytes = groups.iter().map(|group| group.page_bytes).sum::<usize>() + placement.layout.state_bytes();
    let budget = 2 * groups.len() * requests.pages() * page_bytes;
    let no_tiers = TierOptions { always_load: true, ..TierOptions::default() };
    let host = TierOptions { host_bytes: Some(budget), ..no_tiers.clone() };
    let disk =
        TierOptions { disk_bytes: Some(budget as u64), directory: asked.tiers.directory.clone(), ..no_tiers.clone() };
    let mut lower_tiers = vec![
        ("from the host tier", Tier::Host, host, Arrival::AfterEviction),
        ("from disk, restarted", Tier::Disk, disk, Arrival::AfterRestart),
    ];
    if asked.tiers.remote.is_some() {
        let remote = TierOptions { remote: asked.tiers.remote.clone(), ..no_tiers };
        lower_tiers.push(("from remote, restarted", Tier::Remote, remote, Arrival::AfterRestart));
    }
    for (name, tier, tiers, arrival) in lower_tiers {
        let evidence = Evidence::Served(tier, requests.prompts[0].document);
        let condition = reloaded(name.into(), Options { tiers, ..base.clone() }, evidence);
        conditions.push(Condition { arrival, sharing: Sharing::Cached, ..condition });
    }

    let shared = |name: &str, options: Options, arrival, evidence| Condition {
        prompts: Prompts::AfterSharedPrefixes,
        arrival,
        sharing: Sharing::Cached,
        ..reloaded(format!("shared prefixes, {name}"), options, evidence)
    };
    let batches = Evidence::SharedBatches(after_prefixes.prompts[0].document as u64);
    conditions.push(shared("alone", base.clone(), Arrival::InTurn, Evidence::Alone));
    conditions.push(Condition { options: Vec::new(), ..shared("batched", base.clone(), Arrival::Together, batches) });
    if *draft != Draft::Off {
        let options = Options { draft: draft.clone(), chunk: NonZeroUsize::new(MIXED_CHUNK), ..base.clone() };
        let mixed = shared("with prefills and drafts", options, Arrival::HalfAgainTogether, Evidence::Accepted);
        conditions.push(Condition { drafting: Drafting::AllSuffix, ..mixed });
    }

    let drafts = |source: &str, drafting, evidence, [alone, together]: [Arrival; 2]| {
        let first = reloaded(format!("{source} drafts"), Options { draft: draft.clone(), ..base.clone() }, evidence);
        let batched = plain(&format!("{source} drafts, batched"), together, Sharing::Cold, evidence);
        [Condition { arrival: alone, drafting, ..first }, Condition { drafting, ..batched }]
    };
    if *draft != Draft::Off {
        let again = [Arrival::AgainInTurn, Arrival::AgainTogether];
        conditions.extend(drafts("suffix", Drafting::AllSuffix, Evidence::Accepted, again));
    }
    if has_drafter {
        let once = [Arrival::InTurn, Arrival::Together];
        conditions.extend(drafts("model", Drafting::AllModel, Evidence::ModelDrafts, once));
    }
    if has_drafter && requests.tokens > 4 {
        let options = Options { draft: draft.clone(), steps: NonZeroUsize::new(8), ..base.clone() };
        let rounds = reloaded("model drafts, 8 rounds a call".into(), options, Evidence::LaterRounds);
        conditions.push(Condition { arrival: Arrival::InTurn, drafting: Drafting::AllModel, ..rounds });
    }
    conditions
}

impl Evidence {
    /// `earlier` has the hardware and the counters of the conditions before this one.
    pub fn holds(self, sharing: Sharing, hardware: &str, seen: Counters, earlier: &[(&str, Counters)]) -> bool {
        let shared_as_meant =
            (seen.cached_tokens > 0) == (sharing == Sharing::Cached) || matches!(self, Self::Accepted);
        shared_as_meant
            && match self {
                Self::Alone => seen.steps >= seen.generated_tokens && seen.preemptions == 0,
                Self::Batched => seen.steps < earlier[0].1.steps,
                Self::SharedBatches(tokens) => seen.steps < seen.generated_tokens && seen.cached_tokens >= tokens,
                Self::OtherChunks => seen.steps != earlier[1].1.steps,
                Self::OtherThreads => earlier.iter().all(|&(other, _)| other != hardware),
                Self::Preempted => seen.preemptions > 0,
                Self::Served(Tier::Host, tokens) => seen.host_tokens >= tokens,
                Self::Served(Tier::Disk, tokens) => seen.disk_tokens >= tokens,
                Self::Served(_, tokens) => seen.remote_tokens >= tokens,
                Self::LaterSteps => seen.later_steps > 0,
                Self::Accepted => seen.accepted_tokens > 0,
                Self::ModelDrafts => seen.model_drafts > 0,
                Self::LaterRounds => seen.model_drafts > seen.later_steps && seen.later_steps > 0,
            }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_run_that_repeats_the_plain_batched_one_shows_no_other_condition() {
        let alone = Counters { steps: 80, prompt_tokens: 500, generated_tokens: 80, ..Counters::default() };
        let batched = Counters { steps: 12, ..alone };
        let holds =
            |evidence: Evidence, sharing, seen| evidence.holds(sharing, "a", seen, &[("a", alone), ("a", batched)]);
        assert!(holds(Evidence::Batched, Sharing::Cold, batched));
        for evidence in [Evidence::Alone, Evidence::OtherChunks, Evidence::OtherThreads, Evidence::Preempted] {
            assert!(!holds(evidence, Sharing::Cold, batched), "{evidence:?}");
        }
        assert!(!holds(Evidence::Batched, Sharing::Cached, batched));
        assert!(!holds(Evidence::Batched, Sharing::Cold, Counters { cached_tokens: 1, ..batched }));
        assert!(!holds(Evidence::Batched, Sharing::Cold, alone));
    }
}
