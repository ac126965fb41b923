//! How a row of logits becomes a token. Every back end follows these steps:
//!
//! 1. A row with a NaN or +∞ is [`Fault::NotFinite`]. A logit of −∞ is legal, and is never sampled.
//! 2. Apply the row's [`Adjustment`]s, then its mask. With no finite logit left, it is [`Fault::NothingAllowed`].
//! 3. Rank the tokens by falling logit, then rising id; −0 and +0 tie. At temperature 0, take the first.
//! 4. Give each token the score `z = (logit − best logit) / temperature` and the weight [`weight`]`(z)`.
//! 5. Keep the first `top_k`. Of those, keep the shortest head of the ranking whose weights reach `top_p` times their
//!    sum. Of those, keep the tokens with `exp(z) ≥ min_p`. The first token always stays.
//! 6. Take the largest `z + `[`gumbel`], ties going to the lower id.
//!
//! A row with a draft that was drawn from `q` first makes the ratio test, where `p` is a kept token's share of the
//! weights. It accepts the draft if [`ratio_noise`]` × q < p`. If not, step 6 sees each `z` plus [`discount`].
//!
//! Log-probabilities are those of the model: the log-softmax of the row before step 2.

use std::ops::Range;

use crate::drawn::Drawn;

/// The most alternatives that a [`SampledToken`] reports.
pub const MAX_TOP_LOGPROBS: usize = 20;

/// No noise can make up a difference in score larger than this, so tokens further below the best need none drawn.
pub const NOISE_RANGE: f32 = 26.0;

/// Penalties and bias for one token: a positive logit is divided by `penalty` and any other multiplied, then `bias` is
/// added.
#[derive(Debug, Clone, Copy, PartialEq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Adjustment {
    pub token: u32,
    pub penalty: f32,
    pub bias: f32,
    /// 1 if the reply holds the token, and 0 if not.
    pub generated: u32,
}

/// What generating a token does to its [`Adjustment`].
#[derive(Debug, Clone, Copy, PartialEq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Penalty {
    pub repetition: f32,
    pub frequency: f32,
    pub presence: f32,
}

impl Penalty {
    pub const NONE: Self = Self { repetition: 1.0, frequency: 0.0, presence: 0.0 };

    pub fn record_generated(self, adjustment: &mut Adjustment) {
        adjustment.penalty = self.repetition;
        adjustment.bias -= if adjustment.generated == 0 { self.frequency + self.presence } else { self.frequency };
        adjustment.generated = 1;
    }
}

impl Adjustment {
    pub fn neutral(token: u32) -> Self {
        Self { token, penalty: 1.0, bias: 0.0, generated: 0 }
    }

    /// The adjusted logit. It saturates, so that an extreme penalty cannot make a row infinite.
    pub fn apply(&self, logit: f32) -> f32 {
        let penalized = if logit > 0.0 { logit / self.penalty } else { logit * self.penalty };
        (penalized + self.bias).min(f32::MAX)
    }
}

/// Names the noise of one draw. It says nothing of the batch, so a draw is the same wherever it runs.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct NoiseKey {
    pub seed: u64,
    /// Which of a request's parallel replies this is.
    pub choice: u32,
    /// The position of the token that is being sampled.
    pub position: u32,
}

/// What to do with one row of logits.
#[derive(Debug, Clone, PartialEq)]
pub struct SampleRow {
    /// 0 is greedy.
    pub temperature: f32,
    /// 0 keeps every token.
    pub top_k: u32,
    /// 1 keeps every token.
    pub top_p: f32,
    pub min_p: f32,
    pub noise: NoiseKey,
    /// Its part of [`SampleBatch::adjustments`], in which no token stands twice.
    pub adjustments: Range<usize>,
    /// For the rows that follow from this one.
    pub penalty: Penalty,
    /// Its entry in [`SampleBatch::drafts`], if it is to make the ratio test.
    pub draft: Option<usize>,
    /// Where its `vocabulary.div_ceil(32)` words start in [`SampleBatch::masks`]. A set bit allows that token.
    pub mask: Option<usize>,
    /// Reports this token instead of sampling one, which skips every step but the first.
    pub forced: Option<u32>,
    /// Asks for the token's log-probability and for this many best tokens, at most [`MAX_TOP_LOGPROBS`].
    pub logprobs: Option<usize>,
}

impl Default for SampleRow {
    /// Greedy, with no log-probabilities.
    fn default() -> Self {
        Self {
            temperature: 0.0,
            top_k: 0,
            top_p: 1.0,
            min_p: 0.0,
            noise: NoiseKey::default(),
            adjustments: 0..0,
            penalty: Penalty::NONE,
            draft: None,
            mask: None,
            forced: None,
            logprobs: None,
        }
    }
}

/// One [`SampleRow`] for each output row of a step, and the lists that they point into.
#[derive(Debug, Clone, Default)]
pub struct SampleBatch {
    pub rows: Vec<SampleRow>,
    pub adjustments: Vec<Adjustment>,
    pub masks: Vec<u32>,
    pub drafts: Vec<Drawn>,
}

impl SampleBatch {
    /// Empties the batch and keeps its allocations.
    pub fn clear(&mut self) {
        self.rows.clear();
        self.adjustments.clear();
        self.masks.clear();
        self.drafts.clear();
    }

