//! Turns the sizes that were asked for into served work that fits the model and the memory.

use anyhow::{Result, ensure};

use super::work::{Case, Clock, FIRST_TOKEN_PROMPTS, Sampler, Work};
use crate::speed::plan::{Defaults, Kind, Plan, rising};

/// The end of a prompt at depth that is new in each run, so that no earlier reply can be drafted.
const NEW_ENDING: usize = 8;

/// What the work must fit into.
#[derive(Clone, Copy)]
pub(super) struct Limits<'a> {
    pub context: usize,
    /// Whether the cache is likely to hold so many streams of so many tokens. Only defaults heed this estimate.
    pub holds: &'a dyn Fn(usize, usize) -> bool,
    /// The most times that each case is run.
    pub runs: usize,
}

/// The work in groups, each of which needs a llama-server of its own layout. None is empty.
///
/// With `streams_over_http`, the bare engine's `streams` are sent to the servers instead.
pub(super) fn groups(
    plan: &Plan,
    streams_over_http: bool,
    defaults: &Defaults,
    limits: Limits,
) -> Result<Vec<Vec<Work>>> {
    let (tokens, context) = (plan.tokens.unwrap_or(defaults.tokens), limits.context);
    let case = |name: String, streams, prompt, clock| Case {
        name,
        streams,
        document: 0,
        shared: false,
        prompt,
        tokens,
        sampler: Sampler::TOP_P,
        clock,
    };
    let alone = |case: Case| Work { name: case.name.clone(), cases: vec![case] };
    // The most tokens, up to `wanted`, that fit one stream beside `others`.
    let longest = |wanted: usize, others: usize| {
        halved_until(wanted.min(context.saturating_sub(others)), |length| (limits.holds)(1, length + others))
    };
    let most = |wanted, length| halved_until(wanted, |streams| (limits.holds)(streams, length));
    let own_prompt = |wanted| plan.stream_prompt.unwrap_or_else(|| longest(wanted, tokens + 2));
    let short_prompt = own_prompt(defaults.short_prompt);

    // First, while the server has met no lengths.
    let mut long = Vec::new();
    let needed = limits.runs * FIRST_TOKEN_PROMPTS;
    let default_length = longest(defaults.first_token.max(2 * needed), 2);
    if let Some(length) = plan.sizes(Kind::FirstToken, &plan.lengths, &[default_length]).pop() {
        let of = |lengths| Case {
            tokens: 0,
            ..case(format!("first token, {lengths} lengths to {length}"), 1, length, Clock::FirstToken)
        };
        let (new, met) = (of("new"), of("met"));
        let there = 2 * (new.mean_prompt() - new.shortest_prompt());
        ensure!(needed <= there, "{} takes {needed} lengths, but has {there}; ask for longer --lengths", new.name);
        long.push(Work { name: format!("first token to {length}"), cases: vec![met, new] });
    }
    for depth in rising(&plan.depths, &[longest(defaults.depth, tokens + 2)]) {
        // As in the bare engine, the first token follows one more than the depth.
        let ending = NEW_ENDING.min(depth);
        let deep =
            |name, streams| Case { document: depth + 1 - ending, ..case(name, streams, ending, Clock::Decoding) };
        if plan.has(Kind::ServedDepth) {
            long.push(alone(deep(format!("served at depth {depth}"), 1)));
        }
        if plan.has(Kind::DeepStreams) {
            let streams = plan.deep_streams.unwrap_or_else(|| most(defaults.deep_streams, depth + tokens + 2));
            long.push(alone(deep(format!("{streams} served at depth {depth}"), streams)));
        }
    }

    let mut short = Vec::new();
    for streams in plan.sizes(Kind::Sampling, &plan.streams, &[most(defaults.sampled_streams, short_prompt + tokens)]) {
        let samplers = [("greedy", Sampler::GREEDY), ("temperature 1", Sampler::DEFAULT), ("top-p", Sampler::TOP_P)];
        let cases = samplers.map(|(name, sampler)| Case {
            sampler,
            ..case(format!("{streams} served, {name}"), streams, short_prompt, Clock::Decoding)
        });
        short.push(Work { name: format!("{streams} served by each sampler"), cases: cases.into() });
    }
    let (prompt, counts) = match streams_over_http {
        true => (own_prompt(defaults.stream_prompt), defaults.streams),
        false => (own_prompt(defaults.client_prompt), &[defaults.clients][..]),
    };
    if streams_over_http || plan.has(Kind::Clients) {
        let fitting = Vec::from_iter(counts.iter().map(|&count| most(count, prompt + tokens)));
        for streams in rising(&plan.streams, &fitting) {
            let name = format!("{streams} stream{} over HTTP", if streams == 1 { "" } else { "s" });
            short.push(alone(case(name, streams, prompt, Clock::Whole)));
        }
    }

    let mut shared = Vec::new();
    // The other half is for the streams' own tokens, in both cases.
    let has_room = |prefix: usize| (limits.holds)(2, prefix);
    let default_prefix = || halved_until(longest(defaults.prefix, short_prompt + tokens + 1), has_room);
    let document = plan.prefix.unwrap_or_else(default_prefix);
    let clients = halved_until(defaults.clients, |streams| (limits.holds)(4 * streams, short_prompt + tokens));
    for streams in plan.sizes(Kind::Prefix, &plan.streams, &[clients]) {
        let without = case(format!("{streams} served, no prefix"), streams, short_prompt, Clock::Whole);
        let with = Case { name: format!("{streams} served on a shared {document}"), document, shared: true, ..without };
        shared.push(Work { name: with.name.clone(), cases: vec![without, with] });
    }

    let groups = Vec::from_iter([long, short, shared].into_iter().filter(|group| !group.is_empty()));
    for case in groups.iter().flatten().flat_map(|work| &work.cases) {
        let (name, length) = (&case.name, case.length());
        ensure!(length <= context, "{name} takes {length} tokens, but the context holds {context}; ask for fewer");
    }
    Ok(groups)
}

