//! The steps of [`crate::sampling`], without sorting the vocabulary.

use std::cmp::Ordering;
use std::sync::{Mutex, PoisonError};

use bytemuck::{Pod, Zeroable};

use super::buffers::Floats;
use super::kernel::Kernel;
use super::memory::Scratch;
use super::thread_pool::ThreadPool;
use crate::sampling::{
    Fault, Logprobs, NOISE_RANGE, SampleBatch, SampleResult, SampleRow, SampledToken, discount, gumbel, ratio_noise,
    weight,
};
use crate::selection::Drawn;

/// Logits are tested this many at a time, without branches, so that the test vectorizes.
const CHUNK: usize = 32;
/// Below this score a token's [`weight`] is zero.
const WEIGHTLESS: f32 = -28.0;
/// The nucleus is first found among this many equal ranges of scores, so that only one range needs sorting.
const BUCKETS: usize = 512;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Candidate {
    token: u32,
    logit: f32,
}

impl Candidate {
    /// The better one comes first.
    fn rank(a: &Self, b: &Self) -> Ordering {
        (b.logit + 0.0).total_cmp(&(a.logit + 0.0)).then(a.token.cmp(&b.token))
    }
}

/// Replaces the contents of `samples` with one for each row.
pub fn sample(
    kernel: &dyn Kernel,
    pool: &mut ThreadPool,
    logits: &Floats,
    requests: &SampleBatch,
    samples: &mut Vec<SampleResult>,
) {
    samples.resize(requests.rows.len(), Err(Fault::NotFinite));
    let samples = Mutex::new(samples);
    pool.run(requests.rows.len(), |index, scratch| {
        let sample = sample_row(kernel, logits.row(index), &requests.rows[index], requests, scratch);
        samples.lock().unwrap_or_else(PoisonError::into_inner)[index] = sample;
    });
}

fn sample_row(
    kernel: &dyn Kernel,
    logits: &[f32],
    row: &SampleRow,
    batch: &SampleBatch,
    scratch: &mut Scratch,
) -> SampleResult {
    if !logits.iter().fold(true, |legal, &logit| legal & (logit < f32::INFINITY)) {
        return Err(Fault::NotFinite);
    }
    let [adjusted, candidates] = scratch.split([logits.len(), 2 * logits.len()]);
    let candidates = bytemuck::cast_slice_mut(candidates);
    let token = match row.forced {
        Some(token) => token,
        None => draw(
            kernel,
            adjust(logits, row, batch, adjusted),
            row,
            row.draft.map(|index| &batch.drafts[index]),
            candidates,
        )?,
    };
    let logprobs = row.logprobs.map(|count| {
        let best = kernel.max(logits);
        let log_total = kernel.sum_exp(logits, best).ln();
        let logprob = |logit: f32| logit - best - log_total;
        let top = best_of(logits, count, f32::NEG_INFINITY, candidates);
        top.sort_unstable_by(Candidate::rank);
        let top = top.iter().map(|candidate| (candidate.token, logprob(candidate.logit))).collect();
        Logprobs { chosen: logprob(logits[token as usize]), top, rank: None }
    });
    Ok(SampledToken { token, logprobs })
}

/// The logits after the row's adjustments and mask, in `adjusted` if they change.
fn adjust<'a>(logits: &'a [f32], row: &SampleRow, batch: &SampleBatch, adjusted: &'a mut [f32]) -> &'a [f32] {
    if row.adjustments.is_empty() && row.mask.is_none() {
        return logits;
    }
    adjusted.copy_from_slice(logits);
    for adjustment in &batch.adjustments[row.adjustments.clone()] {
        let logit = &mut adjusted[adjustment.token as usize];
        *logit = adjustment.apply(*logit);
    }
    if let Some(start) = row.mask {
        for (logits, word) in adjusted.chunks_mut(32).zip(&batch.masks[start..][..logits.len().div_ceil(32)]) {
            for (bit, logit) in logits.iter_mut().enumerate() {
                *logit = if word & (1 << bit) == 0 { f32::NEG_INFINITY } else { *logit };
            }
        }
    }
    adjusted
}

fn draw(
    kernel: &dyn Kernel,
    logits: &[f32],
    row: &SampleRow,
    draft: Option<&Drawn>,
    candidates: &mut [Candidate],
) -> Result<u32, Fault> {
    let best = kernel.max(logits);
    let first = *best_of(logits, 1, best.max(f32::MIN), candidates).first().ok_or(Fault::NothingAllowed)?;
    if row.temperature == 0.0 {
        return Ok(first.token);
    }
    let score = |candidate: &Candidate| (candidate.logit - best) / row.temperature;
    // Tokens below this score neither count towards the nucleus nor can be sampled.
    let least_score = if row.top_p < 1.0 { WEIGHTLESS } else { (row.min_p.ln() - 0.01).max(-NOISE_RANGE) };
    let least_logit = (best + least_score * row.temperature).next_down().max(f32::MIN);
    let top_k = if row.top_k == 0 { logits.len() } else { row.top_k as usize };
    let mut kept = &mut *best_of(logits, top_k, least_logit, candidates);
    if row.top_p < 1.0 {
        kept = nucleus(kept, row.top_p, score);
    }
    let scored = kept.iter().map(|candidate| (candidate.token, score(candidate)));
    let scored = scored.filter(|(_, score)| row.min_p == 0.0 || score.exp() >= row.min_p);
    let Some(draft) = draft else { return Ok(luckiest(scored, row).unwrap_or(first.token)) };

    let total = scored.clone().map(|(_, score)| weight(score)).sum::<u64>() as f64;
    let p = |score| weight(score) as f64 / total;
    let drafted = scored.clone().find(|&(token, _)| token == draft.token).map_or(0.0, |(_, score)| p(score));
    if ratio_noise(row.noise) * draft.probability(draft.token) < drafted {
        return Ok(draft.token);
    }
    let left = scored.map(|(token, score)| (token, score + discount(p(score), draft.probability(token))));
    Ok(luckiest(left, row).unwrap_or(first.token))
}

/// The token whose finite score is highest with its noise.
fn luckiest(scored: impl Iterator<Item = (u32, f32)>, row: &SampleRow) -> Option<u32> {
    let noisy = scored.map(|(token, score)| (token, score + gumbel(row.noise, token) + 0.0));
    let best = noisy.max_by(|a, b| a.1.total_cmp(&b.1).then(b.0.cmp(&a.0)));
    best.filter(|(_, score)| score.is_finite()).map(|(token, _)| token)
}

/// The best `count` tokens among those whose logit is at least `least`, in no order. `candidates` can hold every token.
fn best_of<'a>(logits: &[f32], count: usize, mut least: f32, candidates: &'a mut [Candidate]) -> &'a mut [Candidate] {
    if count == 0 {
        return &mut [];
    }
    let mut found = 0;
    for (index, chunk) in logits.chunks(CHUNK).enumerate() {
        if !chunk.iter().fold(false, |any, &logit| any | (logit >= least)) {
            continue;
        }
        for (token, &logit) in (index * CHUNK..).zip(chunk) {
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

/// The shortest head of the ranking whose weights reach `top_p` times the sum of all, in no order.
fn nucleus(candidates: &mut [Candidate], top_p: f32, score: impl Fn(&Candidate) -> f32) -> &mut [Candidate] {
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
