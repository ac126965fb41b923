//! What a soak checks, and what it has found so far.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Mutex, PoisonError};

use serde::Serialize;

/// The faults of one check that are described. Further ones are only counted.
const MAX_EXAMPLES: usize = 5;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Check {
    ServerErrors,
    Hangs,
    Statuses,
    Exactness,
    Contexts,
    Pages,
    Memory,
    Fairness,
}

impl Check {
    pub const ALL: [Self; 8] = [
        Self::ServerErrors,
        Self::Hangs,
        Self::Statuses,
        Self::Exactness,
        Self::Contexts,
        Self::Pages,
        Self::Memory,
        Self::Fairness,
    ];

    pub fn promise(self) -> &'static str {
        match self {
            Self::ServerErrors => "no 5xx, panic or dropped connection",
            Self::Hangs => "no hang",
            Self::Statuses => "4xx for malformed requests, and for no others",
            Self::Exactness => "every reply equal to an idle server's",
            Self::Contexts => "every acknowledged context still there",
            Self::Pages => "no leaked page",
            Self::Memory => "flat memory after warm-up",
            Self::Fairness => "a one-token request served in a bounded number of steps",
        }
    }

    pub fn broken(self, detail: impl fmt::Display) -> Trouble {
        Trouble::Fault(self, detail.to_string())
    }

    pub fn require(self, holds: bool, detail: impl FnOnce() -> String) -> Outcome {
        if holds { Ok(()) } else { Err(self.broken(detail())) }
    }
}

pub type Outcome<T = ()> = Result<T, Trouble>;

#[derive(Debug)]
pub enum Trouble {
    /// The soak itself killed the server meanwhile.
    Interrupted,
    Fault(Check, String),
}

impl fmt::Display for Trouble {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Interrupted => f.write_str("the server was killed"),
            Self::Fault(_, detail) => f.write_str(detail),
        }
    }
}

impl std::error::Error for Trouble {}

#[derive(Debug, Clone, Default, Serialize)]
pub struct Tally {
    /// What was done to its end without a fault, by kind.
    pub done: BTreeMap<&'static str, u64>,
    /// What the kill cut short.
    pub interrupted: u64,
    pub faults: BTreeMap<Check, Faults>,
}

#[derive(Debug, Clone, Default, Serialize)]
pub struct Faults {
    pub count: u64,
    pub examples: Vec<String>,
}

impl Tally {
    /// The kinds of work that a soak needs to show its promises, and that never came about.
    pub fn not_exercised(&self) -> Vec<&'static str> {
        let needed = [
            "chats",
            "decisions",
            "disconnects",
            "malformed requests",
            "contexts found after the kill",
            "wide chats",
            "unread streams",
            "contexts that waited for memory",
        ];
        needed.into_iter().filter(|kind| !self.done.contains_key(kind)).collect()
    }
}

/// The tally that all threads add to.
#[derive(Default)]
pub struct Findings(Mutex<Tally>);

impl Findings {
    pub fn record(&self, kind: &'static str, outcome: Outcome) {
        let mut tally = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        match outcome {
            Ok(()) => *tally.done.entry(kind).or_default() += 1,
            Err(Trouble::Interrupted) => tally.interrupted += 1,
            Err(Trouble::Fault(check, detail)) => {
                let faults = tally.faults.entry(check).or_default();
                faults.count += 1;
                if faults.examples.len() < MAX_EXAMPLES {
                    eprintln!("fault in {kind}: {detail}");
                    faults.examples.push(format!("{kind}: {detail}"));
                }
            }
        }
    }

    pub fn tally(&self) -> Tally {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }
}
