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
    let short = Requests::new(engine.model(), prompts, tokens)?;
    let after_prefixes = short.after_shared_prefixes(engine.model())?;
    let all_requests = [short, after_prefixes];
    let has_drafter = asked.draft.uses_model(checkpoint);
    let conditions =
        conditions::all(engine.model(), options, &asked, has_drafter, method::cpu_threads(options)?, &all_requests);

    let (mut baselines, mut outcomes) = ([None, None], Vec::<Outcome>::new());
    for condition in &conditions {
        let (requests, baseline) =
            (&all_requests[condition.prompts as usize], &mut baselines[condition.prompts as usize]);
        let mut attempts = condition.options.iter();
        let outcome = loop {
            if let Some(options) = attempts.next() {
                drop(engine);
                if matches!(condition.arrival, Arrival::AfterRestart) {
                    complete_all(&Engine::load(checkpoint, options)?, requests.documents())?;
                }
                engine = Engine::load(checkpoint, options)?;
            }
            let outcome = compare(&engine, condition, requests, baseline).with_context(|| condition.name.clone())?;
            let Outcome { name, hardware, counters, differences, .. } = &outcome;
            let earlier = Vec::from_iter(outcomes.iter().map(|earlier| (earlier.hardware.as_str(), earlier.counters)));
            if !differences.is_empty() || condition.evidence.holds(condition.sharing, hardware, *counters, &earlier) {
                break outcome;
            }
            ensure!(attempts.len() > 0, "the condition \"{name}\" did not come about: {counters:?}");
        };
        outcomes.push(outcome);
    }
    let [short, after_prefixes] = &all_requests;
    let lengths = Vec::from_iter(short.prompts.iter().map(|prompt| prompt.tokens.len()));
    Ok(report::report(subject, &lengths, after_prefixes.prompts[0].document, tokens, &outcomes))
}

/// Runs all requests under a condition. The first outputs become the `baseline`.
fn compare(
    engine: &Engine,
    condition: &Condition,
    requests: &Requests,
    baseline: &mut Option<Vec<Output>>,
) -> Result<Outcome> {
    let &Condition { ref name, arrival, sharing, drafting, .. } = condition;
    if matches!(arrival, Arrival::AfterEviction) {
        complete_all(engine, requests.documents())?;
    }
    let (start, before) = (Instant::now(), engine.stats());
    let asked = requests.all(sharing).into_iter().map(|request| Request { drafting, ..request }).collect();
    let outputs = generate(engine, asked, arrival)?;

    let is_baseline = baseline.is_none();
    let pairs = baseline.get_or_insert_with(|| outputs.clone()).iter().zip(&outputs).enumerate();
    let differences: Vec<_> = pairs
        .filter_map(|(index, (expected, output))| Some(Mismatch::new(index, expected.difference(output)?)))
        .collect();
    let (identical, seconds) = (outputs.len() - differences.len(), start.elapsed().as_secs_f64());
    eprintln!("{name}: {identical} of {} replies identical, {seconds:.1} s", outputs.len());
    Ok(Outcome {
        name: name.clone(),
        hardware: engine.model().placement.description.clone(),
        is_baseline,
        identical,
        counters: Counters::between(before, engine.stats()),
        differences,
    })
}

fn generate(engine: &Engine, requests: Vec<Request>, arrival: Arrival) -> Result<Vec<Output>> {
    method::empty_cache(engine)?;
    if matches!(arrival, Arrival::AgainInTurn | Arrival::AgainTogether) {
        complete_all(engine, requests.clone())?;
    }
    if matches!(arrival, Arrival::HalfAgainTogether) {
        let of_even_prompts =
            requests.iter().enumerate().filter(|(index, _)| Requests::identify(*index).0.is_multiple_of(2));
        complete_all(engine, of_even_prompts.map(|(_, request)| request.clone()))?;
    }
    let completions = match arrival {
        Arrival::InTurn | Arrival::AgainInTurn => {
            requests.into_iter().map(|request| engine.submit(request)?.wait()).collect::<Result<_, _>>()?
        }
        _ => complete_all(engine, requests)?,
    };
    Ok(completions.iter().map(|completion| Output::new(&completion.tokens)).collect())
}
