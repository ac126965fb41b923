//! The results of `bench batching`, for people.

use anyhow::{Result, ensure};

use super::numerics::Numerics;
use super::results::{Compared, PointResult, Results};
use crate::report::{Bars, Chart, Report, Series, Subject, Table, megabytes};

impl Report for Results {
    const NAME: &str = "batching";

    fn subject(&self) -> &Subject {
        &self.subject
    }

    fn table(&self) -> Table {
        let mut headings = vec![
            "point",
            "blocks",
            "8 at a time, ms",
            "packed, ms",
            "ratio",
            "95% interval",
            "device, ms",
            "of ceiling",
        ];
        headings.extend(self.peer.iter().flat_map(|_| ["peer, ms", "speedup", "95% interval"]));
        headings.push("goal");
        let rows = self.performance.points.iter().map(cells).collect();
        Table { headings: headings.into_iter().map(String::from).collect(), rows }
    }

    fn notes(&self) -> Vec<String> {
        let mut notes = vec![describe("the same question asked alone", &self.performance.numerics)];
        notes.extend(self.against_f32.iter().map(|numerics| describe("f32", numerics)));
        let memory =
            [("Peak resident", self.memory.peak_resident_bytes), ("GPU", self.memory.device_bytes.map(|b| b as u64))];
        notes.extend(
            memory.iter().filter_map(|&(kind, bytes)| Some(format!("{kind} memory: {}.", megabytes(bytes? as f64)))),
        );
        notes.push(format!("Ceiling: products {:.0} GFLOP/s.", self.flops_per_second / 1e9));
        notes.extend(self.peer.iter().map(|peer| format!("Peer: {peer}.")));
        let errors = self.performance.points.iter().filter_map(|result| result.peer.as_ref()?.max_logit_error);
        notes.extend(errors.reduce(f64::max).map(|error| format!("Its logits differ by at most {error:.1e}.")));
        notes
    }

    /// Fails if batching changed any bit of an answer.
    fn verdict(&self) -> Result<()> {
        let Numerics { changed_rows, rows, .. } = self.performance.numerics;
        ensure!(changed_rows == 0, "{changed_rows} of {rows} answers differ from the same question's asked alone");
        Ok(())
    }

    fn chart(&self) -> impl Chart {
        let points = &self.performance.points;
        let series = |name: &str, time: fn(&PointResult) -> Option<f64>| {
            let bar = |result| time(result).map(|ms| (ms / whole_call(result).b8_ms, format!("{ms:.1} ms")));
            Series { name: name.into(), bars: points.iter().map(bar).collect() }
        };
        let mut all = vec![
            series("8 at a time", |result| Some(whole_call(result).b8_ms)),
            series("packed", |result| Some(whole_call(result).packed_ms)),
        ];
        all.extend(self.peer.iter().map(|_| series("peer", |result| Some(result.peer.as_ref()?.p50_ms))));
        let groups = points.iter().map(|result| result.point.to_string()).collect();
        Bars { axis: "median time of the whole call, relative to 8 at a time", full_scale: 1.0, groups, series: all }
    }
}

fn whole_call(result: &PointResult) -> &Compared {
    &result.clocks.predict_wall_ms.p50
}

fn cells(result: &PointResult) -> Vec<String> {
    let interval = |bounds: Option<[f64; 2]>| bounds.map_or("-".into(), |[low, high]| format!("{low:.2} to {high:.2}"));
    let Compared { b8_ms, packed_ms, ratio, ratio_percentile95, .. } = *whole_call(result);
    let mut cells = vec![
        result.point.to_string(),
        result.blocks.to_string(),
        format!("{b8_ms:.1}"),
        format!("{packed_ms:.1}"),
        format!("{ratio:.2}"),
        interval(ratio_percentile95),
        result.clocks.device_forward_ms.as_ref().map_or("-".into(), |clock| format!("{:.1}", clock.p50.packed_ms)),
        result.ceiling_share.map_or("-".into(), |share| format!("{:.0}%", 100.0 * share)),
    ];
    let mut goal = result.goal.map(|goal| format!("{} ms: {}", goal.target, goal.verdict()));
    if let Some(peer) = &result.peer {
        cells.extend([
            format!("{:.1}", peer.p50_ms),
            format!("{:.2}", peer.speedup),
            interval(peer.speedup_percentile95),
        ]);
        goal = goal.or(peer.goal.map(|goal| format!("{}×: {}", goal.target, goal.verdict())));
    }
    cells.push(goal.unwrap_or_else(|| "-".into()));
    cells
}

fn describe(other: &str, numerics: &Numerics) -> String {
    let Numerics { rows, changed_rows, max_logit_error, max_probability_error, by_type, .. } = numerics;
    let flips: Vec<_> = by_type.iter().map(|(name, of)| format!("{name} {} of {}", of.flips, of.rows)).collect();
    format!(
        "Against {other}: {changed_rows} of {rows} answers differ, logits by at most {max_logit_error:.1e} and \
         probabilities by {max_probability_error:.1e}. Flips: {}.",
        flips.join(", ")
    )
}
