//! The results of `bench batching`, as its JSON has them.

use std::time::Duration;

use rekindle_decide::{EncoderStats, QuestionType};
use serde::{Serialize, Serializer};

use super::Point;
use super::numerics::Numerics;
use crate::method::{BOOTSTRAP, Bootstrap, Goal, OrderStrata, Timings};
use crate::report::Subject;

/// The sides of every comparison. Those of the peer follow.
const B8: usize = 0;
const PACKED: usize = 1;
/// Tokens, questions, and the most milliseconds for the whole call of an encoder in 16 bits on a GPU.
const GPU_GOALS: [(usize, usize, f64); 3] = [(256, 1, 2.5), (256, 32, 11.0), (1024, 32, 40.0)];

#[derive(Serialize)]
pub struct Results {
    #[serde(flatten)]
    pub(super) subject: Subject,
    pub(super) complete_input_tokens: usize,
    pub(super) peer: Option<String>,
    pub(super) performance: Performance,
    /// An encoder's answers in 16 bits against its answers in f32.
    pub(super) against_f32: Option<Numerics>,
    /// The ceiling: the better of one measurement before the points and one after.
    pub(super) flops_per_second: f64,
    pub(super) memory: Memory,
}

#[derive(Serialize)]
pub(super) struct Performance {
    pub bootstrap: Bootstrap,
    /// Every batched answer against the same question asked alone.
    pub numerics: Numerics,
    #[serde(serialize_with = "by_name")]
    pub points: Vec<PointResult>,
}

/// Buffers are allocated at load, so the two modes do not differ in memory.
#[derive(Serialize)]
pub(super) struct Memory {
    pub peak_resident_bytes: Option<u64>,
    pub device_bytes: Option<usize>,
}

#[derive(Serialize)]
pub(super) struct PointResult {
    #[serde(skip)]
    pub point: Point,
    pub input_tokens: usize,
    /// This and the share of the packed whole call are known for an encoder.
    flops: Option<f64>,
    pub ceiling_share: Option<f64>,
    pub blocks: usize,
    order_strata: OrderStrata,
    timed_requests_per_mode: usize,
    pub clocks: Clocks,
    pub peer: Option<PeerResult>,
    /// For the packed whole call, in milliseconds.
    pub goal: Option<Goal>,
}

/// Only an encoder has the inner clocks.
#[derive(Serialize)]
pub(super) struct Clocks {
    pub predict_wall_ms: Clock,
    pub synchronized_forward_wall_ms: Option<Clock>,
    pub device_forward_ms: Option<Clock>,
}

#[derive(Serialize)]
pub(super) struct Clock {
    pub p50: Compared,
    pub p95: Compared,
}

/// Packed against batches of 8.
#[derive(Serialize)]
pub(super) struct Compared {
    pub b8_ms: f64,
    pub packed_ms: f64,
    difference_ms: f64,
    difference_ms_percentile95: Option<[f64; 2]>,
    pub ratio: f64,
    pub ratio_percentile95: Option<[f64; 2]>,
}

/// The peer's fastest way against the packed whole call.
#[derive(Serialize)]
pub(super) struct PeerResult {
    way: String,
    pub p50_ms: f64,
    pub speedup: f64,
    pub speedup_percentile95: Option<[f64; 2]>,
    pub max_logit_error: Option<f64>,
    /// For the speedup.
    pub goal: Option<Goal>,
}

fn by_name<S: Serializer>(points: &[PointResult], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_map(points.iter().map(|result| (result.point.to_string(), result)))
}

impl Clock {
    fn new(timings: &Timings) -> Self {
        let [p50, p95] = [50.0, 95.0].map(|percent| {
            let ms = |timings: &Timings, side| 1e3 * timings.percentile(side, percent);
            let difference = |timings: &Timings| ms(timings, PACKED) - ms(timings, B8);
            let ratio = |timings: &Timings| ms(timings, PACKED) / ms(timings, B8);
            Compared {
                b8_ms: ms(timings, B8),
                packed_ms: ms(timings, PACKED),
                difference_ms: difference(timings),
                difference_ms_percentile95: BOOTSTRAP.over_blocks(timings, difference),
                ratio: ratio(timings),
                ratio_percentile95: BOOTSTRAP.over_blocks(timings, ratio),
            }
        });
        Self { p50, p95 }
    }
}

impl PointResult {
    /// `counters` has an encoder's statistics before and after each run of the two modes.
    pub fn new(
        point: Point,
        input_tokens: usize,
        flops: Option<f64>,
        timings: &Timings,
        counters: [Vec<[EncoderStats; 2]>; 2],
    ) -> Self {
        let inner = |clock: fn(&EncoderStats) -> Duration| {
            let mut timings = timings.clone();
            for (side, counters) in counters.iter().enumerate() {
                let runs = timings.blocks.iter_mut().flat_map(|block| &mut block.seconds[side]);
                runs.zip(counters)
                    .for_each(|(run, [before, after])| *run = (clock(after) - clock(before)).as_secs_f64());
            }
            (!counters[B8].is_empty()).then(|| Clock::new(&timings))
        };
        Self {
            point,
            input_tokens,
            flops,
            ceiling_share: None,
            blocks: timings.blocks.len(),
            order_strata: timings.order_strata(),
            timed_requests_per_mode: timings.seconds(PACKED).len(),
            clocks: Clocks {
                predict_wall_ms: Clock::new(timings),
                synchronized_forward_wall_ms: inner(|stats| stats.forward_time),
                device_forward_ms: inner(|stats| stats.device_time),
            },
            peer: None,
            goal: None,
        }
    }

    pub fn compare_with_peer(&mut self, timings: &Timings, names: &[String], max_logit_error: Option<f64>) {
        let median = |side| timings.percentile(side, 50.0);
        self.peer = (PACKED + 1..timings.sides()).min_by(|&a, &b| median(a).total_cmp(&median(b))).map(|best| {
            let (speedup, speedup_percentile95) = timings.ratio(best, PACKED);
            PeerResult {
                way: names[best].clone(),
                p50_ms: 1e3 * median(best),
                speedup,
                speedup_percentile95,
                max_logit_error,
                goal: None,
            }
        });
    }

    pub fn judge(&mut self, subject: &Subject, is_encoder: bool, flops_per_second: f64) {
        let ms = self.clocks.predict_wall_ms.p50.packed_ms;
        self.ceiling_share = self.flops.map(|flops| 1e3 * flops / flops_per_second / ms);
        let (on_cpu, in_f32) = (subject.device.as_deref() == Some("cpu"), subject.weights.as_deref() == Some("f32"));
        let Point { kind, tokens, questions, states } = self.point;
        if is_encoder && !on_cpu && !in_f32 && kind == QuestionType::Choice && states == 1 {
            let goal = GPU_GOALS.iter().find(|goal| (goal.0, goal.1) == (tokens, questions));
            self.goal = goal.map(|&(.., most)| Goal::at_most(most, ms));
        }
        let least_speedup = match (is_encoder, on_cpu) {
            (true, _) => in_f32.then_some(if on_cpu { 1.5 } else { 1.0 }),
            (false, true) => ((tokens, questions) == (512, 16)).then_some(2.0),
            (false, false) => None,
        };
        if let Some(peer) = &mut self.peer {
            peer.goal =
                least_speedup.map(|target| Goal::speedup(target, peer.speedup, self.ceiling_share.unwrap_or(0.0)));
        }
    }
}