    /// The row for the next position, if `row` samples `token`. It has neither mask nor draft.
    pub fn row_after(&mut self, row: &SampleRow, token: u32) -> SampleRow {
        let mut next = SampleRow { mask: None, draft: None, ..row.clone() };
        next.noise.position += 1;
        if row.penalty != Penalty::NONE {
            let (all, start) = (&mut self.adjustments, row.adjustments.start);
            let (first, known) = (all.len(), all[row.adjustments.clone()].iter().position(|one| one.token == token));
            all.extend_from_within(start..row.adjustments.end);
            all.extend(known.is_none().then(|| Adjustment::neutral(token)));
            row.penalty.record_generated(&mut all[first + known.unwrap_or(row.adjustments.len())]);
            next.adjustments = first..all.len();
        }
        next
    }
}

#[derive(Debug, Clone, PartialEq)]
pub struct Logprobs {
    /// Of the sampled token.
    pub chosen: f32,
    /// The model's likeliest tokens, by falling logit and then rising id.
    pub top: Vec<(u32, f32)>,
    /// The sampled token's place in that order, from 1. No back end fills it in; the executor does on request.
    pub rank: Option<usize>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct SampledToken {
    pub token: u32,
    pub logprobs: Option<Logprobs>,
}

/// Why a row gave no token. Other rows are not affected.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum Fault {
    #[error("the model produced a logit that is NaN or infinite; its weights may be damaged")]
    NotFinite,
    #[error("no token is allowed at this point of the reply")]
    NothingAllowed,
}

pub type SampleResult = Result<SampledToken, Fault>;

/// `exp(z)` in units of 2⁻⁴⁰. Integers add up to the same sum in any order, which floats do not.
pub fn weight(z: f32) -> u64 {
    (z.exp() * (1u64 << 40) as f32) as u64
}

/// The standard Gumbel noise of `token` in the draw `key`.
pub fn gumbel(key: NoiseKey, token: u32) -> f32 {
    gumbel_from_bits(noise_bits(key, token / 4)[token as usize % 4])
}

/// The random bits of the four tokens from `4 × block` on.
#[inline(always)]
pub(crate) fn noise_bits(key: NoiseKey, block: u32) -> [u32; 4] {
    philox(key.seed, [block, key.position, key.choice, 0])
}

/// The uniform number of the ratio test in the draw `key`. It is independent of the draw's Gumbel noise.
pub fn ratio_noise(key: NoiseKey) -> f64 {
    (f64::from(philox(key.seed, [0, key.position, key.choice, 1])[0]) + 0.5) / (1u64 << 32) as f64
}

/// The logarithm of the part of `p` that `q` leaves, so that a draw is one from `max(p − q, 0)`.
pub fn discount(p: f64, q: f64) -> f32 {
    if q == 0.0 { 0.0 } else { ((1.0 - q / p).max(0.0) as f32).ln() }
}

/// Winning values come from small uniforms, where f32 is dense, and the uniform stays strictly inside (0, 1).
pub(crate) fn gumbel_from_bits(bits: u32) -> f32 {
    let uniform = ((bits as f32 + 0.5) / (1u64 << 32) as f32).min(1.0 - f32::EPSILON / 2.0);
    -(-(-uniform).ln_1p()).ln()
}

/// No bits above these give as much as `noise`, since a uniform `u` gives less than `−ln u`. The bound is at most 7%
/// too high, and takes no exponential: the bits of a float interpolate between powers of two, from above.
#[inline(always)]
pub(crate) fn highest_bits_for(noise: f32) -> u32 {
    const ROUNDING_MARGIN: f32 = 0.005;
    let exponent = 127.0 + 32.0 + ROUNDING_MARGIN - noise.max(0.0) * std::f32::consts::LOG2_E;
    f32::from_bits((exponent * (1 << 23) as f32) as u32) as u32
}

/// Philox4x32-10 (Salmon et al., 2011).
#[inline(always)]
pub(crate) fn philox(seed: u64, mut counter: [u32; 4]) -> [u32; 4] {
    let mut key = [seed as u32, (seed >> 32) as u32];
    for _ in 0..10 {
        let a = 0xD251_1F53 * u64::from(counter[0]);
        let b = 0xCD9E_8D57 * u64::from(counter[2]);
        counter = [(b >> 32) as u32 ^ counter[1] ^ key[0], b as u32, (a >> 32) as u32 ^ counter[3] ^ key[1], a as u32];
        key = [key[0].wrapping_add(0x9E37_79B9), key[1].wrapping_add(0xBB67_AE85)];
    }
    counter
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn philox_gives_its_published_known_answer() {
        assert_eq!(philox(0, [0; 4]), [0x6627_e8d5, 0xe169_c58d, 0xbc57_ac4c, 0x9b00_dbd8]);
    }

    #[test]
    fn the_bound_on_bits_admits_all_that_give_a_noise_and_few_more() {
        // The bound is tightest at each power of two.
        let near_powers = (0..32).flat_map(|power| (0..300).map(move |step| (1u32 << power) - 1 + step));
        for bits in near_powers.chain((0..=u32::MAX).step_by(65_521)) {
            let highest = highest_bits_for(gumbel_from_bits(bits) + 1e-3);
            assert!(highest >= bits && (bits > 1 << 24 || highest <= bits + bits / 12 + 1), "{highest} for {bits}");
        }
        assert_eq!([f32::NEG_INFINITY, f32::INFINITY].map(highest_bits_for), [u32::MAX, 0]);
    }

    #[test]
    fn extreme_bits_give_finite_noise_within_the_stated_range() {
        let (highest, lowest) = (gumbel_from_bits(0), gumbel_from_bits(u32::MAX));
        assert!(lowest < 0.0 && 0.0 < highest && highest - lowest < NOISE_RANGE, "{lowest} to {highest}");
    }
}
