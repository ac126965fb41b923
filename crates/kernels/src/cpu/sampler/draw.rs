//! One row's draw at a temperature above zero.
//!
//! The token is the winner of a *race*, in which each score gains its Gumbel noise. Few tokens need that noise in
//! full: the lowest random bits of a chunk and its highest logit mostly show that none of it can pass the leader.
//!
//! Top-p needs no list of the nucleus. If the winner among more tokens lies in the nucleus, it is the nucleus's winner
//! too. If it does not, neither does any token after it in the ranking, and those before it race again.

use super::chunks::{ChunkNoise, Chunks, Tempering};
use super::ranking::{Candidate, Cutoff, WEIGHTLESS, best_of, nucleus};
use crate::cpu::kernel::Kernel;
use crate::sampling::{
    NOISE_RANGE, SampleRow, discount, gumbel, gumbel_from_bits, highest_bits_for, ratio_noise, weight,
};
use crate::selection::Drawn;

/// Far more than the error of two vectorized masses, as a share of the larger. Closer calls are made in integers.
const MASS_TOLERANCE: f64 = 5e-5;

/// A token, and its score with its noise.
#[derive(Clone, Copy)]
pub struct Runner {
    candidate: Candidate,
    noisy_score: f32,
}

impl Runner {
    fn beats(self, other: Self) -> bool {
        self.noisy_score > other.noisy_score
            || (self.noisy_score == other.noisy_score && self.candidate.token < other.candidate.token)
    }
}

/// What a draw needs next.
#[derive(Clone, Copy)]
pub enum Stage {
    Race,
    /// The masses that tell whether this winner lies in the nucleus.
    Weigh(Candidate),
    Done(u32),
}

/// The sums of `exp(z)` over some chunks.
pub struct Masses {
    before_winner: f64,
    /// Zero once the draw knows the total.
    total: f64,
}

pub struct Draw<'a> {
    row: &'a SampleRow,
    /// After the row's adjustments and mask.
    logits: &'a [f32],
    first: Candidate,
    tempering: Tempering,
    /// The tokens that top-k keeps, and their mass once it is known.
    top_k: Cutoff,
    total_mass: Option<f64>,
    /// The tokens that may still win.
    field: Cutoff,
    /// A draft that failed the ratio test, and the sum of the kept tokens' weights.
    rejected: Option<(&'a Drawn, f64)>,
    pub stage: Stage,
}

impl<'a> Draw<'a> {
    /// `first` leads the ranking, and `candidates` is working memory for every token.
    pub fn new(
        row: &'a SampleRow,
        logits: &'a [f32],
        first: Candidate,
        draft: Option<&'a Drawn>,
        candidates: &mut [Candidate],
    ) -> Self {
        let top_k = match row.top_k as usize {
            count if (1..logits.len()).contains(&count) => {
                Cutoff::through(best_of(logits, count, f32::MIN, candidates))
            }
            _ => Cutoff::ALL,
        };
        let (tempering, stage) = (Tempering { best: first.logit, temperature: row.temperature }, Stage::Race);
        let mut draw =
            Self { row, logits, first, tempering, top_k, total_mass: None, field: top_k, rejected: None, stage };
        if let Some(draft) = draft {
            draw.make_ratio_test(draft, candidates);
        }
        draw
    }

    /// The test needs the exact weight of the kept tokens, and so a list of the nucleus.
    fn make_ratio_test(&mut self, draft: &'a Drawn, candidates: &mut [Candidate]) {
        let (row, tempering) = (self.row, self.tempering);
        if row.top_p < 1.0 {
            let least = (tempering.best + WEIGHTLESS * row.temperature).next_down().max(f32::MIN);
            let count = if row.top_k == 0 { self.logits.len() } else { row.top_k as usize };
            let weighty = best_of(self.logits, count, least, candidates);
            self.field = Cutoff::through(nucleus(weighty, row.top_p, |candidate| tempering.score(candidate.logit)));
        }
        let kept_weight = |token: u32, logit: f32| {
            let score = tempering.score(logit);
            if score >= WEIGHTLESS && self.is_kept(token, logit) { weight(score) } else { 0 }
        };
        let total = (0..).zip(self.logits).map(|(token, &logit)| kept_weight(token, logit)).sum::<u64>() as f64;
        let drafted = self.logits.get(draft.token as usize).map_or(0, |&logit| kept_weight(draft.token, logit));
        if ratio_noise(row.noise) * draft.probability(draft.token) < drafted as f64 / total {
            self.stage = Stage::Done(draft.token);
        } else {
            self.rejected = Some((draft, total));
        }
    }

    /// Whether a token is in the field and passes min-p.
    fn is_kept(&self, token: u32, logit: f32) -> bool {
        let passes_min_p = || self.row.min_p == 0.0 || self.tempering.score(logit).exp() >= self.row.min_p;
        token == self.first.token || (self.field.keeps(token, logit) && passes_min_p())
    }

