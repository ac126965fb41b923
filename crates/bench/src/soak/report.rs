//! The results of a soak.

use anyhow::{Result, bail, ensure};
use serde::Serialize;

use super::crowding::MAX_PROBE_STEPS;
use super::findings::{Check, Tally};
use super::life::Life;
use super::memory::PARTS;
use crate::report::{Bars, Chart, Report, Series, Subject, Table, megabytes};

const LIVES: [&str; 2] = ["before the kill", "after the restart"];

#[derive(Serialize)]
pub struct Results {
    #[serde(flatten)]
    pub(super) subject: Subject,
    pub(super) clients: usize,
    pub(super) seconds: f64,
    pub(super) device_pages: usize,
    /// What counted as a hang.
    pub(super) patience_seconds: f64,
    #[serde(flatten)]
    pub(super) tally: Tally,
    /// The most steps that a one-token request took among greedy clients.
    pub(super) probe_steps: Option<u64>,
    pub(super) lives: Vec<Life>,
}

impl Report for Results {
    const NAME: &str = "soak";

    fn subject(&self) -> &Subject {
        &self.subject
    }

    fn table(&self) -> Table {
        let row = |check: Check| {
            let faults = self.tally.faults.get(&check).map_or(0, |faults| faults.count);
            vec![check.promise().to_owned(), faults.to_string()]
        };
        Table { headings: ["check", "faults"].map(String::from).into(), rows: Check::ALL.map(row).into() }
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
        notes.push(format!("Verdict: {}.", if self.verdict().is_ok() { "passed" } else { "failed" }));
        notes
    }

    /// An error that names the first fault, or else what the soak was too short to show.
    fn verdict(&self) -> Result<()> {
        if let Some((check, faults)) = self.tally.faults.first_key_value() {
            bail!("the check \"{}\" failed, in {}", check.promise(), faults.examples[0]);
        }
        let missing = self.tally.not_exercised();
        ensure!(missing.is_empty(), "there were no {}; raise --seconds or --clients", missing.join(" and no "));
        Ok(())
    }

    fn chart(&self) -> impl Chart {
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
