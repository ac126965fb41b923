//! No bit depends on spans, batches, drafts, snapshots or copies.

use rekindle_kernels::Backend;
use rekindle_kernels::state::MAX_UNCONFIRMED;

use super::cases::{Case, NAN_TOKEN, TOKENS};
use super::rig::{Part, Rig, STATES};
use super::truth::{Truth, random_tokens};

pub fn are_the_same_in_any_spans<B: Backend>(backend: &mut B, case: Case) {
    let mut rig = Rig::new(backend, case);
    let truth = Truth::new(&mut rig, random_tokens(6, 100));
    for length in [1, 3, 16, 33, 64] {
        rig.zero(1);
        for start in (0..100).step_by(length) {
            let rows = rig.span(1, &truth.tokens, start..100.min(start + length));
            truth.assert_rows(start, &rows, &format!("spans of {length}"));
        }
        truth.assert_last_state(&mut rig, 1, &format!("spans of {length}"));
    }
}

/// A sequence in a random schedule.
struct Progress {
    truth: Truth,
    state: usize,
    confirmed: usize,
    /// Its rows are right up to this position.
    accepted: usize,
}

impl Progress {
    /// A random next span, and how many of its rows are right. The others are wrong drafts, some of them NaN.
    fn next_part(&mut self, rng: &mut fastrand::Rng) -> (Part, usize) {
        let length = self.truth.tokens.len();
        let start = if rng.u8(..4) == 0 { rng.usize(self.confirmed..=self.accepted) } else { self.accepted };
        let start = start.min(length - 1);
        let end = length.min(start + rng.choice([1, 1, 1, 2, 4, 7, 16, 19, 40]).unwrap());
        let (mut part, right) = (Part::of(self.state, &self.truth.tokens, start..end), end - start);
        let wrong = rng.choice([0, 0, 1, 3, MAX_UNCONFIRMED]).unwrap();
        part.tokens.extend((0..wrong).map(|_| if rng.bool() { NAN_TOKEN } else { rng.u32(..TOKENS) }));
        let least = self.confirmed.max((end + wrong).saturating_sub(MAX_UNCONFIRMED));
        let between = rng.usize(least..=end);
        part.confirmed = rng.choice([least, between, end]).unwrap();
        (self.confirmed, self.accepted) = (part.confirmed, end);
        (part, right)
    }
}

pub fn are_the_same_in_any_batch_with_any_drafts<B: Backend>(backend: &mut B, case: Case) {
    let (rng, mut rig) = (&mut fastrand::Rng::with_seed(7), Rig::new(backend, case));
    let progress = |(state, length)| {
        let truth = Truth::new(&mut rig, random_tokens(state as u64, length));
        Progress { truth, state, confirmed: 0, accepted: 0 }
    };
    let mut running = Vec::from_iter((1..).zip([200, 150, 120, 33, 2]).map(progress));
    while !running.is_empty() {
        rng.shuffle(&mut running);
        let count = rng.usize(1..=running.len());
        let (parts, right): (Vec<_>, Vec<_>) = running[..count].iter_mut().map(|own| own.next_part(rng)).unzip();
        for (index, rows) in rig.step(&parts).iter().enumerate() {
            let (own, part) = (&running[index], &parts[index]);
            own.truth.assert_rows(part.start, &rows[..right[index]], &format!("{part:?}"));
            if own.confirmed == own.truth.tokens.len() && right[index] == rows.len() {
                own.truth.assert_last_state(&mut rig, own.state, "a random schedule");
            }
        }
        running.retain(|own| own.confirmed < own.truth.tokens.len());
    }
    rig.assert_in_bounds();
}

pub fn go_on_from_snapshots_at_any_position<B: Backend>(backend: &mut B, case: Case) {
    let mut rig = Rig::new(backend, case);
    let truths = [8, 9].map(|seed| Truth::new(&mut rig, random_tokens(seed, 110)));
    // For each of two sequences: the span, what it confirms, and its snapshots. They lie before a span, at its first
    // row, inside it, at the last confirmed token and at its end, both on and off the ends of chunks.
    let steps: [[(_, _, &[usize]); 2]; 4] = [
        [(0..40, 27, &[0, 1, 2, 16, 27]), (0..3, 3, &[3])],
        [(38..90, 90, &[27, 32, 37, 38, 39, 89, 90]), (3..18, 3, &[])],
        [(90..91, 91, &[90, 91]), (17..18, 17, &[3, 15, 16, 17])],
        [(91..99, 92, &[92]), (18..84, 80, &[17, 48, 49, 80])],
    ];
    for step in steps {
        let mut free = 3..STATES;
        free.clone().for_each(|state| rig.zero(state));
        let parts = Vec::from_iter(step.into_iter().zip(&truths).zip(1..).map(|((own, truth), state)| {
            let (span, confirmed, snapshots) = own;
            let snapshots = snapshots.iter().copied().zip(free.by_ref()).collect();
            Part { confirmed, snapshots, ..Part::of(state, &truth.tokens, span) }
        }));
        for ((part, rows), truth) in parts.iter().zip(rig.step(&parts)).zip(&truths) {
            truth.assert_rows(part.start, &rows, "a span with snapshots");
            let states = Vec::from_iter(part.snapshots.iter().map(|&(position, state)| (state, position)));
            if !states.is_empty() {
                truth.assert_resumes(&mut rig, &states, &format!("a snapshot of {part:?}"));
            }
        }
    }
    truths[0].assert_resumes(&mut rig, &[(1, 95)], "a sequence that gave snapshots");
    truths[1].assert_resumes(&mut rig, &[(2, 84)], "a sequence that gave snapshots");
    rig.assert_in_bounds();
}

pub fn go_on_from_copied_pages<B: Backend>(backend: &mut B, case: Case) {
    let mut rig = Rig::new(backend, case);
    let truth = Truth::new(&mut rig, random_tokens(10, 80));
    rig.step(&[Part { confirmed: 35, ..Part::of(1, &truth.tokens, 0..47) }]);
    // The second copy reads what the first wrote, and the third overwrites another sequence's state.
    rig.span(4, &[NAN_TOKEN; 20], 0..20);
    rig.copy(&[(1, 2), (2, 3), (1, 4)]);
    let bytes = rig.bytes(1);
    rig.set_bytes(5, bytes);
    truth.assert_resumes(&mut rig, &[(1, 47), (2, 35), (3, 41), (4, 47), (5, 44)], "a copied page");
}
