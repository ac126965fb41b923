//! `bench steps`: what one call to the executor costs with 1, 2, 4 and 8 steps of one stream in it.

mod stream;
mod sweep;

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use rekindle_engine::{Draft, Options};
use rekindle_executor::{DraftCapacity, DraftMethod};
use rekindle_models::Checkpoint;
use serde_json::json;
use stream::Stream;
use sweep::{LONGEST, Rounds, STEPS, Sweep};

use crate::http::with;
use crate::method::{self, median};
use crate::report::{Lines, Report, Subject, Table};

/// The tokens that a round verifies, the last known one included.
const VERIFIED: usize = 8;
/// The same for a short draft.
const FEW_VERIFIED: usize = 4;

#[derive(Debug, Clone, Copy)]
pub struct Plan {
    pub depth: usize,
    pub rounds: usize,
    /// For each number of steps in a round.
    pub calls: usize,
}

/// What one timed call does.
#[derive(Clone, Copy)]
enum Call {
    /// So many steps without a return to the host.
    MultiStep(usize),
    /// One ordinary step of so many tokens.
    Step(usize),
}

impl Call {
    /// The steps of a multi-step decode have `rows` rows each. An ordinary step verifies the start of `draft`.
    fn make(self, stream: &mut Stream, rows: usize, draft: &[u32]) -> Result<Vec<u32>> {
        match self {
            Self::MultiStep(steps) => stream.decode(steps, rows),
            Self::Step(tokens) => stream.verify(&draft[..tokens - 1]),
        }
    }
}

pub fn run(checkpoint: &Checkpoint, options: &Options, plan: Plan) -> Result<Report> {
    let options = method::without_lower_tiers(options);
    let mut stream = Stream::load(checkpoint, &Options { draft: Draft::Off, ..options.clone() }, plan.depth)?;
    let placement = stream.placement().clone();
    let subject = Subject::named(checkpoint.name(), &placement.description)
        .placed(checkpoint.storage(placement.format).name, placement.device);
    let expected = stream.decode_singly(LONGEST * VERIFIED)?;
    let check = |tokens: Vec<u32>| {
        ensure!(expected.starts_with(&tokens), "the tokens {tokens:?} are not those of single steps");
        Ok(())
    };

    let multi_steps = || STEPS.into_iter().chain([LONGEST]).map(Call::MultiStep);
    let calls = Vec::from_iter(multi_steps().chain([1, FEW_VERIFIED, VERIFIED].map(Call::Step)));
    let times = interleave(plan, &calls, &mut stream, |call, stream| check(call.make(stream, 1, &expected)?))?;
    let plain = Sweep::new("plain", 1, &times);
    let [decode_ms, verify_few_ms, verify_ms] =
        [3, 2, 1].map(|from_end| median(&times[times.len() - from_end].concat()));

    drop(stream);
    let mut drafter = None;
    if options.draft.uses_model(checkpoint) {
        let mut stream = Stream::load(checkpoint, &options, plan.depth)?;
        let rows = match stream.placement().capacity.drafter.context("the device has no memory left for the drafter")? {
            DraftCapacity { method: DraftMethod::OnePass, depth, .. } => VERIFIED.min(1 + depth),
            // Each token takes a pass, so such drafts are short.
            DraftCapacity { method: DraftMethod::PassPerToken { .. }, .. } => FEW_VERIFIED,
        };
        let times = interleave(plan, &Vec::from_iter(multi_steps()), &mut stream, |call, stream| {
            check(call.make(stream, rows, &expected)?)
        })?;
        drafter = Some(Sweep::new("drafter", rows, &times));
    }

    let Plan { depth, calls, .. } = plan;
    let figures = json!({ "depth": depth, "calls": calls, "drafter": drafter, "decode_1_ms": decode_ms, "verify_4_ms": verify_few_ms, "verify_8_ms": verify_ms });
    let sweeps = || [&plain].into_iter().chain(&drafter);
    let verifying = |(tokens, ms): (usize, f64)| {
        format!("Verifying {tokens} tokens: {ms:.3} ms, or {:.3} steps of {decode_ms:.3}.", ms / decode_ms)
    };
    let mut notes = Vec::from([(FEW_VERIFIED, verify_few_ms), (VERIFIED, verify_ms)].map(verifying));
    notes.extend(sweeps().map(Sweep::note));
    notes.push(format!("Outputs: after {depth} tokens, every call gave the tokens of single steps."));
    let chart = Lines { x_axis: "steps in a call", y_axis: "ms", lines: sweeps().map(Sweep::line).collect() };
    Ok(Report::new(subject, with(&figures, json!(plain)), Table::of(sweeps().flat_map(Sweep::rows)), notes, chart))
}

/// Times each of `calls` in every round, after a warm-up. Odd rounds take them backwards.
fn interleave(
    plan: Plan,
    calls: &[Call],
    stream: &mut Stream,
    make: impl Fn(Call, &mut Stream) -> Result<()>,
) -> Result<Vec<Rounds>> {
    let mut time = |call| {
        stream.rewind()?;
        let start = Instant::now();
        make(call, stream).map(|()| 1e3 * start.elapsed().as_secs_f64())
    };
    calls.repeat(2).into_iter().try_for_each(|call| time(call).map(drop))?;
    let cases = calls.len();
    let mut times = vec![Rounds::new(); cases];
    for round in 0..plan.rounds {
        eprintln!("round {} of {}", round + 1, plan.rounds);
        for case in (0..cases).map(|turn| if round % 2 == 0 { turn } else { cases - 1 - turn }) {
            // The cases beyond the sweep need no percentiles.
            let repetitions = if case < STEPS.len() { plan.calls } else { plan.calls.div_ceil(4) };
            times[case].push((0..repetitions).map(|_| time(calls[case])).collect::<Result<_>>()?);
        }
    }
    Ok(times)
}
