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

/// What one timed call does.
#[derive(Clone, Copy)]
enum Call {
    /// So many steps without a return to the host.
    Run(usize),
    /// One ordinary step of so many tokens.
    Step(usize),
}

impl Call {
    /// A run's steps have `rows` rows each. An ordinary step verifies the start of `draft`.
    fn make(self, stream: &mut Stream, rows: usize, draft: &[u32]) -> Result<Vec<u32>> {
        match self {
            Self::Run(steps) => stream.decode(steps, rows),
            Self::Step(tokens) => stream.verify(&draft[..tokens - 1]),
        }
    }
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

    let runs = || STEPS.into_iter().chain([LONGEST]).map(Call::Run);
    let calls = Vec::from_iter(runs().chain([Call::Step(1), Call::Step(VERIFIED)]));
    let times = interleave(plan, &calls, |call| check(call.make(&mut stream, 1, &expected)?))?;
    let plain = Sweep::new(1, &times, on_gpu);
    let ordinary_ms = [2, 1].map(|from_end| percentile(&times[times.len() - from_end].concat(), 50.0));

    drop(stream);
    let mut drafter = None;
    if matches!(options.draft, Draft::Model(_)) {
        let mut stream = Stream::load(checkpoint, &options, plan.depth)?;
        let rows = VERIFIED.min(1 + stream.drafted_tokens());
        let times =
            interleave(plan, &Vec::from_iter(runs()), |call| check(call.make(&mut stream, rows, &expected)?))?;
        drafter = Some(Sweep::new(rows, &times, on_gpu));
    }
    Ok(Results::new(subject, plan, plain, drafter, ordinary_ms))
}

/// Times each of `calls` in every round, after a warm-up. Odd rounds take them backwards.
fn interleave(plan: Plan, calls: &[Call], mut make: impl FnMut(Call) -> Result<()>) -> Result<Vec<Times>> {
    calls.repeat(2).into_iter().try_for_each(&mut make)?;
    let cases = calls.len();
    let mut times = vec![Times::new(); cases];
    for round in 0..plan.rounds {
        eprintln!("round {} of {}", round + 1, plan.rounds);
        for case in (0..cases).map(|turn| if round % 2 == 0 { turn } else { cases - 1 - turn }) {
            let time = |_| {
                let start = Instant::now();
                make(calls[case]).map(|()| 1e3 * start.elapsed().as_secs_f64())
            };
            // The cases beyond the sweep need no percentiles.
            let repetitions = if case < STEPS.len() { plan.calls } else { plan.calls.div_ceil(4) };
            times[case].push((0..repetitions).map(time).collect::<Result<_>>()?);
        }
    }
    Ok(times)
}
