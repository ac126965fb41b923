//! `bench batching`: typed decisions in batches of 8 against packed, with every answer checked against the same
//! question asked alone.

mod numerics;
mod peer;
mod report;
mod results;
mod workload;

use std::cell::RefCell;
use std::time::{Duration, Instant};

use anyhow::Result;
use numerics::Numerics;
use peer::Peer;
pub use peer::PeerSource;
use rekindle_decide::{Answer, Decider, EncoderEngine, EncoderStats, Job, QuestionType};
use rekindle_engine::Options;
use rekindle_kernels::Format;
pub use results::Results;
use results::{Memory, Performance, PointResult};
pub use workload::Point;
use workload::{Calls, Workload};

use crate::method::{self, BOOTSTRAP, PeakMemory, Schedule, Side};
use crate::report::Subject;

/// The rows in a batch of Decision-1.0's own runtime.
const SMALL_BATCH: usize = 8;
/// The length of the rows that compare the types of question.
const CHECKED_TOKENS: usize = 256;

pub struct Plan {
    /// With none, those that suit the model.
    pub points: Vec<Point>,
    /// How many questions of each type are checked besides the timed ones.
    pub checked_questions: usize,
    pub schedule: Schedule,
    pub peer: Option<PeerSource>,
}

/// `load` gives the model under these options.
pub fn run(load: impl Fn(&Options) -> Result<Decider>, options: &Options, plan: Plan) -> Result<Results> {
    let options = method::without_lower_tiers(options);
    let decider = load(&options)?;
    let points = if plan.points.is_empty() { Point::defaults(&decider) } else { plan.points };
    let workloads = points.iter().map(|&point| Workload::new(&decider, point)).collect::<Result<Vec<_>>>()?;
    let mut peer = plan.peer.map(|source| Peer::connect(&source, &decider)).transpose()?;

    let (numerics, mut peak) = (RefCell::new(Numerics::default()), PeakMemory::default());
    let matrix_rate = || matrix_rate(&decider, &options);
    let rate_before = peak.leaving_out(matrix_rate)?;
    let mut measured = Vec::new();
    for workload in &workloads {
        measured.push(measure(&decider, workload, plan.schedule, peer.as_mut(), &numerics)?);
    }
    let flops_per_second = rate_before.max(peak.leaving_out(matrix_rate)?);
    measured
        .iter_mut()
        .for_each(|result| result.judge(&subject(&decider), decider.encoder().is_some(), flops_per_second));
    let device_bytes = decider.encoder().and_then(|encoder| encoder.placement().device_bytes);
    let memory = Memory { peak_resident_bytes: peak.bytes(), device_bytes };

    let mut numerics = numerics.into_inner();
    let against_f32 = check_types(&decider, &options, plan.checked_questions, &mut numerics)?;
    Ok(Results {
        subject: subject(&decider),
        complete_input_tokens: decider.context_length(),
        peer: peer.map(|peer| peer.description()),
        performance: Performance { bootstrap: BOOTSTRAP, numerics, points: measured },
        against_f32,
        flops_per_second,
        memory,
    })
}

fn subject(decider: &Decider) -> Subject {
    let chat = decider.engine().map(|engine| Subject::new(engine.model()));
    let placement = decider.encoder().map(EncoderEngine::placement);
    chat.unwrap_or_else(|| Subject {
        weights: placement.map(|placement| placement.format.to_string()),
        device: placement.map(|placement| placement.device.to_string()),
        ..Subject::named(decider.name(), decider.runs_on())
    })
}

/// The device's ceiling, in operations a second.
fn matrix_rate(decider: &Decider, options: &Options) -> Result<f64> {
    let chat = decider.engine().map(|engine| engine.model().placement.format);
    let format = chat.or(decider.encoder().map(|encoder| encoder.placement().format)).expect("it is one of the two");
    Ok(rekindle_executor::measure_ceilings(options, format)?.matrix_rate)
}

