//! The report of `bench speed`, worked out from the times.

use serde::Serialize;
use serde_json::{Value, json};

use super::chart::chart;
use super::results::{Against, Comparison, ExpertsRead, Measured, Memory, PeerIdentity, Results, Server, Timed};
use crate::http::with;
use crate::method::{Ceilings, Ratio, Times};
use crate::report::{Report, Row, Subject, Table, megabytes};

#[derive(Serialize)]
struct Point<'a> {
    name: &'a str,
    #[serde(flatten)]
    sizes: &'a Value,
    blocks: usize,
    order_strata: Value,
    ceiling: Option<Value>,
    experts_read: Option<ExpertsRead>,
    /// The share of the read bandwidth that goes to the weights which Rekindle really reads.
    weight_bandwidth_share: Option<f64>,
    /// The share of Rekindle's tokens that were accepted drafts.
    drafted_share: Option<f64>,
    against: Option<&'a Against>,
    rekindle: Speed<'a>,
    /// Those that did this work.
    peers: Vec<Speed<'a>>,
    caveats: &'a [String],
    #[serde(skip)]
    lengths: Option<&'a str>,
}

#[derive(Serialize)]
struct Speed<'a> {
    name: &'a str,
    p50_ms: f64,
    p95_ms: f64,
    tokens_per_second: f64,
    ceiling_share: Option<f64>,
    samples_ms: &'a [f64],
    /// A peer's time over Rekindle's.
    #[serde(flatten)]
    ratio: Option<Ratio>,
}

pub(super) fn report(subject: Subject, results: &Results) -> Report {
    let points = points(results, 0);
    let rows = points.iter().map(Point::row).chain(results.drafting.iter().flat_map(drafting_rows));
    let (figures, table) = (with(&json!(results), json!({ "points": points })), Table::of(rows));
    let notes = points.iter().flat_map(Point::notes).chain(notes(results)).collect();
    let failure = results.failures.first().cloned();
    Report { failure, ..Report::new(subject, figures, table, notes, chart(results)) }
}

/// The table and the notes of the rows from `first` on.
pub(super) fn excerpt(results: &Results, first: usize) -> String {
    let points = points(results, first);
    let notes: String = points.iter().flat_map(Point::notes).map(|note| note + "\n").collect();
    format!("\n{}{notes}", Table::of(points.iter().map(Point::row)))
}

fn points(results: &Results, first: usize) -> Vec<Point<'_>> {
    results.measured[first..].iter().map(|measured| Point::new(measured, results.ceilings)).collect()
}

impl<'a> Point<'a> {
    fn new(measured: &'a Measured, ceilings: Option<Ceilings>) -> Self {
        let (ours, tokens, limits) = (&measured.times[0], measured.tokens as f64, measured.cost.zip(ceilings));
        let speed = |side: &'a Times, ratio| Speed {
            name: &side.name,
            p50_ms: side.p50(),
            p95_ms: side.p95(),
            tokens_per_second: measured.tokens_per_second(side),
            ceiling_share: measured.ceiling_share(side, ceilings),
            samples_ms: &side.ms,
            ratio,
        };
        let ceiling = limits.map(|(cost, ceilings)| {
            let (least_seconds, bound) = ceilings.least_seconds(cost);
            with(&json!(cost), json!({ "bound": bound, "tokens_per_second": tokens / least_seconds }))
        });
        Self {
            name: &measured.name,
            sizes: &measured.sizes,
            blocks: ours.blocks(),
            order_strata: ours.order_strata(),
            ceiling,
            experts_read: measured.experts_read,
            weight_bandwidth_share: limits
                .map(|(cost, ceilings)| 1e3 * cost.weight_bytes / ceilings.read_bytes_per_second / ours.p50()),
            drafted_share: measured.drafted_share,
            against: measured.against.as_ref(),
            rekindle: speed(ours, None),
            peers: measured.times[1..].iter().map(|peer| speed(peer, Some(peer.over(ours)))).collect(),
            caveats: &measured.caveats,
            lengths: measured.lengths.as_deref(),
        }
    }

    fn row(&self) -> Row {
        let (ours, row) = (&self.rekindle, Row::new("work", self.name).optional("in + out", self.lengths));
        let row = timed(row, self.blocks, [ours.p50_ms, ours.p95_ms, ours.tokens_per_second])
            // A served row has this cell too, so that the column comes before those of the servers.
            .cell("of ceiling", ours.ceiling_share.map(|share| format!("{:.0}%", 100.0 * share)).unwrap_or_default())
            .percent("drafted", self.drafted_share)
            .optional("experts a step", self.experts_read.map(|read| format!("{:.1} of {}", read.distinct, read.of)))
            .percent("weights, of bandwidth", self.experts_read.and(self.weight_bandwidth_share));
        self.peers.iter().fold(row, |row, peer| {
            row.number(peer.name, peer.tokens_per_second, 1).optional(&format!("to {}", peer.name), peer.ratio)
        })
    }

    fn notes(&self) -> impl Iterator<Item = String> {
        let own = self.name;
        let comparison = self.against.map(|Against { name, paired, ratio }| {
            let (time, caveat) = (1.0 / ratio.ratio, if *paired { "" } else { " The two did not take turns." });
            format!("\"{own}\" has {ratio} the speed of \"{name}\", or {time:.2}× its time.{caveat}")
        });
        comparison.into_iter().chain(self.caveats.iter().map(move |caveat| format!("In \"{own}\", {caveat}.")))
    }
}