    /// No token below this score passes min-p, or lies in the nucleus: were all tokens as light, they would together
    /// weigh less than what top-p leaves out of the first one alone.
    fn least_kept_score(&self) -> f32 {
        const ROUNDING_MARGIN: f32 = 0.01;
        self.row.min_p.max((1.0 - self.row.top_p) / self.logits.len() as f32).ln() - ROUNDING_MARGIN
    }

    fn runner(&self, candidate: Candidate, noise: f32) -> Runner {
        let mut score = self.tempering.score(candidate.logit);
        if let Some((draft, total)) = self.rejected {
            score += discount(weight(score) as f64 / total, draft.probability(candidate.token));
        }
        Runner { candidate, noisy_score: score + noise }
    }

    /// The winner among these chunks' kept tokens and the first token of the ranking.
    pub fn race(&self, kernel: &dyn Kernel, chunks: Chunks) -> Runner {
        let mut leader = self.runner(self.first, gumbel(self.row.noise, self.first.token));
        let least_score = self.least_kept_score();
        let mut noise: ChunkNoise = Default::default();
        for (first_token, logits, max) in chunks.iter() {
            // A discount only lowers a score, so the bounds leave it out.
            let highest = self.tempering.score(max);
            if max < self.field.logit || highest < least_score || leader.noisy_score - highest > NOISE_RANGE {
                continue;
            }
            let highest_bits = highest_bits_for(leader.noisy_score - highest);
            if kernel.chunk_noise(self.row.noise, first_token, &mut noise) > highest_bits {
                continue;
            }
            for (word, words) in noise.iter().enumerate() {
                for (block, &bits) in words.iter().enumerate().filter(|&(_, &bits)| bits <= highest_bits) {
                    let Some(&logit) = logits.get(4 * block + word) else { continue };
                    self.challenge(
                        &mut leader,
                        Candidate { token: first_token + (4 * block + word) as u32, logit },
                        bits,
                    );
                }
            }
        }
        leader
    }

    /// Lets a token with these random `bits` take the lead, if it is kept and beats the `leader`.
    fn challenge(&self, leader: &mut Runner, candidate: Candidate, bits: u32) {
        let gap = leader.noisy_score - self.tempering.score(candidate.logit);
        if bits <= highest_bits_for(gap) && self.is_kept(candidate.token, candidate.logit) {
            let runner = self.runner(candidate, gumbel_from_bits(bits));
            if runner.noisy_score.is_finite() && runner.beats(*leader) {
                *leader = runner;
            }
        }
    }

    /// Takes the results of [`race`](Self::race) for all of the row.
    pub fn end_race(&mut self, leaders: &[Runner]) {
        let winner = leaders.iter().copied().reduce(|a, b| if b.beats(a) { b } else { a });
        let winner = winner.map_or(self.first, |winner| winner.candidate);
        let may_lie_outside_nucleus =
            self.row.top_p < 1.0 && self.rejected.is_none() && winner.token != self.first.token;
        self.stage = if may_lie_outside_nucleus { Stage::Weigh(winner) } else { Stage::Done(winner.token) };
    }

    pub fn weigh(&self, kernel: &dyn Kernel, chunks: Chunks, winner: Candidate) -> Masses {
        let mass = |cutoff| kernel.mass(chunks, cutoff, self.tempering);
        let total = if self.total_mass.is_none() { mass(self.top_k) } else { 0.0 };
        Masses { before_winner: mass(Cutoff::before(winner)), total }
    }

    /// Takes the results of [`weigh`](Self::weigh) for all of the row.
    pub fn end_weighing(&mut self, winner: Candidate, masses: &[Masses]) {
        let total = *self.total_mass.get_or_insert_with(|| masses.iter().map(|masses| masses.total).sum());
        let share_before = masses.iter().map(|masses| masses.before_winner).sum::<f64>() / total;
        let (top_p, before) = (f64::from(self.row.top_p), Cutoff::before(winner));
        let in_nucleus = if (share_before - top_p).abs() > MASS_TOLERANCE {
            share_before < top_p
        } else {
            (self.exact_weight(before) as f64) < top_p * self.exact_weight(self.top_k) as f64
        };
        if in_nucleus {
            self.stage = Stage::Done(winner.token);
        } else {
            (self.field, self.stage) = (before, Stage::Race);
        }
    }

    fn exact_weight(&self, cutoff: Cutoff) -> u64 {
        let kept = (0..).zip(self.logits).filter(|&(token, &logit)| cutoff.keeps(token, logit));
        kept.map(|(_, &logit)| weight(self.tempering.score(logit))).sum()
    }
}
