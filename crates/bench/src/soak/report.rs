//! The results of a soak.

use serde::Serialize;
use serde_json::json;

use super::crowding::MAX_PROBE_STEPS;
use super::findings::{Check, Tally};
use super::life::Life;
use super::memory::PARTS;
use crate::report::{Bars, Report, Row, Series, Subject, Table, megabytes};

const LIVES: [&str; 2] = ["before the kill", "after the restart"];

#[derive(Serialize)]
pub struct Results {
    pub clients: usize,
    pub seconds: f64,
    pub device_pages: usize,
    /// What counted as a hang.
    pub patience_seconds: f64,
    #[serde(flatten)]
    pub tally: Tally,
    /// The most steps that a one-token request took among greedy clients.
    pub probe_steps: Option<u64>,
    pub lives: Vec<Life>,
}

impl Results {
    pub fn report(&self, subject: Subject) -> Report {
        let faults = |check| self.tally.faults.get(&check).map_or(0, |faults| faults.count);
        let table = Table::of(Check::ALL.map(|check| Row::new("check", check.promise()).cell("faults", faults(check))));
        Report { failure: self.failure(), ..Report::new(subject, json!(self), table, self.notes(), self.chart()) }
    }

    fn notes(&self) -> Vec<String> {
        let Self { clients, seconds, device_pages, patience_seconds, tally, .. } = self;
        let done = Vec::from_iter(tally.done.iter().map(|(kind, count)| format!("{kind} {count}")));
        let mut notes = vec![
            format!("{clients} clients for {seconds:.0} s on {device_pages} pages; a hang is {patience_seconds:.0} s."),
            format!("Done: {}. Cut short by the kill: {}.", done.join(", "), tally.interrupted),
        ];
        notes.extend(self.probe_steps.map(|steps| {
            format!("Steps of a one-token request among greedy clients: at most {steps}, of {MAX_PROBE_STEPS} allowed.")
        }));
        notes.extend(LIVES.iter().zip(&self.lives).map(|(when, life)| {
            let reused = Vec::from_iter(life.cached_tokens.iter().map(|(tier, tokens)| format!("{tier} {tokens}")));
            let levels = life.memory.warm_and_last().map(|(warm, last)| [warm, last].map(|l| megabytes(l as f64)));
            let memory = levels.map_or("unknown".into(), |[warm, last]| format!("{warm} when warm, {last} at the end"));
            let (waiting, preemptions, reused) = (life.most_waiting, life.preemptions, reused.join(", "));
            let load = format!("most waiting {waiting}; preemptions {preemptions}");
            format!("The server {when}: memory {memory}; {load}; tokens reused from {reused}.")
        }));
        notes
            .extend(tally.faults.values().flat_map(|faults| &faults.examples).map(|fault| format!("Fault in {fault}")));
        notes.push(format!("Verdict: {}.", if self.failure().is_none() { "passed" } else { "failed" }));
        notes
    }

    /// The first fault, or else what the soak was too short to show.
    fn failure(&self) -> Option<String> {
        if let Some((check, faults)) = self.tally.faults.first_key_value() {
            return Some(format!("the check \"{}\" failed, in {}", check.promise(), faults.examples[0]));
        }
        let missing = self.tally.not_exercised().join(" and no ");
        (!missing.is_empty()).then(|| format!("there were no {missing}; raise --seconds or --clients"))
    }

    fn chart(&self) -> Bars {
        let series = |(when, life): (&&str, &Life)| {
            let bars =
                life.memory.levels().into_iter().map(|bytes| Some((bytes as f64 / 1e6, megabytes(bytes as f64))));
            Series { name: (*when).to_owned(), bars: bars.collect() }
        };
        let name = |part| format!("part {part}{}", if part <= PARTS / 2 { " (warm-up)" } else { "" });
        Bars {
            axis: "the server's resident memory, MB",
            full_scale: 1.0,
            groups: (1..=PARTS).map(name).collect(),
            series: LIVES.iter().zip(&self.lives).map(series).collect(),
        }
    }
}
