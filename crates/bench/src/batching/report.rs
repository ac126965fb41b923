//! The report of `bench batching`. Its JSON has the names of Decision-1.0's own batching report.

use serde_json::{Map, Value, json};

use super::numerics::Numerics;
use crate::http::with;
use crate::method::{Times, mean, mean_interval};
use crate::report::{Bars, Report, Row, Series, Subject, Table, megabytes, peak_memory_note};

/// One clock's times for batches of 8 and for packed rows.
pub(super) struct Clock {
    pub in_eights: Times,
    pub packed: Times,
}

pub(super) struct Measured {
    pub name: String,
    pub input_tokens: usize,
    /// This and the inner clocks are known for an encoder.
    pub flops: Option<f64>,
    pub whole_call: Clock,
    pub forward_on_host: Option<Clock>,
    pub forward_on_device: Option<Clock>,
    /// The peer's fastest way.
    pub peer: Option<Times>,
    pub peer_logit_error: Option<f64>,
}

pub(super) struct Results {
    pub context_length: usize,
    pub peer: Option<String>,
    pub points: Vec<Measured>,
    /// Every batched answer against the same question asked alone.
    pub against_alone: Numerics,
    /// An encoder's answers in 16 bits against its answers in f32.
    pub against_f32: Option<Numerics>,
    /// The ceiling: the better of one measurement before the points and one after.
    pub flops_per_second: f64,
    /// Buffers are allocated at load, so the two modes do not differ in memory.
    pub peak_bytes: Option<u64>,
    pub device_bytes: Option<usize>,
}

impl Clock {
    /// A few blocks say too little about a 95th percentile to give it an interval.
    fn json(&self) -> Value {
        let Self { in_eights, packed } = self;
        let differences = Vec::from_iter(packed.by_block().iter().zip(in_eights.by_block()).map(|(a, b)| a - b));
        let typical = json!({
            "b8_ms": in_eights.p50(),
            "packed_ms": packed.p50(),
            "difference_ms": mean(&differences),
            "difference_ms_percentile95": mean_interval(&differences),
        });
        let (b8, packed_ms) = (in_eights.p95(), packed.p95());
        let tail =
            json!({ "b8_ms": b8, "packed_ms": packed_ms, "difference_ms": packed_ms - b8, "ratio": packed_ms / b8 });
        json!({ "p50": with(&typical, json!(packed.over(in_eights))), "p95": tail })
    }
}

impl Measured {
    fn ceiling_share(&self, flops_per_second: f64) -> Option<f64> {
        self.flops.map(|flops| 1e3 * flops / flops_per_second / self.whole_call.packed.p50())
    }

    fn json(&self, flops_per_second: f64) -> Value {
        let packed = &self.whole_call.packed;
        json!({
            "input_tokens": self.input_tokens,
            "flops": self.flops,
            "ceiling_share": self.ceiling_share(flops_per_second),
            "blocks": packed.blocks(),
            "order_strata": packed.order_strata(),
            "timed_requests_per_mode": packed.ms.len(),
            "clocks": {
                "predict_wall_ms": self.whole_call.json(),
                "synchronized_forward_wall_ms": self.forward_on_host.as_ref().map(Clock::json),
                "device_forward_ms": self.forward_on_device.as_ref().map(Clock::json),
            },
            "peer": self.peer.as_ref().map(|peer| json!({
                "way": peer.name,
                "p50_ms": peer.p50(),
                "speedup": peer.over(packed).ratio,
                "speedup_percentile95": peer.over(packed).interval,
                "max_logit_error": self.peer_logit_error,
            })),
        })
    }

    fn row(&self, flops_per_second: f64) -> Row {
        let (Clock { in_eights, packed }, peer) = (&self.whole_call, self.peer.as_ref());
        Row::new("point", &self.name)
            .cell("blocks", packed.blocks())
            .number("8 at a time, ms", in_eights.p50(), 1)
            .number("packed, ms", packed.p50(), 1)
            .cell("ratio", packed.over(in_eights))
            .optional("device, ms", self.forward_on_device.as_ref().map(|clock| format!("{:.1}", clock.packed.p50())))
            .percent("of ceiling", self.ceiling_share(flops_per_second))
            .optional("peer, ms", peer.map(|peer| format!("{:.1}", peer.p50())))
            .optional("speedup", peer.map(|peer| peer.over(packed)))
    }
}

impl Results {
    pub fn report(&self, subject: Subject) -> Report {
        let ceiling = self.flops_per_second;
        let points = Map::from_iter(self.points.iter().map(|point| (point.name.clone(), point.json(ceiling))));
        let figures = json!({
            "complete_input_tokens": self.context_length,
            "peer": self.peer,
            "performance": { "numerics": self.against_alone, "points": points },
            "against_f32": self.against_f32,
            "flops_per_second": ceiling,
            "memory": { "peak_resident_bytes": self.peak_bytes, "device_bytes": self.device_bytes },
        });
        let table = Table::of(self.points.iter().map(|point| point.row(ceiling)));
        let Numerics { changed_rows, rows, .. } = self.against_alone;
        let failure = format!("{changed_rows} of {rows} answers differ from the same question's asked alone");
        let failure = (changed_rows > 0).then_some(failure);
        Report { failure, ..Report::new(subject, figures, table, self.notes(), self.chart()) }
    }

    fn notes(&self) -> Vec<String> {
        let mut notes = vec![self.against_alone.describe("the same question asked alone")];
        notes.extend(self.against_f32.iter().map(|numerics| numerics.describe("f32")));
        notes.extend(peak_memory_note(self.peak_bytes));
        notes.extend(self.device_bytes.map(|bytes| format!("GPU memory: {}.", megabytes(bytes as f64))));
        notes.push(format!("Ceiling: products {:.0} GFLOP/s.", self.flops_per_second / 1e9));
        notes.extend(self.peer.iter().map(|peer| format!("Peer: {peer}.")));
        let error = self.points.iter().filter_map(|point| point.peer_logit_error).reduce(f64::max);
        notes.extend(error.map(|error| format!("Its logits differ by at most {error:.1e}.")));
        notes
    }

    fn chart(&self) -> Bars {
        let series = |name: &str, side: fn(&Measured) -> Option<&Times>| {
            let bar = |point| {
                side(point).map(Times::p50).map(|ms| (ms / point.whole_call.in_eights.p50(), format!("{ms:.1} ms")))
            };
            Series { name: name.into(), bars: self.points.iter().map(bar).collect() }
        };
        let mut all = vec![
            series("8 at a time", |point| Some(&point.whole_call.in_eights)),
            series("packed", |point| Some(&point.whole_call.packed)),
        ];
        all.extend(self.peer.iter().map(|_| series("peer", |point| point.peer.as_ref())));
        let groups = self.points.iter().map(|point| point.name.clone()).collect();
        Bars { axis: "median time of the whole call, relative to 8 at a time", full_scale: 1.0, groups, series: all }
    }
}