fn timed(row: Row, blocks: usize, [p50_ms, p95_ms, tokens_per_second]: [f64; 3]) -> Row {
    let row = row.cell("blocks", blocks);
    row.number("p50 ms", p50_ms, 1).number("p95 ms", p95_ms, 1).number("tokens/s", tokens_per_second, 1)
}

fn drafting_rows(Comparison { name, blocks, on, off, .. }: &Comparison) -> [Row; 2] {
    [("off", off), ("on", on)].map(|(state, &Timed { p50_ms, p95_ms, tokens_per_second, .. })| {
        timed(Row::new("work", format!("{name}, drafting {state}")), *blocks, [p50_ms, p95_ms, tokens_per_second])
    })
}

fn notes(results: &Results) -> Vec<String> {
    let mut notes = Vec::from_iter(results.drafting.iter().map(|Comparison { name, tokens, on, ratio, .. }| {
        format!("Drafting, {name}: {ratio}, with the same {tokens} tokens in {} steps.", on.steps)
    }));
    notes.extend(results.ceilings.iter().map(Ceilings::describe));
    notes.extend(results.load.iter().map(|load| format!("Load: {:.2} s.", load.seconds)));
    notes.extend(results.memory.iter().map(|&Memory { peak_bytes, weight_bytes, kv_bytes, .. }| {
        let peak = peak_bytes.map_or("unknown".into(), |peak| megabytes(peak as f64));
        let [weights, kv] = [weight_bytes, kv_bytes].map(|bytes| megabytes(bytes as f64));
        format!("Peak host memory: {peak}, with weights of {weights} and KV of {kv}.")
    }));
    notes.extend(results.server.iter().map(|Server { start_seconds, tiers }| {
        format!("The server started in {start_seconds:.2} s, with the tiers: {}.", tiers.join(", "))
    }));
    if results.replies_checked > 0 {
        let count = results.replies_checked;
        notes.push(format!("Outputs: all {count} replies that were checked equal those of the same request alone."));
    }
    notes.extend(results.peers.iter().map(|PeerIdentity { name, description, agreed_tokens }| {
        let agreement = match agreed_tokens {
            None => "Its output was not confirmed.".into(),
            Some(0) => "Its output was not compared, because the first token is a close call or not plain text.".into(),
            Some(tokens) => format!("Its first {tokens} greedy tokens agree with Rekindle's."),
        };
        format!("{name}, in tokens/s: {description}. {agreement}")
    }));
    notes.extend(results.failures.iter().map(|failure| format!("Failed: {failure}")));
    notes.extend((!results.finished).then(|| "The run had more work to do.".into()));
    notes
}