/// Halves `size` until it `fits`, or is 1.
fn halved_until(mut size: usize, fits: impl Fn(usize) -> bool) -> usize {
    while size > 1 && !fits(size) {
        size /= 2;
    }
    size.max(1)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::speed::plan::{ON_CPU, ON_GPU};

    /// Each case's name and lengths, for a cache of so many tokens.
    fn rows(plan: Plan, defaults: &Defaults, context: usize, cache: usize) -> Result<Vec<String>> {
        let limits = Limits { context, holds: &|streams, tokens| streams * tokens <= cache, runs: 10 };
        let groups = groups(&Plan { kinds: vec![Kind::Served], ..plan }, false, defaults, limits)?;
        let cases = groups.iter().flatten().flat_map(|work| &work.cases);
        Ok(cases.map(|case| format!("{}: {}", case.name, case.lengths())).collect())
    }

    #[test]
    fn a_large_gpu_gets_the_whole_sizes() {
        assert_eq!(
            rows(Plan::default(), &ON_GPU, 131_072, 300_000).unwrap(),
            [
                "first token, met lengths to 3072: 193–3072 + 1",
                "first token, new lengths to 3072: 193–3072 + 1",
                "served at depth 32768: 32769 + 129",
                "8 served at depth 32768: 32769 + 129",
                "8 served, greedy: 64 + 129",
                "8 served, temperature 1: 64 + 129",
                "8 served, top-p: 64 + 129",
                "32 streams over HTTP: 1024 + 128",
                "32 served, no prefix: 64 + 128",
                "32 served on a shared 16384: 16448 + 128"
            ]
        );
    }

    #[test]
    fn defaults_shrink_to_the_context_and_the_cache() {
        let small_gpu = rows(Plan::default(), &ON_GPU, 131_072, 20_000).unwrap();
        assert_eq!(small_gpu[2..4], ["served at depth 16384: 16385 + 129", "1 served at depth 16384: 16385 + 129"]);
        assert_eq!(small_gpu[7], "16 streams over HTTP: 1024 + 128");
        assert_eq!(small_gpu[9], "16 served on a shared 8192: 8256 + 128");
        for context in (64..5000).step_by(37) {
            rows(Plan::default(), &ON_CPU, context, 6000).unwrap_or_else(|error| panic!("{context}: {error}"));
        }
    }

    #[test]
    fn sizes_that_were_asked_for_must_fit() {
        let refusal = |plan| rows(plan, &ON_CPU, 4096, usize::MAX).unwrap_err().to_string();
        assert!(refusal(Plan { prefix: Some(4090), ..Plan::default() }).contains("4130 tokens, but the context holds"));
        assert!(refusal(Plan { lengths: vec![32], ..Plan::default() }).contains("takes 40 lengths, but has 28"));
    }
}
