//! Gathers a run's results, so that neither a failure nor an early end loses those that came before.

use std::fmt::Display;

use anyhow::{Result, bail};

use super::report;
use super::results::{Measured, PeerIdentity, Results};
use crate::report::{Report, Subject};

pub(super) struct Journal<'a> {
    pub results: Results,
    subject: Subject,
    keep: &'a dyn Fn(&Report),
}

impl<'a> Journal<'a> {
    pub fn new(subject: Subject, keep: &'a dyn Fn(&Report)) -> Self {
        Self { results: Results::default(), subject, keep }
    }

    /// The value of an `outcome`, or `None` once its error is written down.
    pub fn attempt<T>(&mut self, what: impl Display, outcome: Result<T>) -> Option<T> {
        let write_down = |error| {
            let failure = format!("{what}: {error:#}");
            eprintln!("failed: {failure}");
            self.results.failures.push(failure);
        };
        outcome.map_err(write_down).ok()
    }

    /// Lists a peer, with the number of tokens on which it was found to agree with Rekindle.
    pub fn introduce(&mut self, name: &str, agreed_tokens: Option<usize>) {
        self.results.peers.push(PeerIdentity { name: name.into(), description: String::new(), agreed_tokens });
    }

    pub fn peer(&mut self, name: &str) -> Option<&mut PeerIdentity> {
        self.results.peers.iter_mut().find(|peer| peer.name == name)
    }

    pub fn describe(&mut self, name: &str, description: String) {
        if let Some(peer) = self.peer(name) {
            peer.description = description;
        }
    }

    /// Adds the rows of one workload, and shows them at once.
    pub fn record(&mut self, rows: impl IntoIterator<Item = Measured>) {
        let earlier = self.results.measured.len();
        self.results.measured.extend(rows);
        if self.results.measured.len() > earlier {
            eprintln!("{}", report::excerpt(&self.results, earlier));
            self.keep();
        }
    }

    pub fn keep(&self) {
        if self.has_figures() {
            (self.keep)(&report::report(self.subject.clone(), &self.results));
        }
    }

    pub fn finish(mut self) -> Result<Report> {
        if !self.has_figures() {
            bail!("{}", self.results.failures.first().map_or("there was nothing to time", String::as_str));
        }
        self.results.finished = true;
        Ok(report::report(self.subject, &self.results))
    }

    fn has_figures(&self) -> bool {
        !self.results.measured.is_empty() || !self.results.drafting.is_empty()
    }
}
