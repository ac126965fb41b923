//! The sampler's vectorized loops, which take a row in chunks of tokens. [`Kernel`](crate::cpu::kernel::Kernel)
//! documents them.

use std::f32::consts::LOG2_E;

use super::ranking::Cutoff;
use crate::cpu::simd::Simd;
use crate::sampling::{NoiseKey, noise_bits};

pub const CHUNK: usize = 64;

/// The random bits of a chunk's tokens, as the vectors of Philox leave them: `[token % 4][token / 4]`.
pub type ChunkNoise = [[u32; CHUNK / 4]; 4];

/// Some whole chunks of a row, or its last ones.
#[derive(Clone, Copy)]
pub struct Chunks<'a> {
    pub first_token: u32,
    pub logits: &'a [f32],
    /// The highest logit of each chunk.
    pub maxima: &'a [f32],
}

impl<'a> Chunks<'a> {
    /// The first token, the logits and the highest logit of each chunk.
    #[inline(always)]
    pub fn iter(self) -> impl Iterator<Item = (u32, &'a [f32], f32)> {
        let chunks = self.logits.chunks(CHUNK).zip(self.maxima).enumerate();
        chunks.map(move |(index, (logits, &max))| (self.first_token + (index * CHUNK) as u32, logits, max))
    }
}

/// Turns a logit into its score `z`.
#[derive(Clone, Copy)]
pub struct Tempering {
    pub best: f32,
    pub temperature: f32,
}

impl Tempering {
    #[inline(always)]
    pub fn score(self, logit: f32) -> f32 {
        (logit - self.best) / self.temperature
    }
}

/// `logits` as a whole chunk, in `padded` if they are fewer.
#[inline(always)]
fn whole<'a>(logits: &'a [f32], padded: &'a mut Option<[f32; CHUNK]>) -> &'a [f32; CHUNK] {
    if let Some(whole) = logits.first_chunk() {
        return whole;
    }
    let padded = padded.insert([f32::NEG_INFINITY; CHUNK]);
    padded[..logits.len()].copy_from_slice(logits);
    padded
}

#[inline(always)]
pub fn are_legal(logits: &[f32]) -> bool {
    logits.iter().fold(true, |legal, &logit| legal & (logit < f32::INFINITY))
}

#[inline(always)]
pub fn apply_mask(logits: &mut [f32], words: &[u32]) {
    #[inline(always)]
    fn apply_word(logits: &mut [f32], word: u32) {
        for (bit, logit) in logits.iter_mut().enumerate() {
            *logit = if word & (1 << bit) == 0 { f32::NEG_INFINITY } else { *logit };
        }
    }
    let (runs, rest) = logits.as_chunks_mut::<32>();
    for (run, &word) in runs.iter_mut().zip(words) {
        apply_word(run, word);
    }
    if !rest.is_empty() {
        apply_word(rest, words[runs.len()]);
    }
}

#[inline(always)]
pub fn maxima<S: Simd>(simd: S, logits: &[f32], maxima: &mut [f32]) {
    for (logits, max) in logits.chunks(CHUNK).zip(maxima) {
        let (mut highest, mut padded) = (simd.splat(f32::NEG_INFINITY), None);
        for vector in whole(logits, &mut padded).chunks_exact(S::LANES) {
            highest = simd.max(simd.load(vector), highest);
        }
        *max = simd.max_lane(highest);
    }
}

#[inline(always)]
pub fn noise(key: NoiseKey, first_token: u32, noise: &mut ChunkNoise) -> u32 {
    let mut lowest = u32::MAX;
    for block in 0..CHUNK / 4 {
        for (words, word) in noise.iter_mut().zip(noise_bits(key, first_token / 4 + block as u32)) {
            words[block] = word;
            lowest = lowest.min(word);
        }
    }
    lowest
}

#[inline(always)]
pub fn mass<S: Simd>(simd: S, chunks: Chunks, cutoff: Cutoff, tempering: Tempering) -> f64 {
    let mut mass = 0.0;
    for (first_token, logits, max) in chunks.iter() {
        if max < cutoff.logit {
            continue;
        }
        let (mut scores, mut sums) = (*whole(logits, &mut None), simd.splat(0.0));
        for (index, value) in scores.iter_mut().enumerate() {
            let (kept, score) = (cutoff.keeps(first_token + index as u32, *value), tempering.score(*value));
            *value = if kept { score } else { f32::NEG_INFINITY };
        }
        for scores in scores.chunks_exact(S::LANES) {
            sums = simd.add(sums, simd.exp2(simd.mul(simd.load(scores), simd.splat(LOG2_E))));
        }
        mass += f64::from(simd.sum_lanes(sums));
    }
    mass
}
