//! `bench batching`: typed decisions in batches of 8 against packed, with every answer checked against the same
//! question asked alone.

mod numerics;
mod peer;
mod report;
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
use report::{Clock, Measured, Results};
pub use workload::Point;
use workload::{Calls, Workload};

use crate::method::{self, PeakMemory, Schedule, Side, Times};
use crate::report::{Report, Subject};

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
pub fn run(load: impl Fn(&Options) -> Result<Decider>, options: &Options, plan: Plan) -> Result<Report> {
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
    let peak_bytes = peak.bytes();

    let mut against_alone = numerics.into_inner();
    let against_f32 = check_types(&decider, &options, plan.checked_questions, &mut against_alone)?;
    let results = Results {
        context_length: decider.context_length(),
        peer: peer.map(|peer| peer.description()),
        points: measured,
        against_alone,
        against_f32,
        flops_per_second,
        peak_bytes,
        device_bytes: decider.encoder().and_then(|encoder| encoder.placement().device_bytes),
    };
    Ok(results.report(subject(&decider)))
}

fn subject(decider: &Decider) -> Subject {
    match decider.encoder().map(EncoderEngine::placement) {
        Some(placement) => Subject::named(decider.name(), decider.runs_on()).placed(placement.format, placement.device),
        None => Subject::new(decider.engine().expect("it is a chat model if it is no encoder").model()),
    }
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
) -> Result<Measured> {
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
    let ours = ours.map(|((name, calls), counters)| -> Side { (name, Box::new(move || timed(calls, counters))) });
    let peer = peer.map(RefCell::new);
    let sides = ours.chain(peer.iter().flat_map(|peer| Peer::sides(peer, decider, workload)));
    let mut times = schedule.run(&point.to_string(), sides.collect())?;

    let fastest_peer = times.drain(modes.len()..).min_by(|a, b| a.p50().total_cmp(&b.p50()));
    let inner_clock = |clock: fn(&EncoderStats) -> Duration| {
        let [in_eights, packed] = [0, 1].map(|mode| {
            let elapsed = |[before, after]: &[EncoderStats; 2]| 1e3 * (clock(after) - clock(before)).as_secs_f64();
            Times { ms: counters[mode].borrow().iter().map(elapsed).collect(), ..times[mode].clone() }
        });
        decider.encoder().map(|_| Clock { in_eights, packed })
    };
    let jobs = workload.jobs(decider, "")?;
    Ok(Measured {
        name: point.to_string(),
        input_tokens: jobs.iter().map(Job::input_tokens).sum(),
        flops: flops(decider, &jobs),
        whole_call: Clock { in_eights: times[0].clone(), packed: times[1].clone() },
        forward_on_host: inner_clock(|stats| stats.forward_time),
        forward_on_device: inner_clock(|stats| stats.device_time),
        peer: fastest_peer,
        peer_logit_error: peer_error,
    })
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
