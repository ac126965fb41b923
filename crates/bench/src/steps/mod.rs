//! `bench steps`: what one call to the executor costs with 1, 2, 4 and 8 steps of one stream in it.

mod report;
mod stream;

use std::time::Instant;

use anyhow::{Result, ensure};
use rekindle_engine::{Device, Draft, Options};
use rekindle_models::Checkpoint;
pub use report::Results;
use report::{Sweep, Times};
use stream::Stream;

use crate::method::{self, percentile};
use crate::report::Subject;

const STEPS: [usize; 4] = [1, 2, 4, 8];
/// The tokens that a round verifies, the last known one included.
const VERIFIED: usize = 8;
/// The steps of a call in which the device hardly waits, so that their mean stands for one step's time on it.
const LONGEST: usize = 16;

#[derive(Debug, Clone, Copy)]
pub struct Plan {
    pub depth: usize,
    pub rounds: usize,
    /// For each number of steps in a round.
    pub calls: usize,
}

pub fn run(checkpoint: &Checkpoint, options: &Options, plan: Plan) -> Result<Results> {
    let options = method::without_lower_tiers(options);
    let mut stream = Stream::load(checkpoint, &Options { draft: Draft::Off, ..options.clone() }, plan.depth)?;
    let placement = stream.placement().clone();
    let on_gpu = placement.device != Device::Cpu;
    let subject = Subject {
        weights: Some(checkpoint.storage(placement.format).name),
        device: Some(placement.device.to_string()),
        ..Subject::named(checkpoint.name(), &placement.description)
    };
    let expected = stream.decode_singly(LONGEST * VERIFIED)?;
    let check = |tokens: Vec<u32>| {
        ensure!(expected.starts_with(&tokens), "the tokens {tokens:?} are not those of single steps");
        Ok(())
    };

    let steps = |case: usize| STEPS.get(case).copied().unwrap_or(LONGEST);
    // After the sweep and the longest call come ordinary steps of one token and of several.
    let times = interleave(plan, STEPS.len() + 3, |case| match case.checked_sub(STEPS.len() + 1) {
        None => check(stream.decode(steps(case), 1)?),
        Some(ordinary) => check(stream.verify(&expected[..[0, VERIFIED - 1][ordinary]])?),
    })?;
    let plain = Sweep::new(1, &times, on_gpu);
    let ordinary_ms = [1, 2].map(|extra| percentile(&times[STEPS.len() + extra].concat(), 50.0));

    drop(stream);
    let mut drafter = None;
    if matches!(options.draft, Draft::Model(_)) {
        let mut stream = Stream::load(checkpoint, &options, plan.depth)?;
        let rows = VERIFIED.min(1 + stream.drafted_tokens());
        let times = interleave(plan, STEPS.len() + 1, |case| check(stream.decode(steps(case), rows)?))?;
        drafter = Some(Sweep::new(rows, &times, on_gpu));
    }
    Ok(Results::new(subject, plan, plain, drafter, ordinary_ms))
}

/// Times each of `cases` in every round, after a warm-up. Odd rounds take them backwards.
fn interleave(plan: Plan, cases: usize, mut call: impl FnMut(usize) -> Result<()>) -> Result<Vec<Times>> {
    (0..2 * cases).try_for_each(|case| call(case % cases))?;
    let mut times = vec![Times::new(); cases];
    for round in 0..plan.rounds {
        eprintln!("round {} of {}", round + 1, plan.rounds);
        for case in (0..cases).map(|turn| if round % 2 == 0 { turn } else { cases - 1 - turn }) {
            let time = |_| {
                let start = Instant::now();
                call(case).map(|()| 1e3 * start.elapsed().as_secs_f64())
            };
            // The cases beyond the sweep need no percentiles.
            let calls = if case < STEPS.len() { plan.calls } else { plan.calls.div_ceil(4) };
            times[case].push((0..calls).map(time).collect::<Result<_>>()?);
        }
    }
    Ok(times)
}
