//! How a drafter's logits become a chain of tokens. For each position of a chain, every back end follows these steps:
//!
//! 1. `x = bf16(bf16(logit) + bf16(W1[previous] · W2[column]))`. The dot product is summed in f32, first to last.
//! 2. With a NaN or +∞ among the `x`, or nothing but −∞, the position is a [`Fault`], and the chain goes on from token 0.
//! 3. The *candidates* are the [`CANDIDATES`] largest `x`. Ties go to the lower id, and −0 and +0 tie.
//! 4. At temperature 0, take the best. Otherwise share out [`TICKETS`] by [`tickets`], and make the chain's [`Draw`].

use std::ops::Range;

use crate::Tensor;
pub use crate::drawn::{CANDIDATES, Drawn, TICKETS};
use crate::sampling::{Fault, NoiseKey, gumbel, philox};

/// The most chains in one call.
pub const MAX_CHAINS: usize = 16;
pub const MAX_DEPTH: usize = 31;
pub const MAX_COLUMNS: usize = 1 << 20;
pub const MAX_RANK: usize = 512;
/// The most columns whose best are found together.
pub(crate) const TILE: usize = 1024;

/// The constants of a selector.
#[derive(Clone, Copy)]
pub struct Vocabulary<'a> {
    /// The token that each column of the logits stands for, rising. There are [`CANDIDATES`] to [`MAX_COLUMNS`].
    pub tokens: &'a [u32],
    /// The columns at which a further shard starts, rising. Shards are searched apart, which changes no result.
    pub shard_starts: &'a [usize],
    /// `W1`, with a row for each token, and `W2`, with one for each column. Both are kept in bf16.
    pub markov: Option<[Tensor<'a>; 2]>,
}

impl Vocabulary<'_> {
    pub(crate) fn rank(&self) -> usize {
        self.markov.map_or(0, |[w1, _]| w1.columns)
    }

    /// Runs of columns, none of which lies in two shards. It also checks what kernels rely on.
    pub(crate) fn tiles(&self) -> Vec<Range<usize>> {
        let (columns, rank) = (self.tokens.len(), self.rank());
        let edges = [&[0], self.shard_starts, &[columns]].concat();
        assert!(columns >= CANDIDATES && rank <= MAX_RANK && edges.is_sorted() && self.tokens.is_sorted());
        let last = self.tokens[columns - 1] as usize;
        assert!(self.markov.is_none_or(|[w1, w2]| w1.rows > last && (w2.rows, w2.columns) == (columns, rank)));
        let tiles = |start, end: usize| (start..end).step_by(TILE).map(move |first| first..end.min(first + TILE));
        edges.windows(2).flat_map(|shard| tiles(shard[0], shard[1])).collect()
    }
}

/// How a token is drawn from the candidates.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Draw {
    /// With the Gumbel noise that the target will use at that position, so that the two agree as often as may be.
    SharedNoise,
    /// By a ticket that owes nothing to the target's noise, as the ratio test needs. No `round` may come twice.
    Ticket { round: u64 },
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Chain {
    /// The token before the first position.
    pub anchor: u32,
    pub temperature: f32,
    /// That of the first position.
    pub noise: NoiseKey,
    pub draw: Draw,
}

/// Which logits a call reads: chain `c` has the rows `positions` of the `c`th block of rows.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Blocks {
    pub rows: usize,
    pub positions: Range<usize>,
}

pub type Selection = Result<Drawn, Fault>;

/// Shares in proportion to `exp(score)`, rounded down. The first, which is the best, gets the rest.
pub fn tickets(scores: [f32; CANDIDATES]) -> [u32; CANDIDATES] {
    // Taken in f64, the exponential rounds to the same f32 in every library.
    let weights = scores.map(|score| f64::from(f64::from(score).exp() as f32));
    let total: f64 = weights.iter().sum();
    let mut tickets = weights.map(|weight| (f64::from(TICKETS) * weight / total) as u32);
    tickets[0] += TICKETS - tickets.iter().sum::<u32>();
    tickets
}

impl Chain {
    /// The chain of the same reply once that has gained `tokens` tokens, of which `anchor` is the last.
    #[must_use]
    pub fn moved_on(self, tokens: u32, anchor: u32) -> Self {
        let draw = match self.draw {
            Draw::SharedNoise => Draw::SharedNoise,
            Draw::Ticket { round } => Draw::Ticket { round: round.wrapping_add(tokens.into()) },
        };
        Self { anchor, noise: NoiseKey { position: self.noise.position + tokens, ..self.noise }, draw, ..self }
    }

    /// The chain that draws this one's positions after the first `drafted`. `previous` is the token before those.
    #[must_use]
    pub fn rest_after(self, drafted: usize, previous: u32) -> Self {
        let noise = NoiseKey { position: self.noise.position + drafted as u32, ..self.noise };
        Self { anchor: previous, noise, ..self }
    }

    /// Steps 2 and 4 for its position `index`. `best` holds tokens and their `x`, best first, with NaN as +∞.
    pub(crate) fn draw(&self, index: usize, best: [(u32, f32); CANDIDATES]) -> Selection {
        let (first, highest) = best[0];
        if highest.is_infinite() {
            return Err(if highest > 0.0 { Fault::NotFinite } else { Fault::NothingAllowed });
        }
        let mut by_id: [usize; CANDIDATES] = std::array::from_fn(|rank| rank);
        by_id.sort_unstable_by_key(|&rank| best[rank].0);
        let candidates = by_id.map(|rank| best[rank].0);
        if self.temperature == 0.0 {
            return Ok(Drawn { token: first, candidates, tickets: [0; CANDIDATES] });
        }

        let scores = best.map(|(_, x)| (x - highest) / self.temperature);
        let by_rank = tickets(scores);
        let tickets = by_id.map(|rank| by_rank[rank]);
        let noise = NoiseKey { position: self.noise.position + index as u32, ..self.noise };
        let winner = match self.draw {
            Draw::SharedNoise => {
                let noisy = by_id.map(|rank| scores[rank] + gumbel(noise, best[rank].0));
                (1..CANDIDATES).fold(0, |winner, other| if noisy[other] > noisy[winner] { other } else { winner })
            }
            Draw::Ticket { round } => {
                let counter = [round as u32, (round >> 32) as u32, noise.position, 0x5050_3301];
                let ticket = philox(noise.seed, counter)[0] % TICKETS;
                let totals = tickets.iter().scan(0, |total, count| {
                    *total += count;
                    Some(*total)
                });
                totals.take_while(|&total| total <= ticket).count()
            }
        };
        Ok(Drawn { token: candidates[winner], candidates, tickets })
    }
}
