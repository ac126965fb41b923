//! Turns the sizes that were asked for into workloads that fit the model and its cache.

use anyhow::{Result, ensure};
use rekindle_engine::Model;
use rekindle_kernels::PAGE_TOKENS;

use super::workload::Workload;

const LENGTHS: [usize; 2] = [512, 4096];
const DEPTH: usize = 4096;
const STREAMS: [usize; 7] = [1, 2, 4, 8, 16, 32, 64];
const STREAM_PROMPT: usize = 64;

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Kind {
    Prefill,
    Decode,
    Depth,
    Streams,
    Drafting,
}

/// What to time. A size left empty or `None` has a default, which shrinks to fit; one that is given must fit.
#[derive(Debug, Clone)]
pub struct Plan {
    pub kinds: Vec<Kind>,
    pub lengths: Vec<usize>,
    pub depths: Vec<usize>,
    pub streams: Vec<usize>,
    pub stream_prompt: Option<usize>,
    /// The tokens that each stream generates while it is timed.
    pub tokens: usize,
}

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
            Workload::Prefill { .. } | Workload::Serve { .. } => 0,
        };
        let needed = streams * (cache_pages(workload.pages()) + spare);
        ensure!(
            needed <= pages,
            "{workload} takes {needed} KV pages, but the cache holds {pages}; ask for less, or raise --cache-device"
        );
        Ok(())
    }
}

impl Plan {
    /// In an order that lets each depth reuse what the longest prefill has read.
    pub(super) fn workloads(&self, limits: Limits, over_http: bool) -> Result<Vec<Workload>> {
        let tokens = self.tokens;
        let longest_depth = limits.longest_before(tokens + 2);
        let prompt = self.stream_prompt.unwrap_or(STREAM_PROMPT.min(longest_depth.max(1)));
        let at_depth = |depth| Workload::Decode { streams: 1, depth, tokens };
        let together = |streams| match over_http {
            true => Workload::Serve { streams, prompt, tokens },
            false => Workload::Decode { streams, depth: prompt, tokens },
        };
        let sizes = |kind, asked: &[usize], defaults: Vec<usize>| {
            let mut sizes = if asked.is_empty() { defaults } else { asked.to_vec() };
            sizes.sort_unstable();
            sizes.into_iter().filter(move |_| self.kinds.contains(&kind))
        };

        let lengths = LENGTHS.map(|length| length.min(limits.context - 1)).into();
        // One stream stays even if it does not fit, so that the user hears why.
        let streams =
            STREAMS.into_iter().filter(|&count| count == 1 || limits.check(together(count)).is_ok()).collect();
        let all = (sizes(Kind::Prefill, &self.lengths, lengths).map(|tokens| Workload::Prefill { tokens }))
            .chain(sizes(Kind::Decode, &[], vec![0]).map(at_depth))
            .chain(sizes(Kind::Depth, &self.depths, vec![DEPTH.min(longest_depth)]).map(at_depth))
            .chain(sizes(Kind::Streams, &self.streams, streams).map(together));
        let mut workloads = Vec::new();
        for workload in all {
            limits.check(workload)?;
            if !workloads.contains(&workload) {
                workloads.push(workload);
            }
        }
        Ok(workloads)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn defaults() -> Plan {
        let kinds = vec![Kind::Prefill, Kind::Decode, Kind::Depth, Kind::Streams];
        Plan { kinds, lengths: vec![], depths: vec![], streams: vec![], stream_prompt: None, tokens: 32 }
    }

    fn names(plan: &Plan, context: usize, pages: usize) -> Result<Vec<String>> {
        let limits =
            Limits { context: context.min(pages * PAGE_TOKENS), pages, sequences: 64, cache_pages: &|pages| pages };
        Ok(plan.workloads(limits, false)?.iter().map(Workload::to_string).collect())
    }

    #[test]
    fn defaults_are_whole_when_they_fit() {
        let names = names(&defaults(), 8192, 1000).unwrap();
        assert_eq!(names[..5], ["prefill 512", "prefill 4096", "decode", "decode at depth 4096", "decode at depth 64"]);
        assert_eq!(names.last().unwrap(), "64 streams at depth 64");
    }

    #[test]
    fn defaults_shrink_to_the_context_and_the_cache() {
        assert_eq!(
            names(&defaults(), 256, 7).unwrap(),
            ["prefill 255", "decode", "decode at depth 222", "decode at depth 64", "2 streams at depth 64"]
        );
        for (context, pages) in (40..700).step_by(7).flat_map(|context| (2..14).map(move |pages| (context, pages))) {
            names(&defaults(), context, pages).unwrap_or_else(|error| panic!("{context}, {pages}: {error}"));
        }
    }

    #[test]
    fn sizes_that_were_asked_for_must_fit() {
        let refusal = |plan| names(&plan, 256, 100).unwrap_err().to_string();
        assert!(refusal(Plan { lengths: vec![256], ..defaults() }).contains("257 tokens, but the context holds 256"));
        assert!(refusal(Plan { streams: vec![65], ..defaults() }).contains("the 64 that this device runs"));
        assert!(refusal(Plan { streams: vec![34], ..defaults() }).contains("102 KV pages, but the cache holds 100"));
    }
}
