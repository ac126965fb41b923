//! `bench exact`: the same requests under every condition that must not change a bit of their replies.

mod conditions;
mod report;
mod requests;

use std::env;
use std::num::NonZeroUsize;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use conditions::{Arrival, Condition, Counters};
use rekindle_engine::{Draft, Engine, Options, Request, Verify};
use rekindle_models::Checkpoint;
use report::{Mismatch, Outcome};
use requests::Requests;

use crate::method::{self, Output, complete_all};
use crate::process::ScratchFolder;
use crate::report::{Report, Subject};

/// Runs each of `prompts` prompts greedily and with a seed, for `tokens` tokens, at least 4. A difference is a result,
/// which the report's verdict turns into an error; a condition that did not come about is an error at once.
pub fn run(checkpoint: &Checkpoint, options: &Options, prompts: usize, tokens: usize) -> Result<Report> {
    let (folder, mut asked) = (ScratchFolder::new("rekindle-exact-", &env::temp_dir())?, options.clone());
    asked.tiers.directory = Some(folder.path().into());
    let (steps, options) = (NonZeroUsize::new(1), method::without_lower_tiers(options));
    let options = &Options { draft: Draft::Off, verify: Verify::Exact, steps, ..options };
    eprintln!("loading {}", checkpoint.name());
    let mut engine = Engine::load(checkpoint, options)?;
    let subject = Subject::new(engine.model());
    let requests = Requests::new(engine.model(), prompts, tokens)?;
    let conditions = conditions::all(engine.model(), options, &asked, method::cpu_threads(options)?, &requests);

    let (mut baseline, mut outcomes) = (None, Vec::<Outcome>::new());
    for Condition { name, options, arrival, sharing, drafting, evidence } in conditions {
        if let Some(options) = options {
            drop(engine);
            if matches!(arrival, Arrival::AfterRestart) {
                complete_all(&Engine::load(checkpoint, &options)?, requests.documents())?;
            }
            engine = Engine::load(checkpoint, &options)?;
        }
        if matches!(arrival, Arrival::AfterEviction) {
            complete_all(&engine, requests.documents())?;
        }
        let (start, before) = (Instant::now(), engine.stats());
        let asked = requests.all(sharing).into_iter().map(|request| Request { drafting, ..request }).collect();
        let outputs = generate(&engine, asked, arrival).with_context(|| name.clone())?;
        let counters = Counters::between(before, engine.stats());
        let hardware = engine.model().placement.description.clone();

        let pairs = baseline.get_or_insert_with(|| outputs.clone()).iter().zip(&outputs).enumerate();
        let differences: Vec<_> = pairs
            .filter_map(|(index, (expected, output))| Some(Mismatch::new(index, expected.difference(output)?)))
            .collect();
        let (identical, seconds) = (outputs.len() - differences.len(), start.elapsed().as_secs_f64());
        eprintln!("{name}: {identical} of {} replies identical, {seconds:.1} s", outputs.len());

        let outcome = Outcome { name, hardware, identical, counters, differences };
        let earlier = outcomes.iter().map(|earlier| (earlier.hardware.as_str(), earlier.counters));
        let happened = evidence.holds(sharing, &outcome.hardware, counters, &earlier.collect::<Vec<_>>());
        ensure!(happened, "the condition \"{}\" did not come about: {counters:?}", outcome.name);
        outcomes.push(outcome);
    }
    let lengths = Vec::from_iter(requests.prompts.iter().map(|prompt| prompt.tokens.len()));
    Ok(report::report(subject, &lengths, tokens, &outcomes))
}

fn generate(engine: &Engine, requests: Vec<Request>, arrival: Arrival) -> Result<Vec<Output>> {
    method::empty_cache(engine)?;
    if matches!(arrival, Arrival::AgainInTurn | Arrival::AgainTogether) {
        complete_all(engine, requests.clone())?;
    }
    let completions = match arrival {
        Arrival::InTurn | Arrival::AgainInTurn => {
            requests.into_iter().map(|request| engine.submit(request)?.wait()).collect::<Result<_, _>>()?
        }
        _ => complete_all(engine, requests)?,
    };
    Ok(completions.iter().map(|completion| Output::new(&completion.tokens)).collect())
}
