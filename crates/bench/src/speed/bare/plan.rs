//! Turns the sizes that were asked for into workloads that fit the model and its cache.

use anyhow::{Result, ensure};
use rekindle_engine::Model;
use rekindle_kernels::PAGE_TOKENS;

use super::workload::Workload;
use crate::speed::Peers;
use crate::speed::plan::{Defaults, Kind, Plan, rising};

/// What a workload must fit into.
#[derive(Clone, Copy)]
pub(super) struct Limits<'a> {
    context: usize,
    pages: usize,
    sequences: usize,
    /// How many of the cache's pages a sequence of so many pages takes, with those of its window layers.
    cache_pages: &'a dyn Fn(usize) -> usize,
}

impl<'a> Limits<'a> {
    pub fn of(model: &Model, cache_pages: &'a dyn Fn(usize) -> usize) -> Self {
        let capacity = model.placement.capacity;
        Self { context: model.context_length(), pages: capacity.pages, sequences: capacity.sequences, cache_pages }
    }

    /// The longest prompt that fits with `reply` more tokens, and with the pages that decoding needs to spare.
    fn longest_before(self, reply: usize) -> usize {
        let spare = reply.div_ceil(PAGE_TOKENS) + 1;
        self.context.min(self.pages.saturating_sub(spare) * PAGE_TOKENS).saturating_sub(reply)
    }

    fn check(self, workload: Workload) -> Result<()> {
        let Self { context, pages, sequences, cache_pages } = self;
        let ((prompt, reply), streams) = (workload.lengths(), workload.streams());
        let tokens = prompt + reply;
        ensure!(tokens <= context, "{workload} takes {tokens} tokens, but the context holds {context}; ask for fewer");
        ensure!(
            streams <= sequences,
            "{workload} exceeds the {sequences} that this device runs at once; ask for fewer"
        );
        let spare = match workload {
            // The previous repetition's reply stays cached, and must not push a prompt out.
            Workload::Decode { depth, .. } => cache_pages(workload.pages() - depth / PAGE_TOKENS),
            Workload::Prefill { .. } => 0,
        };
        let needed = streams * (cache_pages(workload.pages()) + spare);
        ensure!(
            needed <= pages,
            "{workload} takes {needed} KV pages, but the cache holds {pages}; ask for less, or raise --cache-device"
        );
        Ok(())
    }
}

/// Those of the plan's kinds that are made of workloads.
pub(super) fn kinds(plan: &Plan, peers: &Peers) -> Vec<Kind> {
    let is_wanted = |&kind: &Kind| match kind {
        // A served stream at depth is compared with the bare engine's.
        Kind::Depth => plan.has(kind) || plan.has(Kind::ServedDepth),
        // A running server can be compared only over HTTP.
        Kind::Streams => plan.has(kind) && peers.running_server.is_none(),
        _ => plan.has(kind),
    };
    [Kind::Prefill, Kind::Decode, Kind::Depth, Kind::Streams].into_iter().filter(is_wanted).collect()
}

/// In an order that lets each depth reuse what the longest prefill has read.
pub(super) fn workloads(plan: &Plan, kinds: &[Kind], defaults: &Defaults, limits: Limits) -> Result<Vec<Workload>> {
    let tokens = plan.tokens.unwrap_or(defaults.tokens);
    let longest_depth = limits.longest_before(tokens + 2);
    let prompt = plan.stream_prompt.unwrap_or(defaults.stream_prompt.min(longest_depth.max(1)));
    let at_depth = |depth| Workload::Decode { streams: 1, depth, tokens };
    let together = |streams| Workload::Decode { streams, depth: prompt, tokens };
    let sizes = |kind, asked: &[usize], defaults: &[usize]| {
        rising(asked, defaults).into_iter().filter(move |_| kinds.contains(&kind))
    };

    let lengths = defaults.lengths.map(|length| length.min(limits.context - 1));
    let mut streams = defaults.streams.to_vec();
    streams.retain(|&count| limits.check(together(count)).is_ok());
    if streams.is_empty() {
        // If not even this fits, the user hears why.
        streams.push(1);
    }
    let all = (sizes(Kind::Prefill, &plan.lengths, &lengths).map(|tokens| Workload::Prefill { tokens }))
        .chain(sizes(Kind::Decode, &[], &[0]).map(at_depth))
        .chain(sizes(Kind::Depth, &plan.depths, &[defaults.depth.min(longest_depth)]).map(at_depth))
        .chain(sizes(Kind::Streams, &plan.streams, &streams).map(together));
    let mut workloads = Vec::new();
    for workload in all {
        limits.check(workload)?;
        if !workloads.contains(&workload) {
            workloads.push(workload);
        }
    }
    Ok(workloads)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::speed::plan::ON_CPU;

    fn names(plan: &Plan, context: usize, pages: usize) -> Result<Vec<String>> {
        let limits =
            Limits { context: context.min(pages * PAGE_TOKENS), pages, sequences: 64, cache_pages: &|pages| pages };
        let kinds = [Kind::Prefill, Kind::Decode, Kind::Depth, Kind::Streams];
        Ok(workloads(plan, &kinds, &ON_CPU, limits)?.iter().map(Workload::to_string).collect())
    }

    #[test]
    fn defaults_are_whole_when_they_fit() {
        let names = names(&Plan::default(), 8192, 1000).unwrap();
        assert_eq!(names[..5], ["prefill 512", "prefill 4096", "decode", "decode at depth 4096", "decode at depth 64"]);
        assert_eq!(names.last().unwrap(), "64 streams at depth 64");
    }

    #[test]
    fn defaults_shrink_to_the_context_and_the_cache() {
        assert_eq!(
            names(&Plan::default(), 256, 7).unwrap(),
            ["prefill 255", "decode", "decode at depth 222", "decode at depth 64", "2 streams at depth 64"]
        );
        for (context, pages) in (40..700).step_by(7).flat_map(|context| (2..14).map(move |pages| (context, pages))) {
            names(&Plan::default(), context, pages).unwrap_or_else(|error| panic!("{context}, {pages}: {error}"));
        }
    }

    #[test]
    fn sizes_that_were_asked_for_must_fit() {
        let refusal = |plan| names(&plan, 256, 100).unwrap_err().to_string();
        assert!(
            refusal(Plan { lengths: vec![256], ..Plan::default() }).contains("257 tokens, but the context holds 256")
        );
        assert!(refusal(Plan { streams: vec![65], ..Plan::default() }).contains("the 64 that this device runs"));
        assert!(
            refusal(Plan { streams: vec![34], ..Plan::default() }).contains("102 KV pages, but the cache holds 100")
        );
    }
}