/// The arithmetic of an encoder's rows.
fn flops(decider: &Decider, jobs: &[Job]) -> Option<f64> {
    let config = &decider.encoder()?.model().config;
    Some(jobs.iter().flat_map(Job::prompts).map(|row| 2.0 * config.multiplications(row.tokens.len()) as f64).sum())
}

fn measure(
    decider: &Decider,
    workload: &Workload,
    schedule: Schedule,
    mut peer: Option<&mut Peer>,
    numerics: &RefCell<Numerics>,
) -> Result<PointResult> {
    let point = workload.point;
    eprintln!("{point}: asking each question alone");
    let alone = workload.in_calls_of(1).run(decider)?;
    let modes = [workload.in_calls_of(SMALL_BATCH), workload.in_calls_of(usize::MAX)];
    // A GPU makes its plans on meeting a shape, and its graph the second time. On a CPU, asking alone was the warm-up.
    if subject(decider).device.as_deref() != Some("cpu") {
        modes.iter().cycle().take(2 * modes.len()).try_for_each(|calls| calls.run(decider).map(drop))?;
    }
    let peer_error = peer.as_mut().map(|peer| peer.warm_up(decider, workload, &alone)).transpose()?.flatten();

    let counters = [(); 2].map(|()| RefCell::new(Vec::new()));
    let timed = |calls: &Calls, counters: &RefCell<Vec<[EncoderStats; 2]>>| -> Result<Duration> {
        let stats = || decider.encoder().map(EncoderEngine::stats);
        let (before, start) = (stats(), Instant::now());
        let answers = calls.run(decider)?;
        let time = start.elapsed();
        counters.borrow_mut().extend(before.zip(stats()).map(<[_; 2]>::from));
        numerics.borrow_mut().compare(point.kind, &answers, &alone);
        Ok(time)
    };
    let ours = ["batches of 8", "packed"].into_iter().zip(&modes).zip(&counters);
    let ours = ours.map(|((name, calls), counters)| Side { name, run: Box::new(move || timed(calls, counters)) });
    let peer = peer.map(RefCell::new);
    let mut sides: Vec<Side> = ours.chain(peer.iter().flat_map(|peer| Peer::sides(peer, decider, workload))).collect();
    let timings = schedule.run(&point.to_string(), &mut sides)?;
    let names: Vec<String> = sides.iter().map(|side| side.name.to_owned()).collect();
    drop(sides);

    let jobs = workload.jobs(decider, "")?;
    let tokens = jobs.iter().map(Job::input_tokens).sum();
    let mut result =
        PointResult::new(point, tokens, flops(decider, &jobs), &timings, counters.map(RefCell::into_inner));
    result.compare_with_peer(&timings, &names, peer_error);
    Ok(result)
}

/// Asks questions of every type alone and packed. For an encoder in 16 bits, it also compares them with f32's answers.
fn check_types(decider: &Decider, options: &Options, questions: usize, all: &mut Numerics) -> Result<Option<Numerics>> {
    if questions == 0 {
        return Ok(None);
    }
    eprintln!("checking {questions} questions of each type");
    let rounded = decider.encoder().filter(|encoder| encoder.placement().format != Format::F32);
    let in_f32 = Options { format: Some(Format::F32), ..options.clone() };
    let exact = rounded.map(|encoder| EncoderEngine::load(encoder.model().clone(), &in_f32)).transpose()?;
    let mut exact = exact.map(|encoder| (Decider::from(encoder), Numerics::default()));
    for kind in QuestionType::ALL {
        let tokens = CHECKED_TOKENS.min(decider.context_length());
        let workload = Workload::new(decider, Point { kind, tokens, questions, states: 1 })?;
        let packed = workload.in_calls_of(usize::MAX);
        let answers: Vec<Answer> = packed.run(decider)?;
        all.compare(kind, &answers, &workload.in_calls_of(1).run(decider)?);
        if let Some((exact, numerics)) = &mut exact {
            numerics.compare(kind, &answers, &packed.run(exact)?);
        }
    }
    Ok(exact.map(|(_, numerics)| numerics))
}
