//! Finds the start of a row's ranking without sorting the vocabulary.

use std::cmp::Ordering;

use bytemuck::{Pod, Zeroable};

use crate::sampling::weight;

/// Below this score a token's [`weight`] is zero.
pub const WEIGHTLESS: f32 = -28.0;
/// Logits are tested this many at a time, without branches, so that the test vectorizes.
const TESTED_TOGETHER: usize = 32;
/// The nucleus is first found among this many equal ranges of scores, so that only one range needs sorting.
const BUCKETS: usize = 512;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Candidate {
    pub token: u32,
    pub logit: f32,
}

impl Candidate {
    /// The better one comes first.
    pub fn rank(a: &Self, b: &Self) -> Ordering {
        (b.logit + 0.0).total_cmp(&(a.logit + 0.0)).then(a.token.cmp(&b.token))
    }
}

/// A place in a ranking. It keeps the tokens above `logit`, and those that tie with it and have ids below `ties_end`.
#[derive(Clone, Copy)]
pub struct Cutoff {
    pub logit: f32,
    ties_end: u32,
}

impl Cutoff {
    /// Keeps every token with a finite logit.
    pub const ALL: Self = Self { logit: f32::MIN, ties_end: u32::MAX };

    pub fn before(candidate: Candidate) -> Self {
        Self { logit: candidate.logit, ties_end: candidate.token }
    }

    /// Just after the worst of `candidates`.
    pub fn through(candidates: &[Candidate]) -> Self {
        let last = candidates.iter().copied().max_by(Candidate::rank).expect("the first token is always kept");
        Self { logit: last.logit, ties_end: last.token + 1 }
    }

    #[inline(always)]
    pub fn keeps(self, token: u32, logit: f32) -> bool {
        (logit > self.logit) | ((logit == self.logit) & (token < self.ties_end))
    }
}

/// The best `count` tokens among those whose logit is at least `least`, in no order. `candidates` can hold every token.
pub fn best_of<'a>(
    logits: &[f32],
    count: usize,
    mut least: f32,
    candidates: &'a mut [Candidate],
) -> &'a mut [Candidate] {
    if count == 0 {
        return &mut [];
    }
    let mut found = 0;
    for (index, chunk) in logits.chunks(TESTED_TOGETHER).enumerate() {
        if !chunk.iter().fold(false, |any, &logit| any | (logit >= least)) {
            continue;
        }
        for (token, &logit) in (index * TESTED_TOGETHER..).zip(chunk) {
            candidates[found] = Candidate { token: token as u32, logit };
            found += usize::from(logit >= least);
        }
        if found / 2 >= count {
            // A later token loses a tie, so it has to be better than the worst one kept.
            least = candidates[..found].select_nth_unstable_by(count - 1, Candidate::rank).1.logit.next_up();
            found = count;
        }
    }
    if found > count {
        candidates[..found].select_nth_unstable_by(count - 1, Candidate::rank);
    }
    &mut candidates[..found.min(count)]
}

/// The shortest start of the ranking whose weights reach `top_p` times the sum of all, in no order.
pub fn nucleus(candidates: &mut [Candidate], top_p: f32, score: impl Fn(&Candidate) -> f32) -> &mut [Candidate] {
    let bucket = |candidate: &Candidate| ((score(candidate) * (BUCKETS as f32 / WEIGHTLESS)) as usize).min(BUCKETS - 1);
    let mut weights = [0u64; BUCKETS];
    candidates.iter().for_each(|candidate| weights[bucket(candidate)] += weight(score(candidate)));
    let needed = f64::from(top_p) * weights.iter().sum::<u64>() as f64;

    let (mut last_bucket, mut reached) = (0, 0);
    while ((reached + weights[last_bucket]) as f64) < needed {
        (last_bucket, reached) = (last_bucket + 1, reached + weights[last_bucket]);
    }
    let possible = move_to_front(candidates, |candidate| bucket(candidate) <= last_bucket);
    let certain = move_to_front(&mut candidates[..possible], |candidate| bucket(candidate) < last_bucket);
    candidates[certain..possible].sort_unstable_by(Candidate::rank);
    let last = candidates[certain..possible].iter().position(|candidate| {
        reached += weight(score(candidate));
        reached as f64 >= needed
    });
    &mut candidates[..last.map_or(possible, |last| certain + last + 1)]
}

/// Returns how many were `wanted`.
fn move_to_front(candidates: &mut [Candidate], wanted: impl Fn(&Candidate) -> bool) -> usize {
    let mut count = 0;
    for index in 0..candidates.len() {
        if wanted(&candidates[index]) {
            candidates.swap(count, index);
            count += 1;
        }
    }
    count
}
