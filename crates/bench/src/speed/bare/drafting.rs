//! Replies that quote their prompt and replies that do not, each timed with drafting on and off.

use std::cell::{Cell, OnceCell};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use rekindle_engine::{Device, Drafting, Engine, Model, Request};
use rekindle_models::Conversation;
use serde_json::json;

use crate::method::{self, Output, Schedule, Side, complete_all};
use crate::speed::results::{Comparison, Timed};
use crate::text::{self, PASSAGES};

const PASSAGE_WORDS: usize = 200;
const OPEN_TOKENS: usize = 96;
const TASKS: [&str; 8] = [
    "Write a short story about a lighthouse keeper who finds a message.",
    "Explain to a child why the sky is blue and sunsets are red.",
    "What should someone consider before adopting a dog?",
    "Describe a market in a mountain town at dawn.",
    "How does a bill become a law? Answer in prose.",
    "Argue that cities should plant more trees.",
    "Tell me about the history of the bicycle.",
    "Write a letter that thanks a former teacher.",
];

/// `engine` has the drafter that is to be measured.
pub(super) fn measure(engine: &Engine, schedule: Schedule) -> Result<Vec<Comparison>> {
    let model = engine.model();
    let words: Vec<_> = PASSAGES.split_whitespace().take(PASSAGE_WORDS.min(model.context_length() / 16)).collect();
    let passage = words.join(" ");
    let edit =
        format!("Repeat the following passage exactly, but change the word \"seven\" to \"eight\".\n\n{passage}");
    let copy = Request { max_tokens: Some(text::encode(model, &passage)?.len()), ..asking(model, &edit)? };
    let open_tokens = OPEN_TOKENS.min(model.context_length() / 2);
    let open = |task| Ok(Request { max_tokens: Some(open_tokens), ..asking(model, task)? });
    let open: Vec<_> = TASKS.into_iter().map(open).collect::<Result<_>>()?;

    let cases = [("copy", &[copy][..]), ("open-ended", &open[..1]), ("8 open-ended", &open[..])];
    cases.into_iter().map(|(name, requests)| compare(engine, schedule, name, requests)).collect()
}

fn asking(model: &Model, question: &str) -> Result<Request> {
    let prompt = match model.chat_template() {
        Ok(template) => template
            .encode(&model.tokenizer, &Conversation::new(vec![json!({ "role": "user", "content": question })]))?,
        Err(_) => text::encode(model, &format!("{question}\n\n"))?,
    };
    Ok(Request { ignore_eos: true, logprobs: Some(0), ..Request::new(prompt) })
}

fn compare(engine: &Engine, schedule: Schedule, name: &str, requests: &[Request]) -> Result<Comparison> {
    let (first_outputs, steps) = (OnceCell::<Vec<Output>>::new(), [Cell::new(0), Cell::new(0)]);
    let side = |name, drafting, index: usize| -> Side {
        let (first_outputs, steps) = (&first_outputs, &steps[index]);
        let run = move || {
            let (time, outputs) = run(engine, requests, drafting, steps)?;
            let mut pairs = first_outputs.get_or_init(|| outputs.clone()).iter().zip(&outputs);
            if let Some(difference) = pairs.find_map(|(first, output)| first.difference(output)) {
                bail!("a reply with {name} differs from the first one: {difference}");
            }
            Ok(time)
        };
        (name, Box::new(run))
    };
    let mut sides = vec![side("drafting on", Drafting::Adaptive, 0), side("drafting off", Drafting::Off, 1)];
    if engine.model().placement.device != Device::Cpu {
        // A GPU records a graph for each new shape of step.
        sides.iter_mut().try_for_each(|(_, run)| (0..2).try_for_each(|_| run().map(drop)))?;
    }
    let times = schedule.run(name, sides)?;

    let tokens = first_outputs.get().into_iter().flatten().map(Output::tokens).sum();
    let [on, off] = [0, 1].map(|side| {
        let (p50_ms, p95_ms) = (times[side].p50(), times[side].p95());
        Timed { p50_ms, p95_ms, tokens_per_second: 1e3 * tokens as f64 / p50_ms, steps: steps[side].get() }
    });
    let (name, streams, blocks) = (name.to_owned(), requests.len(), times[0].blocks());
    Ok(Comparison { name, streams, tokens, blocks, on, off, ratio: times[1].over(&times[0]) })
}

/// Times the replies with their prompts cached, and with no earlier reply to draft from.
fn run(
    engine: &Engine,
    requests: &[Request],
    drafting: Drafting,
    steps: &Cell<u64>,
) -> Result<(Duration, Vec<Output>)> {
    let requests = || requests.iter().map(|request| Request { drafting, ..request.clone() });
    method::empty_cache(engine)?;
    complete_all(engine, requests().map(|request| Request { max_tokens: Some(0), ..request }))?;
    let (start, before) = (Instant::now(), engine.stats().steps);
    let completions = complete_all(engine, requests())?;
    let elapsed = start.elapsed();
    steps.set(engine.stats().steps - before);
    Ok((elapsed, completions.iter().map(|completion| Output::new(&completion.tokens)).collect()))
}
