//! How often a drafter model's guesses come true in one reply.

use std::collections::VecDeque;

use rekindle_kernels::selection::Drawn;

/// Guesses of one kind are expected to fare alike.
pub const KINDS: usize = 10;
/// The number of trials that a prior estimate is worth.
const PRIOR_WEIGHT: f32 = 5.0;
/// What is left of a kind's counts after each further trial.
const MEMORY: f32 = 0.98;
/// How often a drafter's token is right if those before it are, until replies have shown otherwise.
const MODEL_PRIOR: f32 = 0.6;
/// How far each finished reply moves the [`Priors`].
const PRIOR_RATE: f32 = 0.3;

/// For each kind of guess, the chance that a new reply starts from.
#[derive(Clone, Copy)]
pub(crate) struct Priors(pub [f32; KINDS]);

impl Default for Priors {
    fn default() -> Self {
        Self([MODEL_PRIOR; KINDS])
    }
}

impl Priors {
    pub(super) fn learn(&mut self, record: &Record) {
        for (kind, prior) in self.0.iter_mut().enumerate() {
            *prior += PRIOR_RATE * (record.chance(kind, *prior) - *prior);
        }
    }
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct Guess {
    pub token: u32,
    /// The chance that it is right, and all before it too.
    pub survival: f32,
    /// Its distribution, if it is to make the ratio test.
    pub drawn: Option<Drawn>,
}

#[derive(Default)]
pub struct Record {
    /// Hits and trials.
    counts: [(f32, f32); KINDS],
    /// The tokens and kinds of the last draft that are still to be seen. Those that were not verified count too.
    open: VecDeque<(u32, usize)>,
}

impl Record {
    /// Rates a draft whose tokens each come with their kind and a prior chance of being right.
    pub fn rate(&mut self, draft: impl Iterator<Item = (u32, usize, f32)>) -> Vec<Guess> {
        self.open.clear();
        let mut survival = 1.0;
        let guess = |(token, kind, prior): (u32, usize, f32)| {
            survival *= self.chance(kind, prior);
            self.open.push_back((token, kind));
            Guess { token, survival, drawn: None }
        };
        draft.map(guess).collect()
    }

    pub fn chance(&self, kind: usize, prior: f32) -> f32 {
        let (hits, trials) = self.counts[kind];
        (hits + PRIOR_WEIGHT * prior) / (trials + PRIOR_WEIGHT)
    }

    /// Learns from the reply's next token.
    pub fn observe(&mut self, token: u32) {
        let Some((guessed, kind)) = self.open.pop_front() else { return };
        self.count(kind, guessed == token);
        if guessed != token {
            self.open.clear();
        }
    }

    pub fn count(&mut self, kind: usize, hit: bool) {
        let (hits, trials) = self.counts[kind];
        self.counts[kind] = (MEMORY * hits + f32::from(hit), MEMORY * trials + 1.0);
    }
}

/// The tokens that verifying all of `draft` is expected to gain.
pub fn gain(draft: &[Guess]) -> f32 {
    draft.iter().map(|guess| guess.survival).sum()
}
